"""A patch is installed only on a target that is still what the patch expects."""

import pytest

from enginebay.backends.sglang.patches.hooks import around, overrides_only


@pytest.fixture
def upstream():
    class Upstream:
        def step(self, batch, size=1, *, eager=False):
            return batch * size

    return Upstream


@pytest.mark.parametrize(
    "patch",
    [
        lambda step, self, batch, size=1, *, eager=False: step(self, batch, size) + 1,
        lambda step, self, batch, *args, **kwargs: step(self, batch, *args, **kwargs) + 1,
        lambda step, *args, eager: step(*args) + 1,
    ],
)
def test_a_patch_that_fits_wraps_the_original(upstream, patch):
    around(upstream, "step")(patch)
    assert upstream().step(2, 3, eager=True) == 7


@pytest.mark.parametrize(
    "patch",
    [
        lambda step, self, rows, *args, **kwargs: None,
        lambda step, self, size, batch, **kwargs: None,
        lambda step, self, batch, size: None,
        lambda step, self, batch, **kwargs: None,
        lambda step, *args, lazy, **kwargs: None,
    ],
    ids=["renamed", "reordered", "new keyword", "new positional", "removed keyword"],
)
def test_a_changed_signature_is_named_and_left_alone(upstream, patch):
    message = r"Upstream.step takes \(self, batch, size, \*, eager\), and Enginebay's patch expects"
    with pytest.raises(ImportError, match=message):
        around(upstream, "step")(patch)
    assert upstream().step(2) == 2


def test_a_target_that_has_moved_is_named(upstream):
    with pytest.raises(ImportError, match="Upstream has no moved"):
        around(upstream, "moved")
    with pytest.raises(ImportError, match="Upstream has no moved"):
        overrides_only(type("Ours", (upstream,), {"moved": lambda self: 0}))


def test_an_override_is_checked_like_a_patch(upstream):
    with pytest.raises(ImportError, match=r"expects \(self, rows\)"):
        overrides_only(type("Ours", (upstream,), {"step": lambda self, rows: 0}))
