"""Each test that ends a model takes a different one, which spares the suite three loads."""

import ipaddress

import psutil
import pytest

from tests.conformance.usage import wait_until_idle
from tests.harness import Code, raw, refused, wait_until_gone

ENDLESS = raw("Once upon a time", IgnoreEOS=True)
WORKER = "enginebay.common.constraints.worker"


def test_a_cancelled_unary_call_stops_the_engine(smollm):
    with refused(Code.DEADLINE_EXCEEDED):
        smollm.call("Predict", ENDLESS, timeout=0.3)
    smollm.wait_for_state("READY", timeout=5)
    wait_until_idle(smollm)


def test_nothing_listens_beyond_loopback(smollm):
    hosts = {
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for process in (psutil.Process(smollm.process.pid), *smollm.descendants())
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert hosts
    assert all(host.is_loopback for host in hosts), hosts


@pytest.mark.unloads
def test_free_during_generation_fails_the_stream_and_ends_the_engine(smollm):
    children = smollm.descendants()
    stream = smollm.call("PredictStream", ENDLESS)
    next(stream)
    assert smollm.call("Free", timeout=5).success
    with refused(Code.ABORTED, "unloaded"):
        list(stream)
    wait_until_gone(children, timeout=1)
    with refused(Code.FAILED_PRECONDITION, "model not loaded"):
        smollm.predict(ENDLESS)


@pytest.mark.unloads
def test_when_the_engine_is_killed_its_requests_fail_and_the_next_is_served(granite):
    # The grammar worker is the front's, and outlives an engine.
    children = [each for each in granite.descendants() if WORKER not in each.cmdline()]
    stream = granite.call("PredictStream", ENDLESS)
    next(stream)
    # The process that holds the weights, however deep the engine keeps it.
    max(children, key=lambda child: child.memory_info().rss).kill()
    with refused(Code.UNAVAILABLE, "engine died"):
        list(stream)
    wait_until_gone(children)
    assert granite.predict(raw("Once upon a time", Tokens=3, IgnoreEOS=True)).tokens == 3


@pytest.mark.unloads
def test_when_the_server_is_killed_nothing_outlives_it(smolvlm):
    children = smolvlm.descendants()
    assert children
    smolvlm.process.kill()
    smolvlm.process.wait()
    wait_until_gone(children)
