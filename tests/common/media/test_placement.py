import pytest

from enginebay.common.chat.messages import MediaSlot, Message
from enginebay.common.errors import InvalidRequest
from enginebay.common.media.placement import place_in_messages, place_in_text

MARKS = {"image": "<I>", "video": "<V>", "audio": "<A>"}
IMAGE, VIDEO = MediaSlot("image"), MediaSlot("video")


@pytest.mark.parametrize(
    ("text", "items", "placed"),
    [
        ("U: <__media__>What?", ["image"], "U: <I>What?"),
        ("<__media__><__media__>[vid-0]Hi", ["image", "video", "audio"], "<A><I><V>Hi"),
        ("[vid-0]a [vid-1]b", ["video", "video"], "<V>a <V>b"),
        ("What?", ["image", "image"], "<I><I>What?"),
        ("a <__media__>", ["image", "image"], "<I>a <I>"),
        ("a <I> b", ["image"], "a <I> b"),
        ("a <I> [vid-0]", ["image", "video"], "a <I> <V>"),
        ("<__media__> or [vid-7]", ["image"], "<I> or [vid-7]"),
    ],
)
def test_raw_prompts(text, items, placed):
    assert place_in_text(text, items, MARKS) == placed


def test_a_raw_prompt_needs_a_known_placeholder():
    with pytest.raises(InvalidRequest, match="send messages"):
        place_in_text("<__media__>", ["image"], {"image": ""})


def test_items_go_before_the_last_user_turn():
    messages = [Message("user", "a"), Message("user", "b"), Message("tool", "c")]
    placed = place_in_messages(messages, ["image", "image", "video"])
    assert [message.content for message in placed] == ["a", (IMAGE, IMAGE, VIDEO, "b"), "c"]


def test_items_that_have_a_place_keep_it():
    slotted = [Message("user", ("a", IMAGE)), Message("user", "b")]
    assert place_in_messages(slotted, ["image"]) == slotted


def test_a_wrong_count_of_placeholders_is_refused():
    with pytest.raises(InvalidRequest, match="2 image placeholders for 1"):
        place_in_text("<I><I>", ["image"], MARKS)


def test_media_need_a_user_turn():
    with pytest.raises(InvalidRequest, match="user message"):
        place_in_messages([Message("system", "a")], ["image"])
