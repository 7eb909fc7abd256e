"""The gRPC listener and the services on it."""

from functools import partial

import grpc
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from ...common.grpc_auth import TokenInterceptor
from ..completion.service import add_completion
from ..grpc.health import HealthReporter
from ..grpc.relay import RelayInterceptor
from ..hosting.config import Address, ServerConfig
from ..hosting.host import ModelHost
from ..localai.service.servicer import add_backend, route_handed_over

OPTIONS = (
    # By default a second server could bind the same port and silently take half the calls.
    ("grpc.so_reuseport", 0),
    # smg pings idle and silent connections, which gRPC would otherwise close as abuse.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # Probing would widen the windows until gRPC itself holds every message that waits its turn.
    ("grpc.http2.bdp_probe", 0),
    # A burst must reach our own limit and its clear refusal, not be cancelled before it.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


class GrpcServer:
    def __init__(self, config: ServerConfig, address: Address, host: ModelHost) -> None:
        self._config = config
        self._address = address
        self._server = grpc.aio.server(
            interceptors=[
                *([TokenInterceptor(config.token)] if config.token else []),
                RelayInterceptor(partial(route_handed_over, host)),
            ],
            options=[
                *OPTIONS,
                ("grpc.max_receive_message_length", config.max_message_bytes),
                ("grpc.max_send_message_length", config.max_message_bytes),
            ],
        )
        services = _add_services(self._server, config, host)
        self._health = HealthReporter(self._server, host, services, config.spec is not None)
        reflection.enable_server_reflection(
            [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def start(self) -> None:
        try:
            if tls := self._config.tls:
                pair = tls.key.read_bytes(), tls.certificate.read_bytes()
                self._server.add_secure_port(
                    str(self._address), grpc.ssl_server_credentials([pair])
                )
            else:
                self._server.add_insecure_port(str(self._address))
        except RuntimeError:
            causes = "the port is in use, or the host is not one of this machine's"
            causes += ", or the TLS files are not a PEM pair" if self._config.tls else ""
            raise OSError(f"cannot listen on {self._address}: {causes}; change --addr") from None
        await self._health.start()
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._health.stop()
        await self._server.stop(grace)


def _add_services(server: grpc.aio.Server, config: ServerConfig, host: ModelHost) -> list[str]:
    services = [add_backend(server, host, config)]
    services.append(add_completion(server, host))
    if config.router:
        from ..router.service import add_router

        services.append(add_router(server, host))
    if config.encoder:
        from ..encoder.service import add_encoder

        services.append(add_encoder(server, host))
    return services
