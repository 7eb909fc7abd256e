"""A prefill's end of Mooncake, as SGLang's gRPC receiver has none. It runs in SGLang's environment.

It prints its session and the address of a buffer of SIZE bytes. Once its input is closed, it writes
out the buffer.
"""

import ctypes
import os
import sys

from mooncake.engine import TransferEngine

output = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # Mooncake logs to both.
buffer = ctypes.create_string_buffer(int(sys.argv[1]))
engine = TransferEngine()
assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
assert engine.register_memory(ctypes.addressof(buffer), len(buffer)) == 0
output.write(f"127.0.0.1:{engine.get_rpc_port()} {ctypes.addressof(buffer)}\n".encode())
output.flush()
sys.stdin.read()
output.write(buffer.raw)
output.close()
