"""Stands in for a stock backend. It reads no .proto: most of its RPCs take and return raw bytes."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

LOADED, REFUSED = b"\x10\x01", b"\x0a\x0ano weights"  # Two `Result` messages.
state = {}


def note(event):
    with Path(os.environ["STAND_IN_EVENTS"]).open("a") as events:
        events.write(event + "\n")


def load_model(requests, context):
    options = next(requests)
    state["options"] = options.hex()
    if b"raises" in options:
        context.abort(grpc.StatusCode.OUT_OF_RANGE, "no room")
    if b"crashes" in options:
        crash(requests, context)
    if b"hangs" in options:
        hang(requests, context)
    yield REFUSED if b"refuses" in options else LOADED


def report(requests, context):
    facts = {"metadata": dict(context.invocation_metadata()), "seconds": context.time_remaining()}
    yield json.dumps(state | facts | {"cwd": os.getcwd(), "env": dict(os.environ)}).encode()


def echo(requests, context):
    context.send_initial_metadata([("header", "first")])
    context.set_trailing_metadata([("trailer-bin", b"\xff")])
    for request in requests:
        if request == b"fail":
            context.abort(grpc.StatusCode.DATA_LOSS, "lost: é")
        yield request


def hang(requests, context):
    ended = threading.Event()
    context.add_callback(ended.set)
    note("hanging")
    ended.wait()
    note("cancelled")
    return iter(())


def crash(requests, context):
    os.write(2, b"out of memory\n")
    os._exit(3)


def free(requests, context):
    note("freed")
    yield LOADED


def main():
    methods = {"LoadModel": load_model, "Free": free, "Report": report, "Hang": hang}
    methods |= {"Crash": crash, "TTS": echo, "SoundGeneration": echo, "Predict": echo}
    methods["Health"] = lambda requests, context: iter([b"\x0a\x05stock"])
    handlers = {name: grpc.stream_stream_rpc_method_handler(run) for name, run in methods.items()}
    subprocess.Popen(["sleep", "600"])  # A worker that nothing in here would end.
    server = grpc.server(ThreadPoolExecutor(8), options=[("grpc.max_receive_message_length", -1)])
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("backend.Backend", handlers)]
    )
    server.add_insecure_port(sys.argv[sys.argv.index("--addr") + 1])
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main()
