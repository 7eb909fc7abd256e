"""How one server process was asked to run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ...common.config.schema import ModelSpec
from ...common.loopback import is_loopback


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 65536):
            raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:50051")
        return cls(host.strip("[]"), int(port))

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Tls:
    certificate: Path
    key: Path


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerConfig:
    engine: str
    grpc: Address | None
    http: Address | None
    spec: ModelSpec | None
    """The model to load at start. Without one, the server waits for LoadModel."""
    router: bool
    encoder: bool
    token: str
    trusts_remote_callers: bool = False
    """Whether a LoadModel from beyond loopback may run code even though no token is set."""
    tls: Tls | None
    max_message_bytes: int
    cors_origins: tuple[str, ...] = ()
    """The web pages that may call the HTTP API."""
    allowed_hosts: tuple[str, ...] = ()
    """The names, besides this machine's own, by which clients may reach it."""
    public_metrics: bool = False
