import base64
import io

import av
from PIL import Image

from tests.checkpoints import SMOLVLM, fetch
from tests.conformance.conftest import SMALL_IMAGES
from tests.harness import Code, chat, raw, refused

QUESTION = "What color is this? Answer in one word."


def picture(color, format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", (96, 96), color).save(file, format)
    return base64.b64encode(file.getvalue()).decode()


def clip(color):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=4, width=96, height=96)
        frame = av.VideoFrame.from_image(Image.new("RGB", (96, 96), color))
        for item in (frame, frame, frame, frame, None):
            container.mux(stream.encode(item))
    return base64.b64encode(file.getvalue()).decode()


def test_an_image_is_seen_and_counted_as_the_processor_counts_it(smolvlm):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(fetch(SMOLVLM))
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[Image.new("RGB", (96, 96))], **SMALL_IMAGES)

    red = smolvlm.predict(chat(QUESTION, Images=[picture("red")], Tokens=4))
    assert "red" in red.message.lower()
    assert red.prompt_tokens == len(inputs["input_ids"][0])

    # The same ids with another image: a prefix cache that ignored media would say red again.
    mislabelled = f"data:image/png;base64,{picture('blue', 'JPEG')}"
    blue = smolvlm.predict(
        raw(text.replace("<image>", "<__media__>"), Images=[mislabelled], Tokens=4)
    )
    assert "blue" in blue.message.lower()
    assert blue.prompt_tokens == red.prompt_tokens


def test_text_beside_an_image_is_split_as_tokenizer_json_says(smolvlm):
    plain, indented = (
        smolvlm.predict(chat(text, Images=[picture("red")], Tokens=1)).prompt_tokens
        for text in ("A", "A\n\n\t12")
    )
    assert indented - plain == 3


def test_a_video_is_seen(smolvlm):
    assert (
        "green" in smolvlm.predict(chat(QUESTION, Videos=[clip("green")], Tokens=4)).message.lower()
    )


def test_bad_media_is_refused_by_item(smolvlm):
    with refused(Code.INVALID_ARGUMENT, "Images[1]"):
        smolvlm.predict(chat(QUESTION, Images=[picture("red"), "bm90IGFuIGltYWdl"]))
    with refused(Code.INVALID_ARGUMENT, "Audios[0]", "audio"):
        smolvlm.predict(chat(QUESTION, Audios=[picture("red")]))


def test_a_placeholder_in_a_message_is_text(smolvlm):
    request = chat(
        f"My SVG has an <image> tag, and a second <image> tag. {QUESTION}",
        Images=[picture("red")],
        Tokens=4,
    )
    assert "red" in smolvlm.predict(request).message.lower()


def test_a_text_model_refuses_media(smollm):
    with refused(Code.INVALID_ARGUMENT, "Images[0]", "image input"):
        smollm.predict(chat(QUESTION, Images=[picture("red")]))
