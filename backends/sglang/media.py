# pyright: reportMissingImports=false
"""Decoded media in the forms that SGLang's processors take."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
import soundfile
from PIL import Image
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg

from ...common.engine import Feature, Media
from ...common.errors import Unsupported
from .patches.processors import GenericProcessor


def media_features(manager: Any) -> set[Feature]:
    """Without `VIDEO`, the core sends a video's frames as images."""
    if manager.mm_processor is None:
        return set()
    config, processor = manager.model_config, manager.processor
    if get_disagg().language_only and envs.SGLANG_ENCODER_MM_RECEIVER_MODE.get() == "grpc":
        return {Feature.IMAGE}  # All that the encoder protocol carries.
    is_generic = isinstance(manager.mm_processor, GenericProcessor)
    offered = {
        Feature.IMAGE: config.is_image_understandable_model
        or hasattr(processor, "image_processor"),
        Feature.VIDEO: hasattr(processor, "video_processor") and not is_generic,
        Feature.AUDIO: config.is_audio_understandable_model,
    }
    return {feature for feature, is_offered in offered.items() if is_offered}


def media_fields(media: Sequence[Media], processor: Any) -> dict[str, list[Any]]:
    """A request's `image_data`, `video_data` and `audio_data`. It may encode, so it is slow."""
    fields = defaultdict(list)
    for item in media:
        mime_type, encode = ENCODINGS[item.modality]
        if get_disagg().language_only:  # It forwards strings to its encoders.
            value = f"data:{mime_type};base64,{base64.b64encode(encode(item)).decode()}"
        elif item.modality == "image":
            value = Image.fromarray(item.data.to_numpy())
        else:
            value = encode(item)
        fields[f"{item.modality}_data"].append(value)
    if isinstance(processor, GenericProcessor) and len(fields) > 1:
        raise Unsupported("on SGLang this model takes audio or images in a request, not both")
    return fields


def _encode_image(item: Media) -> bytes:
    file = io.BytesIO()
    Image.fromarray(item.data.to_numpy()).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _encode_video(item: Media) -> bytes:
    """Without loss. SGLang's own processors learn a frame rate from a file and nowhere else."""
    frames = item.data.to_numpy()
    file = io.BytesIO()
    with av.open(file, "w", format="avi") as container:
        stream = container.add_stream("ffv1", rate=Fraction(item.rate).limit_denominator(1001))
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "bgr0"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _encode_audio(item: Media) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, item.data.to_numpy(), round(item.rate), format="WAV", subtype="FLOAT")
    return file.getvalue()


ENCODINGS = {
    "image": ("image/png", _encode_image),
    "video": ("video/x-msvideo", _encode_video),
    "audio": ("audio/wav", _encode_audio),
}
