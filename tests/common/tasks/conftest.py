import pytest

from enginebay.common.config.resolve import DEFAULTS_VARIABLE


@pytest.fixture(params=["auto", "off"], ids=["compiled", "torch"])
def either_runtime(request, monkeypatch):
    monkeypatch.setenv(DEFAULTS_VARIABLE, f'{{"cpu_kernels": "{request.param}"}}')
