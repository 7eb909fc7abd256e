"""The pictures that tools return reach a vision model in their places, or leave a note."""

import re

import msgspec
import pytest
from PIL import Image

from enginebay.backends import start_engine
from enginebay.common.chat.messages import Chat, MediaSlot, Message, PastCall
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import Feature
from enginebay.common.errors import InvalidRequest
from enginebay.common.media.inline import InlineMedia
from enginebay.common.pipeline.codec import Codec
from enginebay.common.pipeline.model import Model
from enginebay.common.pipeline.request import Request
from tests.checkpoints import SMOLLM, fetch
from tests.common.media.support import image_file

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<file_sep>' }}{% endfor %}"
    "{% endif %}{% endfor %}"
)
SLOT = MediaSlot("image")


def grey(level):
    return image_file(Image.new("L", (64, 64), level))


@pytest.fixture
def shown(tmp_path):
    """The labels and notes in a prompt, and the grey levels of the images that go with it."""
    (tmp_path / "template.jinja").write_text(TEMPLATE)

    async def show(results, *options, attached=(), per_prompt=None):
        options = (f"chat_template:{tmp_path / 'template.jinja'}", *options)
        spec = ModelSpec(model=fetch(SMOLLM, weights=False), options=options)
        config = resolve(spec, "scripted", weights=False)
        settings = msgspec.structs.replace(config.settings, limit_mm_per_prompt=per_prompt)
        config = msgspec.structs.replace(config, settings=settings)
        engine = await start_engine(config)
        features = engine.info.features | {Feature.IMAGE}
        engine.info = msgspec.structs.replace(engine.info, features=features)
        model = Model(config, Codec.load(config), engine)
        messages = [
            Message("user", ("Look", *[SLOT] * len(attached))),
            Message("assistant", tool_calls=tuple(PastCall(id, "f", {}) for id in sorted(results))),
            *(Message("tool", (f"#{id}", SLOT), tool_call_id=id) for id in results),
        ]
        media = [InlineMedia("image", data, "it") for data in (*attached, *results.values())]
        request = await model.attachments.read(Request(prompt=Chat(messages), media=media))
        model.validator.check_request(request)
        async with model.admission.admit(request) as admitted:
            sent = admitted.plans[0].request
        words = re.findall(r"#\w|damaged|too many", model.tokenizer.decode(sent.token_ids))
        levels = [int(item.data.to_numpy()[0, 0, 0]) for item in sent.media]
        return " ".join(words), levels

    return show


async def test_results_that_are_put_in_their_calls_order_keep_their_images(shown):
    results = {"c": grey(3), "a": grey(1), "b": grey(2)}
    assert await shown(results, attached=[grey(9)]) == ("#a #b #c", [9, 1, 2, 3])


@pytest.mark.parametrize("damaged", ["https://a.test/b.png", b"text", grey(5)[:-40]], ids=len)
async def test_a_damaged_image_is_noted_from_a_tool_and_refused_from_a_user(shown, damaged):
    results = {"c": grey(3), "b": damaged, "a": grey(1)}
    assert await shown(results) == ("#a #b damaged #c", [1, 3])
    assert await shown({"a": damaged}) == ("#a damaged", [])
    with pytest.raises(InvalidRequest, match=r"^it "):
        await shown({"a": grey(1)}, attached=[damaged])


async def test_past_a_limit_the_newest_results_are_kept(shown):
    results, own = {"a": grey(1), "b": grey(2), "c": grey(3)}, [grey(9)]
    kept = ("#a too many #b #c", [9, 2, 3])
    assert await shown(results, "max_media_items:3", attached=own) == kept
    assert await shown(results, attached=own, per_prompt={"image": 3}) == kept
    assert (await shown(results, f"max_media_bytes:{3 * 64 * 64 * 3}", attached=own))[1] == kept[1]
    with pytest.raises(InvalidRequest, match="max_media_items"):
        await shown(results, "max_media_items:3", attached=own * 4)
