"""Drives llguidance's matcher with real tokenizers, as an engine's sampler does."""

import random
import re
from functools import cache

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from enginebay.common.constraints.compiler import GrammarCompiler
from enginebay.common.constraints.turn_request import request_turn
from enginebay.common.parsing import REASONING_FORMATS, TOOL_FORMATS, Formats
from enginebay.common.parsing.formats.syntax import for_prompt

_MARKER = re.compile(
    r"｜DSML｜|\]<\]minimax\[>\[|<\|\"\|>|\[/?[A-Z_]+\]|<(?!/?(?:func|param|invoke))[^<>\s{=\"']+>"
)


def _every_marker():
    rows = [for_prompt(row, "") for row in (*TOOL_FORMATS.values(), *REASONING_FORMATS.values())]
    found = _MARKER.findall(repr(rows) + "<|start|>")
    return sorted({marker for marker in found if "DSML" not in marker} | {"｜DSML｜"})


class Compiler:
    """Does in this process what a server does in its grammar worker."""

    def __init__(self, compiler, formats):
        self._compiler, self._formats = compiler, formats

    def build(self, *args, **kwargs):
        request = request_turn(self._formats, *args, **kwargs)
        return request and self._compiler.compile(request)

    def compile(self, *args, **kwargs):
        grammar = self.build(*args, **kwargs)
        return grammar and grammar.lark


class Vocabulary:
    def __init__(self, repo, eos, extra_tokens=()):
        try:
            path = hf_hub_download(repo, "tokenizer.json", local_files_only=True)
        except LocalEntryNotFoundError:
            path = hf_hub_download(repo, "tokenizer.json")
        self.backend = Tokenizer.from_file(path)
        self.backend.add_special_tokens(list(extra_tokens))
        self.eos = self.backend.token_to_id(eos)
        self.tokenizer = LLTokenizer(self.backend.to_str(), eos_token=self.eos)
        self._compiler = GrammarCompiler(self.backend.to_str(), [self.eos])
        # Short ASCII tokens and markers keep a random walk near the grammar's structure.
        texts = [self.tokenizer.decode_bytes([i]) for i in range(self.tokenizer.vocab_size)]
        self._weights = np.array(
            [
                20 if self.tokenizer.is_special_token(i) else _weight(text)
                for i, text in enumerate(texts)
            ]
        )

    def compiler(self, tool=None, reasoning=None):
        """A compiler for some formats. They share one vocabulary, which takes a second to build."""
        tool = TOOL_FORMATS[tool] if isinstance(tool, str) else tool
        return Compiler(self._compiler, Formats(tool, REASONING_FORMATS.get(reasoning)))

    def matcher(self, lark):
        matcher = LLMatcher(self.tokenizer, lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, lark, text, spelled=False):
        """With `spelled`, the text is written a character at a time, so with no special token."""
        encode = self.backend.encode
        pieces = text if spelled else [text]
        tokens = [i for piece in pieces for i in encode(piece, add_special_tokens=False).ids]
        matcher = self.matcher(lark)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walk(self, lark, seed, prefer="", limit=1500):
        """Samples under the masks until the end token. It leans towards the tokens of `prefer`."""
        rng = random.Random(seed)
        matcher = self.matcher(lark)
        script = self.backend.encode(prefer, add_special_tokens=False).ids
        tokens = []
        for _ in range(limit):
            bias = np.frombuffer(matcher.compute_logit_bias(), dtype=np.uint8)
            assert not matcher.is_error(), matcher.get_error()
            if script and bias[script[0]]:
                token = script.pop(0)
            elif bias[self.eos] and rng.random() < 0.6:
                token = self.eos
            else:
                allowed = np.flatnonzero(bias)
                totals = np.cumsum(self._weights[allowed])
                token = int(allowed[np.searchsorted(totals, rng.random() * totals[-1])])
            if token == self.eos:
                return self.backend.decode(tokens, skip_special_tokens=False)
            assert matcher.consume_token(token), matcher.get_error()
            tokens.append(token)
        raise AssertionError(f"no end in sight: {self.backend.decode(tokens, False)[:600]!r}")


def _weight(text):
    if text in (b'"', b"'", b"}", b"]", b")", b"<", b"/"):
        return 30
    return 1 if len(text) == 1 and text.isascii() else 0.001


@cache
def vocabulary(name):
    """`plain` has no marker among its tokens, `tokens` has them all, and `granite` has a few."""
    if name == "granite":
        return Vocabulary("ibm-granite/granite-4.0-350m", "<|end_of_text|>")
    extra = _every_marker() if name == "tokens" else ()
    return Vocabulary("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>", extra)
