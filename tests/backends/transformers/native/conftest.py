import pytest

from enginebay.backends.transformers.native.library import Kernels, supported_variants


@pytest.fixture(scope="module", params=supported_variants())
def kernels(request):
    return Kernels(request.param, 3)
