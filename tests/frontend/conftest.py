import pytest

from tests.frontend.frontend import LOCALAI_BIN, Site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Every test here uses this, and so is skipped without a LocalAI."""
    if not LOCALAI_BIN:
        pytest.skip("LOCALAI_BIN is not set")
    return Site(tmp_path_factory.mktemp("localai"))
