"""`grpc.health.v1`, kept in step with the model."""

import asyncio
from collections.abc import Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ..hosting.host import ModelHost

MODEL = "enginebay.model"
"""A name to check or watch that is SERVING exactly while a model is loaded and its engine lives."""
PROCESS = "enginebay.process"
"""A name for liveness probes, which stays SERVING while the engine is restarted."""


class HealthReporter:
    """Services are SERVING from the start, unless a model named at the start is yet to load."""

    def __init__(
        self, server: grpc.aio.Server, host: ModelHost, services: Sequence[str], needs_model: bool
    ) -> None:
        self._servicer = health.aio.HealthServicer()  # pyright: ignore[reportAttributeAccessIssue]
        self._host = host
        self._services = ("", *services)
        self._needs_model = needs_model
        self._changed = asyncio.Event()
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)
        host.on_change = self._changed.set

    async def start(self) -> None:
        await self._publish()
        self._follower = asyncio.create_task(self._follow())

    async def stop(self) -> None:
        self._follower.cancel()
        await self._servicer.enter_graceful_shutdown()

    async def _follow(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await self._publish()

    async def _publish(self) -> None:
        is_ready = self._host.is_ready or self._host.delegate is not None
        states = dict.fromkeys(self._services, is_ready or not self._needs_model)
        for service, is_serving in (states | {MODEL: is_ready, PROCESS: True}).items():
            status = health_pb2.HealthCheckResponse
            await self._servicer.set(service, status.SERVING if is_serving else status.NOT_SERVING)
