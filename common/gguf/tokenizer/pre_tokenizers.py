"""The pre-tokenizers of BPE vocabularies. A header holds only a name, whose meaning is llama.cpp's.

A name that is not here is never guessed at: a wrong split gives fluent but worse answers.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it left."""
    ignore_merges: bool = False
    """A piece that is a token is taken whole."""
    adds_bos: bool = False
    """Unless the header says otherwise."""
    is_byte_level: bool = True
    """If not, tokens are spelled as SentencePiece spells them."""


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_LINES = r"[^\n]+|\n+"


def _gpt4(number: str, letter: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    word, signs = f"{_LEAD}[{letter}]+", rf" ?[^\s{letter}\p{{N}}]+{after_signs}"
    return "|".join((_CONTRACTION, word, number, signs, _BLANKS))


def _by_case(number: str, ending: str = "") -> str:
    """Splits camelCase. To llama.cpp, only ASCII letters have a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"
    return "|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _BLANKS))


_LLAMA3 = PreTokenizer((_gpt4(_THREE_DIGITS),))
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS,
)
_DEEPSEEK_CODER = (
    *(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"),
    *(r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+", _DIGIT),
)

_NAMES = {
    "gpt-2 phi-2 mpt olmo exaone4 granite-docling roberta-bpe modern-bert": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": replace(
        _LLAMA3, ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _LLAMA3,
    "glm4 glm5": replace(_LLAMA3, ignore_merges=True),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _gpt4(r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen f2llmv2 megrez stablelm2 hunyuan": PreTokenizer((_gpt4(_DIGIT),)),
    "qwen35": PreTokenizer((_gpt4(_DIGIT, letter=r"\p{L}\p{M}"),)),
    "seed-coder": PreTokenizer((_gpt4(_DIGIT, after_signs=""),)),
    "laguna": PreTokenizer((_LINES, _gpt4(_DIGIT))),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(
        (_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)
    ),
    "deepseek-v3 hunyuan-dense": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "gemma4": PreTokenizer((_LINES,), is_byte_level=False),
}
PRE_TOKENIZERS = {name: row for names, row in _NAMES.items() for name in names.split()}
