# pyright: reportMissingImports=false
"""Decoded media in the forms that SGLang's processors take."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import av
import soundfile
from PIL import Image
from sglang.srt.multimodal.processors import transformers_auto
from transformers.video_utils import VideoMetadata

from ...common.engine import Feature, Media
from ...common.errors import Unsupported
from .patching import around, overrides_only


@overrides_only
class GenericProcessor(transformers_auto.TransformersAutoMultimodalProcessor):
    """For models on SGLang's transformers fallback, whose processor takes no settings or video."""

    def _apply_hf_processor(self, text: str, images: Any = None, videos: Any = None) -> Any:
        inputs: dict[str, Any] = {}
        if images:
            inputs |= {"images": images, "images_kwargs": dict(self.image_config)}
        if videos:
            # The core has already chosen the frames.
            kwargs = {"do_sample_frames": False, "video_metadata": [list(map(_metadata, videos))]}
            frames = [video.data.to_numpy().copy() for video in videos]
            inputs |= {"videos": [frames], "videos_kwargs": self.video_config | kwargs}
        return self._processor(text=text, add_special_tokens=False, return_tensors="pt", **inputs)


def correct_processors(model_type: str | None) -> None:
    transformers_auto.TransformersAutoMultimodalProcessor = GenericProcessor
    if model_type == "qwen2_5_vl":
        from sglang.srt.multimodal.processors import qwen_vl

        around(qwen_vl, "_get_processor_video_config")(_with_frame_rate)


def _with_frame_rate(get_config: Callable[..., Any], config: Any, metadata: Any) -> Any:
    """SGLang drops the rate for Qwen2.5-VL, whose positions then assume 24 frames a second."""
    config = get_config(config, metadata)
    return None if config is None else config | {"video_metadata": metadata}


def media_features(manager: Any) -> set[Feature]:
    if manager.mm_processor is None:
        return set()
    config = manager.model_config
    offered = {
        Feature.IMAGE: config.is_image_understandable_model
        or hasattr(manager.processor, "image_processor"),
        Feature.VIDEO: hasattr(manager.processor, "video_processor"),
        Feature.AUDIO: config.is_audio_understandable_model,
    }
    return {feature for feature, is_offered in offered.items() if is_offered}


def media_fields(media: Sequence[Media], processor: Any, is_remote: bool) -> dict[str, list[Any]]:
    """A request's `image_data`, `video_data` and `audio_data`. It may encode, so it is slow."""
    is_generic = isinstance(processor, GenericProcessor)
    fields = defaultdict(list)
    for item in media:
        if is_remote:
            value = _as_data_uri(item)
        elif item.modality == "image":
            value = Image.fromarray(item.data.to_numpy())
        elif item.modality == "video":
            value = item if is_generic else _encode_video(item)
        else:
            value = _encode_audio(item)
        fields[f"{item.modality}_data"].append(value)
    if is_generic and "audio_data" in fields and len(fields) > 1:
        raise Unsupported("on SGLang this model takes audio or pictures in a request, not both")
    return fields


def _as_data_uri(item: Media) -> str:
    """What a language-only engine forwards to its encoders."""
    if item.modality == "image":
        file = io.BytesIO()
        Image.fromarray(item.data.to_numpy()).save(file, "PNG", compress_level=1)
        kind, data = "image/png", file.getvalue()
    elif item.modality == "video":
        kind, data = "video/x-msvideo", _encode_video(item)
    else:
        kind, data = "audio/wav", _encode_audio(item)
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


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


def _metadata(video: Media) -> VideoMetadata:
    num_frames = video.data.shape[0]
    return VideoMetadata(
        total_num_frames=num_frames,
        fps=video.rate,
        duration=num_frames / video.rate,
        frames_indices=list(range(num_frames)),
    )
