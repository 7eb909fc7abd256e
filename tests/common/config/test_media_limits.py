import pytest

from enginebay.common.config.media_limits import check_media_limits
from enginebay.common.config.schema import Settings
from enginebay.common.errors import LoadError


@pytest.mark.parametrize("limit", [1, "1", {"count": 1}, {"count": "1", "width": 512}])
def test_each_spelling_is_the_same_count(limit, caplog):
    checked = check_media_limits({"image": limit, "video": {"num_frames": 8}}, "vllm")
    assert Settings(limit_mm_per_prompt=checked).media_limits == {"image": 1}
    assert not caplog.messages


@pytest.mark.parametrize(
    ("limit", "words"),
    [({"cuont": 1}, "did you mean 'count'"), (-1, "image cannot be"), ({"count": "a"}, "count")],
)
def test_a_limit_that_cannot_be_read_fails_the_load(limit, words):
    with pytest.raises(LoadError, match=words):
        check_media_limits({"image": limit}, "vllm")


@pytest.mark.parametrize(
    ("limits", "words"),
    [({"images": 1}, "did you mean 'image'"), ({"image": {"width": 8}}, "only vLLM")],
)
def test_what_has_no_effect_is_said(limits, words, caplog):
    check_media_limits(limits, "sglang")
    assert words in caplog.text
