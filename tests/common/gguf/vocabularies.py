"""A small vocabulary of each kind, made so that any wrong split of `TEXT` changes its ids.

Every short run of the text is a token, so tokens grow until the pre-tokenizer or a rule stops them.
"""

import gguf
from tokenizers.pre_tokenizers import ByteLevel

from enginebay.common.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS

TEXT = (
    " I'LL say it's camelCase,HTTPServer naïveÉté 1234567 x²½ $9+=<a>\n\n\t12  a/b;\r\n/c"
    "<|im_start|> hi<tool>\n\n\n  whole\u00a0e\u0301 नमस्ते 你好かな。🙂  <|im_end|>.end  "
)
LONGEST = 8
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# <|im_end|> is not flagged, as in many real files.
ADDED = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<|im_start|>": CONTROL}
ADDED |= {"<tool>": USER_DEFINED, "<|im_end|>": NORMAL}
IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _runs(text, alphabet=()):
    """Longer runs first, so that a token that has begun to grow goes on."""
    runs = (text[i : i + n] for n in range(LONGEST, 0, -1) for i in range(len(text) - n + 1))
    return dict.fromkeys([*runs, *alphabet], NORMAL)


def _keys(model, tokens, **keys):
    tokens = ADDED | {token: kind for token, kind in tokens.items() if token not in ADDED}
    scores = [-1.0 - id for id in range(len(tokens))]
    lists = {"tokens": [*tokens], "token_type": [*tokens.values()], "scores": scores}
    return {"model": model} | lists | IDS | keys


def _bpe(name):
    if PRE_TOKENIZERS[name].is_byte_level:
        [(text, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(TEXT)
        tokens = _runs(text, sorted(ByteLevel.alphabet()))
    else:
        tokens = _marked_runs()
    # No merge makes "whole", so only a tokenizer that ignores merges finds it.
    merges = [
        f"{t[:-1]} {t[-1]}" for t in tokens if tokens[t] == NORMAL and t[1:] and "whole" not in t
    ]
    return _keys("gemma4" if name == "gemma4" else "gpt2", tokens, pre=name, merges=merges)


def _marked_runs():
    runs = _runs(f" {TEXT}".replace(" ", "▁"))
    spelled = {token: kind for token, kind in runs.items() if "🙂" not in token}
    return spelled | {f"<0x{byte:02X}>": BYTE for byte in range(256)}


def _wordpiece(text, **keys):
    runs = [run for run in _runs(text) if len(run) < 4 and run.isprintable() and "🙂" not in run]
    tokens = dict.fromkeys([*runs, *(f"▁{run}" for run in runs)], NORMAL)
    return _keys("bert", tokens, seperator_token_id=2, **keys)


KINDS = {name: _bpe(name) for name in PRE_TOKENIZERS} | {
    "sentencepiece": _keys("llama", _marked_runs()),
    "sentencepiece, no prefix": _keys("llama", _marked_runs(), add_space_prefix=False),
    "wordpiece": _wordpiece(TEXT.lower()),
    "wordpiece, cased": _wordpiece(TEXT, **{"normalizer.lowercase": False}),
    "unigram": _keys("t5", _marked_runs()),
    "unigram, as XLM-R": _keys(
        "t5", _marked_runs(), add_space_prefix=True, remove_extra_whitespaces=True
    ),
}


def write_vocabulary(path, keys):
    """A file with no weights, in the types that llama.cpp insists on."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(
            key if key.startswith(("tokenizer.", "general.")) else f"tokenizer.ggml.{key}",
            value,
            kind,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return str(path)
