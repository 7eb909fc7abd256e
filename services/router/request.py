"""Translates smg's `GenerateRequest` into a `Request`. It tokenizes, so it runs off the loop."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message
from smg_grpc_proto.generated import trtllm_service_pb2 as pb

from ...common.constraints import Constraint
from ...common.engine import Sampling
from ...common.engine.disaggregation import Phase
from ...common.errors import InvalidRequest, Unsupported
from ...common.media.inline import InlineMedia
from ...common.pipeline.request import Request

if TYPE_CHECKING:
    from ...common.pipeline.model import Model

# These have the same name and meaning in `SamplingConfig` and in `Sampling`.
SAMPLING_FIELDS = frozenset(
    {
        *("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    }
)
# What no engine honours here, each with the values at which it asks for nothing.
UNSUPPORTED: dict[str, tuple[float, ...]] = {
    "tokenized.query_token_ids": (),
    "sampling_config.beam_width": (1,),
    "sampling_config.beam_width_array": (),
    "sampling_config.beam_search_diversity_rate": (0,),
    "sampling_config.length_penalty": (0, 1),
    "sampling_config.early_stopping": (0, 1),
    "sampling_config.top_p_min": (),
    "sampling_config.top_p_reset_ids": (),
    "sampling_config.top_p_decay": (1,),
    "sampling_config.prompt_ignore_length": (0,),
    "sampling_config.no_repeat_ngram_size": (0,),
    "output_config.return_context_logits": (),
    "output_config.return_generation_logits": (),
    "output_config.return_encoder_output": (),
    "output_config.return_perf_metrics": (),
    "lora_config.weights": (),
    "lora_config.config_json": (),
    "prompt_tuning_config": (),
    "kv_cache_retention": (),
    "lookahead_config": (),
    "cache_salt_id": (),
}
GUIDES: dict[int, Any] = {
    pb.GuidedDecodingParams.GUIDE_TYPE_JSON_SCHEMA: "json_schema",
    pb.GuidedDecodingParams.GUIDE_TYPE_REGEX: "regex",
    pb.GuidedDecodingParams.GUIDE_TYPE_EBNF_GRAMMAR: "gbnf",
    pb.GuidedDecodingParams.GUIDE_TYPE_STRUCTURAL_TAG: "structural_tag",
}
ANY_JSON_OBJECT = Constraint("json_schema", '{"type": "object"}')
PHASES: dict[int, Any] = {
    pb.DisaggregatedParams.REQUEST_TYPE_CONTEXT_AND_GENERATION: "context_and_generation",
    pb.DisaggregatedParams.REQUEST_TYPE_CONTEXT_ONLY: "context_only",
    pb.DisaggregatedParams.REQUEST_TYPE_GENERATION_ONLY: "generation_only",
}


def read_request(message: pb.GenerateRequest, model: "Model") -> Request:
    refuse_unsupported(message)
    media = [
        InlineMedia("image", data, f"image_data[{index}]")
        for index, data in enumerate(message.multimodal_input.image_data)
    ]
    return Request(
        id=message.request_id,
        prompt=_read_prompt(message.tokenized, model, has_media=bool(media)),
        media=media,
        sampling=_read_sampling(message, model),
        n=message.sampling_config.num_return_sequences or 1,
        stop=list(message.stop),
        ignore_eos=message.ignore_eos,
        constraint=_read_guide(message.guided_decoding),
        adapter=_read_adapter(message, model),
        disaggregation=_read_disaggregation(message),
        detokenize=False,
    )


def refuse_unsupported(message: Message, prefix: str = "") -> None:
    for name, value in _given(message).items():
        path = prefix + name
        if path in UNSUPPORTED and value not in UNSUPPORTED[path]:
            raise Unsupported(f"this worker does not support {path}; leave it unset")
        if isinstance(value, Message):
            refuse_unsupported(value, f"{path}.")


def _given(message: Message) -> dict[str, Any]:
    """The fields that were set. Reading any other would give zero, which is rarely its default."""
    return {field.name: value for field, value in message.ListFields()}


def _read_prompt(prompt: pb.TokenizedInput, model: "Model", *, has_media: bool) -> str | list[int]:
    # smg expands each image's placeholder in the ids. Engines do that themselves, from the text.
    if has_media and prompt.original_text:
        return prompt.original_text
    token_ids = list(prompt.input_token_ids)
    if not token_ids:
        raise InvalidRequest("tokenized.input_token_ids is empty; send the prompt's token ids")
    if not has_media:
        return token_ids
    model.config.limits.check("max_text_chars", len(token_ids), "tokens")
    model.validator.check_token_ids(token_ids, "input_token_ids")
    return model.tokenizer.decode(token_ids)


def _read_sampling(message: pb.GenerateRequest, model: "Model") -> Sampling:
    given = _given(message.sampling_config)
    values = {name: given[name] for name in given.keys() & SAMPLING_FIELDS}
    if values.get("top_k") == -1:  # How vLLM's and SGLang's clients turn it off.
        del values["top_k"]
    wanted = _given(message.output_config)
    bad_tokens = ((token_id,) for token_id in set(message.bad_token_ids))
    return Sampling(
        **values,
        max_tokens=message.max_tokens or None,
        logit_bias=_read_bias(message.embedding_bias, model.info.vocab_size),
        banned_sequences=(*bad_tokens, *_spell_bad_words(message.bad, model)),
        stop_token_ids=tuple(message.stop_token_ids),
        logprobs=wanted.get("logprobs"),
        prompt_logprobs=wanted.get("prompt_logprobs"),
    )


def _read_bias(bias: Sequence[float], vocab_size: int) -> dict[int, float]:
    if bias and len(bias) != vocab_size:
        raise InvalidRequest(
            f"embedding_bias has {len(bias)} values; send one for each of the {vocab_size} tokens"
        )
    return {token_id: value for token_id, value in enumerate(bias) if value}


def _spell_bad_words(words: Sequence[str], model: "Model") -> list[tuple[int, ...]]:
    """The ids of each bad word, also in the form that it takes after a space."""
    model.config.limits.check("max_stop_strings", len(words), "bad strings")
    model.config.limits.check("max_text_chars", sum(map(len, words)), "characters of bad strings")
    spellings = []
    for word in words:
        bare, spaced = (
            tuple(model.tokenizer.encode(text, add_special_tokens=False))
            for text in (word, f" {word}")
        )
        if not bare:
            raise InvalidRequest("bad has a string with no tokens; remove it")
        spellings += [bare] if spaced[-len(bare) :] == bare else [bare, spaced]
    return spellings


def _read_guide(params: pb.GuidedDecodingParams) -> Constraint | None:
    if params.guide_type in GUIDES:
        return Constraint(GUIDES[params.guide_type], params.guide)
    if params.guide_type == params.GUIDE_TYPE_JSON:
        return Constraint("json_schema", params.guide) if params.guide else ANY_JSON_OBJECT
    if params.guide_type or params.guide:
        raise InvalidRequest(
            f"guided_decoding.guide_type cannot be {params.guide_type}; say what the guide is"
        )
    return None


def _read_adapter(message: pb.GenerateRequest, model: "Model") -> str | None:
    if not message.HasField("lora_config"):
        return None
    names = [adapter.name for adapter in model.config.adapters]
    position = message.lora_config.task_id
    if not 0 <= position < len(names):
        raise InvalidRequest(
            f"lora_config.task_id cannot be {position}; it is a position, from 0, among the "
            f"loaded LoRA adapters, which are {names}"
        )
    return names[position]


def _read_disaggregation(message: pb.GenerateRequest) -> Phase | None:
    if not message.HasField("disaggregated_params"):
        return None
    params = message.disaggregated_params
    if params.request_type not in PHASES:
        raise InvalidRequest(f"disaggregated_params.request_type cannot be {params.request_type}")
    context = params.context_phase_params
    has_context = params.HasField("context_phase_params")
    return Phase(
        request_type=PHASES[params.request_type],
        context_request_id=params.ctx_request_id,
        first_token_ids=(context.first_gen_token_id,) if has_context else (),
        opaque_state=context.kv_cache_blocks,
    )
