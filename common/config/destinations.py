"""The allowlist of addresses that an encoder may send to, since untrusted callers name them."""

import ipaddress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Self

from ..errors import Forbidden, InvalidRequest, LoadError

IPAddress = IPv4Address | IPv6Address

CALLER = "caller"
ALIASES = {"loopback": ("127.0.0.0/8", "::1"), CALLER: ()}


@dataclass(frozen=True, slots=True)
class Destination:
    host: IPAddress
    port: int

    def __str__(self) -> str:
        return (
            f"[{self.host}]:{self.port}" if self.host.version == 6 else f"{self.host}:{self.port}"
        )


@dataclass(frozen=True, slots=True)
class Allowlist:
    networks: tuple[IPv4Network | IPv6Network, ...]
    has_caller: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        entries = text.replace(",", " ").split()
        names = [name for entry in entries for name in ALIASES.get(entry, (entry,))]
        try:
            return cls(tuple(map(ipaddress.ip_network, names)), CALLER in entries)
        except ValueError as error:
            raise LoadError(
                f"encoder_destinations is not valid: {error}; list IP addresses, networks such as "
                f"10.0.0.0/8, and the words {' and '.join(ALIASES)}"
            ) from None

    def admit(self, host: str, port: int, caller: IPAddress | None) -> Destination:
        # A name is never looked up: what it resolves to can change between check and connection.
        address = read_ip("127.0.0.1" if host == "localhost" else host)
        if address is None or not (
            (self.has_caller and address == caller)
            or any(address in network for network in self.networks)
        ):
            raise Forbidden(
                f"this encoder may not connect to {host[:100]!r}; give an IP address that "
                "encoder_destinations allows, or add this one to it"
            )
        if not 0 < port < 65536:
            raise InvalidRequest(f"the port for embeddings must be from 1 to 65535, not {port}")
        return Destination(address, port)

    def admit_url(self, url: str, caller: IPAddress | None) -> Destination:
        host, _, port = url.removeprefix("tcp://").rpartition(":")
        if not (host and port.isdecimal() and len(port) < 6):
            raise InvalidRequest(f"{url[:100]!r} is not HOST:PORT, such as 10.0.0.5:5555")
        return self.admit(host, int(port), caller)


def read_ip(text: str) -> IPAddress | None:
    try:
        address = ipaddress.ip_address(text.removeprefix("[").removesuffix("]"))
    except ValueError:
        return None
    if isinstance(address, IPv4Address):
        return address
    # A scope is free text, which would end up in a ZeroMQ endpoint.
    return None if address.scope_id else address.ipv4_mapped or address
