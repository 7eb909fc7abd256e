"""A proxy on loopback that keeps what an agent asked of the server, and the status that it got."""

import contextlib
import json
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from enginebay.services.localai.client import free_address

OWN_TO_A_CONNECTION = {"content-length", "transfer-encoding", "connection", "content-encoding"}


@dataclass
class Exchange:
    path: str
    body: dict
    status: int


@contextlib.asynccontextmanager
async def recording(server_address):
    """The proxy's address, and the list that its POSTs are added to."""
    exchanges = []

    async def forward(request):
        data = await request.read()
        headers = {k: v for k, v in request.headers.items() if k.lower() not in OWN_TO_A_CONNECTION}
        url = f"http://{server_address}{request.path_qs}"
        async with session.request(request.method, url, data=data, headers=headers) as reply:
            if request.method == "POST":
                exchanges.append(Exchange(request.path, json.loads(data), reply.status))
            response = web.StreamResponse(status=reply.status)
            response.content_type = reply.content_type
            with contextlib.suppress(ConnectionError):  # An agent need not wait for the very end.
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
            return response

    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", forward)
    runner, address = web.AppRunner(app, shutdown_timeout=1), free_address()
    await runner.setup()
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        await web.TCPSite(runner, *address.split(":")).start()
        try:
            yield address, exchanges
        finally:
            await runner.cleanup()
