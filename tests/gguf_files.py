"""Small GGUF files, written with the `gguf` package."""

import json
from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from enginebay.common.config.gguf_checkpoint import read_gguf_checkpoint
from enginebay.common.errors import NotServed


def add_metadata(writer, metadata):
    for key, value in metadata.items():
        if key.endswith("_token_id") and type(value) is int and value >= 0:
            writer.add_uint32(key, value)  # llama.cpp takes no other type.
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def write_gguf(path, architecture, metadata=None, tensors=None, **writer_options):
    """Returns the file, or the first part. A tensor is an array, or an array and a type's name."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    add_metadata(writer, metadata or {})
    for name, tensor in (tensors or {}).items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, "F32")
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(np.float32(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    first = writer.format_shard_names(path)[0]
    writer.close()
    return first


LLAMA_KEYS = {
    "llama.block_count": 2,
    "llama.context_length": 512,
    "llama.embedding_length": 64,
    "llama.feed_forward_length": 96,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}
LLAMA_SHAPES = {
    **{"attn_norm": [64], "attn_q": [64, 64], "attn_k": [32, 64], "attn_v": [32, 64]},
    **{"attn_output": [64, 64], "ffn_norm": [64]},
    **{"ffn_gate": [96, 64], "ffn_up": [96, 64], "ffn_down": [64, 96]},
}


def byte_vocabulary(size=259):
    """One token for each byte, ChatML's two, one merged token, and padding."""
    tokens = [*sorted(ByteLevel.alphabet()), "<|im_end|>", "<|im_start|>", "Ġa"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{n}]" for n in range(len(tokens), size)],
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 1] + [5] * (size - len(tokens)),
        "tokenizer.ggml.merges": ["Ġ a"],
        "tokenizer.ggml.eos_token_id": 256,
        "tokenizer.ggml.bos_token_id": 257,
        "tokenizer.chat_template": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    }


def llama_tensors():
    shapes = {"token_embd": [259, 64], "output_norm": [64], "output": [259, 64]}
    shapes |= {f"blk.{n}.{name}": shape for n in range(2) for name, shape in LLAMA_SHAPES.items()}
    rng = np.random.default_rng(0)
    return {f"{name}.weight": rng.normal(len(s) == 1, 0.3, s) for name, s in shapes.items()}


def write_llama(path, metadata=None, tensors=None, **writer_options):
    """A tiny Llama that can chat, with these keys and tensors changed. None removes one."""
    metadata = LLAMA_KEYS | byte_vocabulary() | (metadata or {})
    tensors = llama_tensors() | (tensors or {})
    present = ({k: v for k, v in items.items() if v is not None} for items in (metadata, tensors))
    return write_gguf(path, "llama", *present, **writer_options)


HEADERS_FILE = Path(__file__).parent / "llama_cpp" / "headers.jsonl"
HEADERS = dict(map(json.loads, HEADERS_FILE.read_text().splitlines()))
"""The keys and tensor shapes that llama.cpp's converter wrote for a tiny model of each family."""


def write_family(path, name, weights=None):
    """A model with one of `HEADERS`, and these weights or random ones."""
    architecture, keys, shapes = HEADERS[name]
    rng = np.random.default_rng(0)
    tensors = {tensor: rng.normal(0, 0.1, shape) for tensor, shape in shapes.items()}
    tensors |= {n: np.ones_like(t) for n, t in tensors.items() if n.startswith("rope_")}
    tensors |= {n: -np.exp(t) for n, t in tensors.items() if n.endswith("ssm_a")}
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    vocabulary = byte_vocabulary(shapes["token_embd.weight"][0])
    return write_gguf(path, architecture, keys | vocabulary, weights or tensors)


def why_not_served(path):
    try:
        read_gguf_checkpoint(path)
    except NotServed as error:
        return error.reason
    return None
