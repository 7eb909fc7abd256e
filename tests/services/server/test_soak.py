import pytest

from tests.programs.soak import soak


@pytest.mark.slow
def test_a_short_soak():
    report = soak("scripted", requests=2000, seconds=120, storm_seconds=0)
    assert all(report[kind] for kind in ("unary", "stream", "bad", "cancelled", "failing"))
    assert all(report[kind] for kind in ("heavy", "kills", "reloads", "interrupted"))
