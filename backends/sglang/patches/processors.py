# pyright: reportMissingImports=false
"""Two of SGLang's media processors keep settings that they would drop."""

from collections.abc import Callable
from typing import Any

from sglang.srt.multimodal.processors import transformers_auto

from .hooks import around, overrides_only


@overrides_only
class GenericProcessor(transformers_auto.TransformersAutoMultimodalProcessor):
    """For models on SGLang's transformers fallback, whose own processor drops the settings."""

    def _apply_hf_processor(self, text: str, images: Any = None, videos: None = None) -> Any:
        return self._processor(
            text=text,
            images=images,
            images_kwargs=dict(self.image_config),
            add_special_tokens=False,
            return_tensors="pt",
        )


def install(model_type: str | None) -> None:
    transformers_auto.TransformersAutoMultimodalProcessor = GenericProcessor
    if model_type == "qwen2_5_vl":
        from sglang.srt.multimodal.processors import qwen_vl

        around(qwen_vl, "_get_processor_video_config")(_with_frame_rate)


def _with_frame_rate(get_config: Callable[..., Any], video_config: Any, video_metadata: Any) -> Any:
    """SGLang drops the rate for Qwen2.5-VL, whose positions then assume 24 frames a second."""
    config = get_config(video_config, video_metadata)
    return None if config is None else config | {"video_metadata": video_metadata}
