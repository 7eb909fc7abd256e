"""The body of a text completion, and the `Request`s that it makes: one for each prompt."""

from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from ....common.engine import Sampling
from ....common.engine.tensor import Tensor
from ....common.errors import InvalidRequest
from ....common.pipeline.request import Request
from ....common.text.infill import Infill
from ..body import Int64, split_inputs
from ..choices import ChoicesBody
from ..generation import read_sampling

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

DEFAULT_MAX_TOKENS = 16
"""OpenAI's, on this route alone."""


class EmbeddingsInput(Struct, forbid_unknown_fields=True):
    dtype: str
    shape: tuple[Int64, Int64]
    data: bytes
    """Base64 in the JSON."""


class TextBody(ChoicesBody, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "use_beam_search": (False,),
    }

    prompt: str | list[str | int | list[int]] = ""
    prompt_embeds: EmbeddingsInput | None = None
    suffix: str = ""
    echo: bool = False
    logprobs: Int64 | None = None

    @property
    def is_prompt_only(self) -> bool:
        return self.max_tokens == 0 and (self.echo or self.prompt_logprobs is not None)


def read_requests(body: TextBody, model: "Model") -> list[Request]:
    prompts = _read_prompts(body)
    model.config.limits.check("max_choices", len(prompts) * body.n, "choices (prompts times n)")
    sampling = _read_sampling(body, model)
    if body.suffix:
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if body.echo or len(texts) < len(prompts):
            raise InvalidRequest("suffix goes with a prompt in text, and without echo")
        infill = Infill.find(model.tokenizer.added_tokens)
        prompts = [infill.write_prompt(text, body.suffix) for text in texts]
        sampling = replace(sampling, stop_token_ids=(*sampling.stop_token_ids, *infill.end_ids))
    return [body.to_request(model, prompt=prompt, sampling=sampling) for prompt in prompts]


def _read_prompts(body: TextBody) -> list[str | list[int]] | list[Tensor]:
    if (embeddings := body.prompt_embeds) is None:
        return split_inputs(body.prompt, "prompt")
    if body.prompt:
        raise InvalidRequest("prompt_embeds stands in place of prompt; send only one of them")
    if body.echo or body.prompt_logprobs is not None:
        raise InvalidRequest("prompt_embeds has no tokens to echo or score; send prompt instead")
    return [Tensor(embeddings.dtype, embeddings.shape, embeddings.data)]


def _read_sampling(body: TextBody, model: "Model") -> Sampling:
    max_tokens = 1 if body.is_prompt_only else body.max_tokens
    if max_tokens is None:
        max_tokens = model.sampling_defaults.get("max_tokens", DEFAULT_MAX_TOKENS)
    wanted = body.prompt_logprobs, body.logprobs if body.echo else None
    return read_sampling(
        body,
        model,
        max_tokens=max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=max((count for count in wanted if count is not None), default=None),
    )
