# pyright: reportMissingImports=false
"""Translates a request's prompt into vLLM's engine input, and expands media placeholders."""

from collections import defaultdict
from typing import Any

from PIL import Image
from vllm.inputs import embeds_input, tokens_input
from vllm.v1.engine.async_llm import AsyncLLM

from ...common.engine import Feature, GenerateRequest, Media
from ...common.engine.requests import MEDIA_FEATURES
from ...common.errors import InvalidRequest
from ..shared.tensors import to_torch


def input_features(llm: AsyncLLM) -> set[Feature]:
    features = {Feature.INPUT_EMBEDDINGS} if llm.model_config.enable_prompt_embeds else set()
    if (processor := llm.renderer.mm_processor) is not None:
        limits = processor.info.allowed_mm_limits
        features |= {feature for name, feature in MEDIA_FEATURES.items() if limits.get(name)}
    return features


async def render(llm: AsyncLLM, request: GenerateRequest, *, resend: bool) -> tuple[Any, int]:
    """Return vLLM's input and its length in tokens.

    vLLM leaves out media that it believes its engine core has cached. `resend` includes them
    anyway.
    """
    if request.embeddings is not None:
        embeddings = to_torch(request.embeddings).to(llm.model_config.dtype)
        return embeds_input(embeddings), len(embeddings)
    if not request.media:
        return tokens_input(request.token_ids), len(request.token_ids)

    items, digests = defaultdict(list), defaultdict(list)
    for media in request.media:
        items[media.modality].append(_item(media))
        digests[media.modality].append(media.digest)
    prompt = {
        "prompt_token_ids": request.token_ids,
        "multi_modal_data": dict(items),
        "multi_modal_uuids": dict(digests),
    }
    try:
        (rendered,) = await llm.renderer.render_cmpl_async([prompt], skip_mm_cache=resend)
    except Exception as error:  # Each model's processor refuses in its own way.
        cause = error.__cause__ or error
        raise InvalidRequest(f"the model cannot take this prompt's media: {cause}") from error
    return rendered, len(rendered.get("decoder_prompt", rendered)["prompt_token_ids"])


def _item(media: Media) -> Any:
    array = media.data.to_numpy()
    if media.modality == "image":
        return Image.fromarray(array)
    if media.modality == "audio":
        return array.copy(), media.rate
    rate = media.rate or 1.0
    return array.copy(), {
        "fps": rate,
        "duration": len(array) / rate,
        "total_num_frames": len(array),
        "frames_indices": list(range(len(array))),
        "do_sample_frames": False,  # The core has sampled them.
        "video_backend": "pyav",
    }
