"""Keeps sockets on this machine. Left alone, the engines' libraries listen on every interface."""

import ipaddress
import socket

LOOPBACK = "127.0.0.1"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def loopback_variables(*others: str) -> dict[str, str]:
    """The variables that bind Gloo and NCCL to the loopback interface, and `others` of the kind."""
    interface = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", *others), interface)
