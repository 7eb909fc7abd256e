"""ModelMetadata, from which LocalAI learns of a llama-cpp model's thinking, tools and vision."""

from typing import TYPE_CHECKING

from ....common.engine import Feature
from ..backend_pb2 import ModelMetadataResponse

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

MEDIA_MARKER = "<__media__>"


def describe_model(model: "Model") -> ModelMetadataResponse:
    """`rendered_template` stays empty. If it left a thought open, LocalAI would look for the end
    of that in our content, which has no reasoning, and so take the answer for reasoning.
    """
    codec = model.codec
    response = ModelMetadataResponse(
        supports_thinking=bool(codec.formats.reasoning or codec.formats.use_response_template),
        media_marker=MEDIA_MARKER if model.info.features & {Feature.IMAGE, Feature.AUDIO} else "",
    )
    # With any name, LocalAI lists tools. With one of its own, it would also parse our text again.
    if name := codec.trained_tool_format:
        response.tool_format.format_type = name
    return response
