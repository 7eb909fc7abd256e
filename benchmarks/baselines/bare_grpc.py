"""The least that a grpc.aio backend can do: `python -m ...bare_grpc HOST:PORT INTERVAL`.

It sends the messages that Enginebay sends for a chat with tools, one token in each.
"""

import asyncio
import sys
from typing import Any

import grpc
import uvloop

from enginebay.services.localai import backend_pb2 as pb


class Servicer:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._waiters: list[asyncio.Future[None]] = []

    async def health(self, request: pb.HealthMessage, context: Any) -> pb.Reply:
        return pb.Reply(message=b"OK")

    async def stream(self, options: pb.PredictOptions, context: Any) -> None:
        for count in range(1, options.Tokens + 1):
            if self._interval:
                await self._next_tick()
            reply = pb.Reply(tokens=count, prompt_tokens=200)
            reply.chat_deltas.add(content=" word")
            await context.write(reply)

    def _next_tick(self) -> asyncio.Future[None]:
        """All streams step together, as those of the scripted engine do."""
        loop = asyncio.get_running_loop()
        if not self._waiters:
            loop.call_later(self._interval, self._tick)
        self._waiters.append(loop.create_future())
        return self._waiters[-1]

    def _tick(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter.set_result(None)


async def main(address: str, interval: str) -> None:
    servicer, write = Servicer(float(interval)), pb.Reply.SerializeToString
    handlers = {
        "Health": grpc.unary_unary_rpc_method_handler(
            servicer.health, pb.HealthMessage.FromString, write
        ),
        "PredictStream": grpc.unary_stream_rpc_method_handler(
            servicer.stream, pb.PredictOptions.FromString, write
        ),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("backend.Backend", handlers)]
    )
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
