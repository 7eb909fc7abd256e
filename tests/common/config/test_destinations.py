"""The allowlist alone. Nothing here connects."""

import pytest

from enginebay.common.config.destinations import Allowlist, read_ip
from enginebay.common.errors import Forbidden, InvalidRequest, LoadError

DEFAULT = Allowlist.parse("caller,loopback")
CALLER = read_ip("192.0.2.7")


@pytest.mark.parametrize(
    ("url", "endpoint"),
    [
        ("192.0.2.7:5", "192.0.2.7:5"),
        ("[::ffff:192.0.2.7]:5", "192.0.2.7:5"),
        ("tcp://127.0.0.2:5", "127.0.0.2:5"),
        ("localhost:5", "127.0.0.1:5"),
        ("[::1]:5", "[::1]:5"),
    ],
)
def test_the_default_admits_the_caller_and_loopback(url, endpoint):
    assert str(DEFAULT.admit_url(url, CALLER)) == endpoint


@pytest.mark.parametrize(
    "host",
    ["192.0.2.8", "0.0.0.0", "prefill.invalid", "127.0.0.1;192.0.2.8", "[::1%a;b]", "127.1", "*"],
)
def test_and_nothing_else(host):
    with pytest.raises(Forbidden, match="encoder_destinations"):
        DEFAULT.admit_url(f"{host}:5", CALLER)


@pytest.mark.parametrize("url", ["", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "ipc://name"])
def test_a_url_needs_a_port(url):
    with pytest.raises(InvalidRequest, match=r"(?i)port"):
        DEFAULT.admit_url(url, CALLER)


def test_a_list_replaces_the_default():
    allowlist = Allowlist.parse("198.51.100.0/24, 2001:db8::1")
    assert str(allowlist.admit("198.51.100.9", 5, CALLER)) == "198.51.100.9:5"
    for host in ("192.0.2.7", "127.0.0.1"):
        with pytest.raises(Forbidden):
            allowlist.admit(host, 5, CALLER)
    with pytest.raises(LoadError, match="encoder_destinations"):
        Allowlist.parse("prefill.invalid")
