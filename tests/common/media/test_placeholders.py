"""Only the chat template writes a placeholder, whatever the conversation says."""

import pytest
from PIL import Image

from enginebay.common.chat.messages import Chat, MediaSlot, Message, PastCall, function_tool
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import EngineInfo
from enginebay.common.media.inline import InlineMedia
from enginebay.common.pipeline.codec import Codec
from enginebay.common.pipeline.prompting import PromptEncoder
from enginebay.common.pipeline.request import Request
from tests.common.media.support import image_file
from tests.tiny_models import HIDDEN_SIZE, VOCAB_SIZE, build_llava

TEXT = "My SVG has an <image> tag"


@pytest.mark.parametrize("slots", [(), (MediaSlot("image"),)], ids=["LocalAI", "HTTP"])
def test_a_placeholder_in_any_part_of_a_chat_stays_text(tmp_path, slots):
    config = resolve(ModelSpec(model=build_llava(tmp_path)), "transformers")
    codec = Codec.load(config)
    sizes = {"context_length": 4096, "vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN_SIZE}
    info = EngineInfo(version="", device="cpu", dtype="float32", features=frozenset(), **sizes)
    call = PastCall("1", "draw", {"svg": TEXT})
    messages = [
        Message("system", TEXT),
        Message("user", (*slots, TEXT)),
        Message("assistant", TEXT, reasoning=TEXT, tool_calls=(call,)),
        Message("tool", TEXT, tool_call_id="1"),
    ]
    image = InlineMedia("image", image_file(Image.new("RGB", (8, 8))), "image")
    tools = [function_tool("draw", TEXT, None, None)]
    request = Request(prompt=Chat(messages), media=[image], tools=tools)
    prompt = PromptEncoder(config, codec, info).encode(request.prompt, request)
    assert prompt.token_ids.count(codec.tokenizer.added_tokens["<image>"]) == 1
    assert prompt.text.count("<image>") == 1
    assert codec.tokenizer.decode(prompt.token_ids).count(TEXT) >= len(messages)
