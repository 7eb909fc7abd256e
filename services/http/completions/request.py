"""The body of a text completion, and the `Request`s that it makes: one for each prompt."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct

from ....common.engine import Sampling
from ....common.engine.tensor import Tensor
from ....common.errors import InvalidRequest, Unsupported
from ....common.pipeline.request import Request
from ....common.text.infill import Infill
from ..shared.body import Int64, split_inputs
from ..shared.choices import ChoicesBody
from ..shared.generation import read_sampling

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

DEFAULT_MAX_TOKENS = 16
"""OpenAI's, on this route alone."""
Prompts = Sequence[str | list[int] | Tensor]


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
    suffix: str | None = None
    echo: bool = False
    logprobs: Int64 | None = None

    @property
    def is_prompt_only(self) -> bool:
        return self.max_tokens == 0 and (self.echo or self.prompt_logprobs is not None)


def read_requests(body: TextBody, model: "Model") -> list[Request]:
    if body.documents:
        raise InvalidRequest("documents go to a chat template; send them with messages")
    prompts = _with_suffix(_read_prompts(body), body, model.codec.infill)
    model.config.limits.check("max_choices", len(prompts) * body.n, "choices (prompts times n)")
    sampling = _read_sampling(body, model)
    if body.kv_transfer_params and prompts[1:]:
        raise InvalidRequest("kv_transfer_params is for one prompt; send each by itself")
    return [
        body.to_request(model, prompt=prompt, sampling=sampling, first_sequence=position * body.n)
        for position, prompt in enumerate(prompts)
    ]


def _with_suffix(prompts: Prompts, body: TextBody, infill: Infill | None) -> Prompts:
    if body.suffix is None:
        return prompts
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if infill and not body.echo and len(texts) == len(prompts):
        return [infill.write_prompt(text, body.suffix) for text in texts]
    if not body.suffix:  # With nothing after it, a middle is also a plain continuation.
        return prompts
    if infill:
        raise InvalidRequest("suffix goes with a prompt in text, and without echo")
    raise Unsupported(
        "suffix needs fill-in-the-middle tokens, such as <|fim_prefix|>, and this model's "
        "tokenizer has none; leave it out, or load a code model"
    )


def _read_prompts(body: TextBody) -> Prompts:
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
