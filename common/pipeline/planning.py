"""Everything that happens to a request before the engine sees it. Blocking, with no I/O."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ..chat.messages import Chat
from ..config.schema import ModelConfig
from ..constraints.checks import OutputWatcher
from ..constraints.compiler import CompiledGrammar
from ..constraints.turn_request import TurnRequest, request_turn
from ..engine import EngineInfo, Feature, GenerateRequest, Sampling
from ..engine.context import output_limit
from ..engine.disaggregation import Bootstrap, for_sibling
from ..engine.tensor import Tensor
from ..errors import InvalidRequest, Unsupported
from ..parsing import starts_in_reasoning
from ..parsing.formats.syntax import for_prompt
from ..parsing.prefill import Parser, PrefilledParser, settled_prompt
from ..parsing.response_template import ResponseAnswerStart
from ..parsing.turn.answer_start import AnswerStart
from ..text.detokenizer import Detokenizer
from ..text.json_input import read_json
from ..text.stop import AnswerStopMatcher, StopMatcher
from .codec import Codec
from .decoding import SequenceDecoder, Stops
from .prompting import EncodedPrompt, PromptEncoder
from .request import BASE_MODEL, Request
from .sampling import for_sequence, normalize
from .thinking import ThinkingBudget, closer_of
from .validation import Validator


@dataclass(frozen=True, slots=True)
class Plan:
    """One of a request's `n` sequences: what to ask the engine, and how to read its answer."""

    request: GenerateRequest
    decoder: SequenceDecoder
    thinking: ThinkingBudget | None = None
    watcher: OutputWatcher | None = None


@dataclass(frozen=True, slots=True)
class Draft:
    """A request's plans, which still lack the grammar for `turn` if there is one."""

    plans: list[Plan]
    turn: TurnRequest | None
    answer_turn: TurnRequest | None
    """What remains of `turn` if a thinking budget cuts the reasoning short."""
    new_answer_parser: Callable[[], Parser | None]

    def constrain(self, grammar: CompiledGrammar, answer: CompiledGrammar | None) -> list[Plan]:
        unenforced = grammar.unenforced
        answer_grammar = answer.lark if answer else None
        return [
            Plan(
                replace(plan.request, grammar=grammar.lark),
                plan.decoder,
                plan.thinking and dataclasses.replace(plan.thinking, answer_grammar=answer_grammar),
                OutputWatcher(unenforced, self.new_answer_parser()) if unenforced else None,
            )
            for plan in self.plans
        ]


class Planner:
    def __init__(self, config: ModelConfig, codec: Codec, info: EngineInfo) -> None:
        self._config = config
        self._codec = codec
        self._info = info
        self.eos_token_ids = tuple(id for id in codec.eos_token_ids if 0 <= id < info.vocab_size)
        # Other special tokens stay in the text, since they may be a format's markers. Those of an
        # encoder-decoder model are language codes and sentinels.
        self._hidden_ids = {*codec.tokenizer.framing_ids, *self.eos_token_ids}
        if info.is_encoder_decoder:
            self._hidden_ids |= codec.tokenizer.special_ids
        self._groups = itertools.count(1)
        self.validator = Validator(config, info)
        self.prompts = PromptEncoder(config, codec, info)

    def plan(self, request: Request) -> Draft:
        """Takes a request that passed `Validator.check_request`."""
        self.validator.check_sampling(request.sampling)
        prompt = self._encode(request)
        embeddings = request.prompt if isinstance(request.prompt, Tensor) else None
        length = embeddings.shape[0] if embeddings else len(prompt.token_ids)
        if length == 0:
            raise InvalidRequest("the prompt is empty; send some text or messages")
        if (top := request.sampling.prompt_logprobs) is not None:
            size = request.n * (length - request.sampling.prompt_logprobs_start) * (1 + top)
            self._config.limits.check("max_reply_tokens", size, "logprobs of the prompt")
        opening = settled_prompt(self._codec.formats.reasoning, prompt.head, prompt.prefill)
        turn = self._request_turn(request, opening)
        sampling = self._complete_sampling(request, prompt, length, is_constrained=turn is not None)
        shared = GenerateRequest(
            token_ids=prompt.token_ids,
            sampling=sampling,
            text=prompt.text if prompt.media else None,
            media=prompt.media,
            embeddings=embeddings,
            adapter=self._choose_adapter(request.adapter),
            group=next(self._groups) if request.n > 1 and not request.disaggregation else 0,
        )
        thinking = self._plan_thinking(request, opening, sampling)
        needs_text = request.detokenize or turn is not None  # The output may have to be validated.
        plans = [
            Plan(
                replace(
                    shared,
                    sampling=for_sequence(sampling, index),
                    disaggregation=for_sibling(request.disaggregation, index),
                ),
                self._new_decoder(index, request, prompt, sampling, needs_text),
                thinking,
            )
            for index in range(request.n)
        ]
        answer_turn = None
        if thinking:
            closer = closer_of(thinking.format, thinking.format.blocks[0])
            answer_turn = self._request_turn(request, opening + closer)

        def new_answer_parser() -> Parser | None:
            has_thought = starts_in_reasoning(self._codec.formats.reasoning, opening)
            return self._codec.new_parser(opening, ()) if has_thought else None

        return Draft(plans, turn, answer_turn, new_answer_parser)

    def _encode(self, request: Request) -> EncodedPrompt:
        prompt = request.prompt
        if isinstance(prompt, Chat | str):
            return self.prompts.encode(prompt, request)
        if request.media:
            raise InvalidRequest("media need a prompt in text; send that, not ids or embeddings")
        if isinstance(prompt, Tensor):
            self.validator.check_embeddings(prompt)
            return EncodedPrompt([])
        self.validator.check_token_ids(prompt, "the prompt")
        return EncodedPrompt(prompt)

    def _request_turn(self, request: Request, prompt: str) -> TurnRequest | None:
        if not (request.constraint or request.tools or request.tool_choice.mode != "auto"):
            return None
        if request.constraint and request.constraint.kind in ("json_schema", "structural_tag"):
            read_json(request.constraint.source, "the grammar's JSON", self._config.limits)
        # Raw text is constrained from its first token, unless the prompt left a thought open.
        may_think = _is_parsed(request) or starts_in_reasoning(
            self._codec.formats.reasoning, prompt
        )
        turn = request_turn(
            self._codec.formats,
            request.constraint,
            prompt=prompt if may_think else None,
            tools=request.tools,
            choice=request.tool_choice,
            parallel_calls=request.parallel_tool_calls,
            finishes_calls=request.finishes_calls,
        )
        if turn is not None:
            self.validator.require(Feature.GRAMMAR)
        return turn

    def _plan_thinking(
        self, request: Request, prompt: str, sampling: Sampling
    ) -> ThinkingBudget | None:
        """None if the request has no budget for reasoning that it could reach."""
        budget, formats = request.thinking_token_budget, self._codec.formats
        if budget is None or budget >= (sampling.max_tokens or 0):
            return None
        if formats.reasoning is None and formats.use_response_template:
            raise Unsupported(
                "a thinking budget needs this model's reasoning markers, which are not known; "
                "name them with the option reasoning_format:, or send no budget"
            )
        if formats.reasoning is None:
            return None
        if isinstance(request.prompt, Tensor):
            raise Unsupported("a thinking budget needs a prompt of text or ids, not embeddings")
        if self._info.is_encoder_decoder:
            raise Unsupported("an encoder-decoder model takes no thinking budget; send none")
        if isinstance(request.disaggregation, Bootstrap):
            raise Unsupported("SGLang's decode cannot resume after a thinking budget; send none")
        row = for_prompt(formats.reasoning, prompt)
        return ThinkingBudget(budget, row, row.opened_by(prompt), answer_grammar=None)

    def _complete_sampling(
        self, request: Request, prompt: EncodedPrompt, length: int, is_constrained: bool
    ) -> Sampling:
        options = self._config.options
        sampling = normalize(
            request.sampling, vocab_size=self._info.vocab_size, drop_seed=options.drop_seeds
        )
        if self._config.settings.draft_model:  # The load has warned of this.
            sampling = replace(sampling, min_p=0.0)
        self.validator.check_features(sampling)
        asked = sampling.max_tokens or options.max_new_tokens
        max_tokens = output_limit(asked, length, self._info)
        ends = self.eos_token_ids
        if (infill := self._codec.infill) and not isinstance(request.prompt, Chat):
            ends += tuple(
                id for id in infill.ends_after(prompt.token_ids) if id < self._info.vocab_size
            )
        # A finished grammar allows nothing but the end, so it overrules ignore_eos.
        if request.ignore_eos and not is_constrained:
            ends = ()
        return replace(
            sampling,
            max_tokens=max_tokens,
            min_tokens=min(sampling.min_tokens, max_tokens),
            stop_token_ids=tuple(dict.fromkeys((*ends, *sampling.stop_token_ids))),
        )

    def _choose_adapter(self, name: str | None) -> str | None:
        names = [adapter.name for adapter in self._config.adapters]
        if name in names:
            return name
        if name is None:
            return self._config.default_adapter
        if name == BASE_MODEL:
            return None
        raise InvalidRequest(
            f"no LoRA adapter is named {name[:100]!r}; choose from {[*names, BASE_MODEL]}"
        )

    def _new_decoder(
        self,
        index: int,
        request: Request,
        prompt: EncodedPrompt,
        sampling: Sampling,
        needs_text: bool,
    ) -> SequenceDecoder:
        tokenizer, is_encoder_decoder = self._codec.tokenizer, self._info.is_encoder_decoder
        rules = self._config.generation_rules
        stops = [stop for stop in (*request.stop, *rules.stop_strings) if stop]
        hidden_ids = {
            id
            for id in self._hidden_ids
            if not any(tokenizer.token_text(id) in stop for stop in stops)
        }
        detokenizer = Detokenizer(tokenizer, hidden_ids, begins_text=is_encoder_decoder)
        return SequenceDecoder(
            index,
            prompt_token_ids=prompt.token_ids,
            stop_token_ids=sampling.stop_token_ids,
            min_tokens=sampling.min_tokens,
            detokenizer=detokenizer if needs_text or stops else None,
            stops=self._new_stops(stops, request, prompt) if stops else None,
            parser=self._new_parser(request, prompt) if _is_parsed(request) else None,
            may_force_end=bool(rules.forced_eos_token_id),
        )

    def _new_stops(self, stops: list[str], request: Request, prompt: EncodedPrompt) -> Stops:
        start = self._new_answer_start(prompt) if _is_parsed(request) else None
        if start is None:
            return StopMatcher(stops, include_match=request.include_stop)
        return AnswerStopMatcher(
            stops,
            start,
            tokens=self._codec.tokenizer.added_tokens,
            include_match=request.include_stop,
        )

    def _new_answer_start(self, prompt: EncodedPrompt) -> AnswerStart | ResponseAnswerStart | None:
        formats = self._codec.formats
        if formats.use_response_template:
            return ResponseAnswerStart(self._codec.tokenizer.hf, prompt.text)
        if reasoning := formats.reasoning:
            return AnswerStart(reasoning, settled_prompt(reasoning, prompt.head, prompt.prefill))
        return None

    def _new_parser(self, request: Request, prompt: EncodedPrompt) -> Parser | None:
        new = partial(self._codec.new_parser, prompt.head, request.active_tools)
        parser = new()
        if parser and prompt.prefill and (twin := new()):
            return PrefilledParser(parser, twin, prompt.prefill)
        return parser


def _is_parsed(request: Request) -> bool:
    return isinstance(request.prompt, Chat) or bool(request.active_tools)
