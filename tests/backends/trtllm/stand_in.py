"""A stand-in for the `tensorrt_llm` package, which installs only beside an NVIDIA GPU.

It has the API of release 1.2 and its traps, each marked "Trap". Its model counts: the likeliest
token is always the last one plus 1.
"""

import asyncio
import functools
import os
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from pydantic import BaseModel
from transformers import AutoTokenizer

VOCAB_SIZE = 49152
TOKENS_PER_IMAGE = 40


class RequestError(RuntimeError):
    pass


class Strict(BaseModel, extra="forbid"):
    pass


class KvCacheConfig(Strict):
    dtype: str = "auto"
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float = 0.9
    max_tokens: int | None = None


class LoraConfig(Strict):
    lora_target_modules: list[str]
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None


class TorchLlmArgs(Strict):
    model: str
    tokenizer: str | None = None
    backend: str | None = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    dtype: str = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    max_batch_size: int | None = None
    max_input_len: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int = 8192
    enable_chunked_prefill: bool = False
    num_postprocess_workers: int = 0
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    sampler_type: Literal["auto", "TorchSampler", "TRTLLMSampler"] = "auto"
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cuda_graph_config: dict | None = {}
    lora_config: LoraConfig | None = None
    speculative_config: Any = None
    cache_transceiver_config: dict | None = None


@dataclass(kw_only=True, slots=True)
class GuidedDecodingParams:
    grammar: str | None = None


@dataclass(kw_only=True, slots=True)
class DisaggregatedParams:
    request_type: str | None = None
    first_gen_tokens: list[int] | None = None
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str

    def __post_init__(self):
        if not os.path.exists(self.lora_path):
            raise ValueError(f"no such path: {self.lora_path}")


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int = 32  # Trap.
    min_tokens: int | None = None
    bad: list[str] | None = None
    _bad_word_ids: list[list[int]] | None = field(default=None, init=False)
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    embedding_bias: torch.Tensor | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    logprobs: int | None = None
    return_context_logits: bool = False
    guided_decoding: GuidedDecodingParams | None = None
    detokenize: bool = True
    add_special_tokens: bool = True


def logits_after(token_id):
    logits = torch.zeros(VOCAB_SIZE)
    logits[token_id + 1], logits[token_id + 2] = 10.0, 9.0
    return logits


class Result:
    """Trap: iterating yields this same object, its outputs cumulative."""

    def __init__(self, llm, prompt, params, part, is_cached):
        asyncio.get_running_loop()  # Trap: off the loop's thread, its queue would block.
        self.prompt_token_ids, self.params, self.part = prompt, params, part
        self.outputs = [SimpleNamespace(token_ids=[], logprobs=[], finish_reason=None)]
        self.finished = self.is_aborted = False
        self.cached_tokens = len(prompt) - 1 if is_cached else 0
        self.context_logits = None
        if params.return_context_logits:  # Trap: cached positions have none.
            self.context_logits = torch.stack([*map(logits_after, prompt[self.cached_tokens :])])
        self._llm = llm
        self._generator = torch.Generator().manual_seed(params.seed or 0)  # Trap.
        self._matcher = params.guided_decoding and llm.compile(params.guided_decoding.grammar)

    def abort(self):  # Trap: nothing else stops a request.
        self.is_aborted = True

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        await asyncio.sleep(0)
        if self._llm.faults:
            self._llm.faults.pop()(self)
        else:
            self.outputs[0].finish_reason = self._advance(self.outputs[0])
        self.finished = self.outputs[0].finish_reason is not None
        return self

    def _advance(self, output):
        params, history = self.params, self.prompt_token_ids + output.token_ids
        token_id = self._sample(history, len(output.token_ids))
        if token_id == params.end_id and not params.ignore_eos:
            return "stop"  # Trap: the end token is left out.
        output.token_ids.append(token_id)
        if params.logprobs:  # Trap: 0 is off.
            row = logits_after(history[-1]).log_softmax(0)
            top = [] if self._llm.is_full_sampler else row.topk(params.logprobs).indices.tolist()
            output.logprobs.append(
                {id: SimpleNamespace(logprob=row[id].item()) for id in (*top, token_id)}
            )
        if self.part and self.part.request_type == "context_only":
            return "not_finished"
        if len(output.token_ids) == params.max_tokens:  # Trap: before the stop words.
            return "length"
        if token_id in (params.stop_token_ids or ()) and not params.ignore_eos:
            if not params.include_stop_str_in_output:
                output.token_ids.pop()  # Trap.
            return "stop"
        return None

    def _sample(self, history, num_generated):
        params, logits = self.params, logits_after(history[-1])
        if params.embedding_bias is not None:
            logits += params.embedding_bias
        for *head, last in params._bad_word_ids if params.bad is not None else ():  # Trap.
            if history[len(history) - len(head) :] == head:
                logits[last] = -torch.inf
        if num_generated < (params.min_tokens or 0):
            logits[params.end_id] = -torch.inf
        if self._matcher:
            allowed = torch.frombuffer(
                bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8
            )
            logits[allowed == 0] = -torch.inf
        if params.top_k == 1 or (params.top_k, params.top_p) == (None, None):  # Trap.
            token_id = int(logits.argmax())
        else:
            probabilities = (logits / params.temperature).softmax(0)
            token_id = int(torch.multinomial(probabilities, 1, generator=self._generator))
        if self._matcher:
            self._matcher.consume_token(token_id)
        return token_id


class LLM:
    def __init__(self, **kwargs):
        self.args = TorchLlmArgs(**kwargs)
        if self.args.tensor_parallel_size > 2:  # Trap: the message alone says nothing.
            raise RuntimeError("Executor worker returned error") from OSError("too few GPUs")
        self.tokenizer = SimpleNamespace(tokenizer=load_tokenizer(self.args.tokenizer))
        self.input_processor = SimpleNamespace()
        self.is_full_sampler = self.args.sampler_type == "TRTLLMSampler"
        self.is_shutdown = False
        self._executor = SimpleNamespace(
            mpi_futures=[Future()], is_shutdown=lambda: self.is_shutdown
        )
        self.requests, self.faults, self._seen = [], [], set()

    def generate_async(
        self,
        inputs,
        sampling_params,
        lora_request=None,
        streaming=False,
        disaggregated_params=None,
        cache_salt=None,
    ):
        assert streaming
        prompt = inputs.get("prompt_token_ids")
        if prompt is None:
            if inputs["prompt"].count("<image>") != len(inputs["multi_modal_data"]["image"]):
                raise ValueError("the prompt needs one placeholder for each image")
            prompt = [9] * TOKENS_PER_IMAGE * len(inputs["multi_modal_data"]["image"])
        if len(prompt) > self.args.max_num_tokens and not self.args.enable_chunked_prefill:  # Trap.
            raise ValueError("the prompt is longer than max_num_tokens")
        key = (cache_salt, *prompt)
        result = Result(self, prompt, sampling_params, disaggregated_params, key in self._seen)
        result.lora = lora_request
        self._seen.add(key)
        self.requests.append(result)
        return result

    def compile(self, grammar):
        assert self.args.guided_decoding_backend == "llguidance"  # Trap: it is off by default.
        matcher = LLMatcher(
            load_vocabulary(self.args.tokenizer), LLMatcher.grammar_from_lark(grammar)
        )
        assert not matcher.is_error(), "Trap: a bad grammar can fail the whole batch."
        return matcher

    def shutdown(self):
        self.is_shutdown = True


@functools.cache
def load_tokenizer(path):
    return AutoTokenizer.from_pretrained(path)


@functools.cache
def load_vocabulary(path):
    return from_tokenizer(load_tokenizer(path))


def modules():
    """The package's modules, by name, each with only what the real one exports."""
    exports = {
        "": {"__version__": "1.2.1"},
        ".executor": {"LoRARequest": LoRARequest},
        ".llmapi": {
            cls.__name__: cls
            for cls in (
                LLM,
                SamplingParams,
                GuidedDecodingParams,
                DisaggregatedParams,
                RequestError,
            )
        },
        ".llmapi.llm_args": {
            "TorchLlmArgs": TorchLlmArgs,
            "update_llm_args_with_extra_dict": lambda args, extra: args | extra,
        },
        ".lora_helper": {
            "get_default_trtllm_modules_to_hf_modules": lambda: {
                "attn_q": "q_proj",
                "mlp_gate": "up_proj",
            }
        },
    }
    made = {f"tensorrt_llm{suffix}": ModuleType(f"tensorrt_llm{suffix}") for suffix in exports}
    for module, names in zip(made.values(), exports.values(), strict=True):
        vars(module).update(names)
    return made
