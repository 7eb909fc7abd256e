"""Builds a tiny vision model of each family, and converts it with llama.cpp's own converter.

Usage: python -m tests.llama_cpp.projectors LLAMA_CPP_SOURCE FOLDER
"""

import json
import sys
from pathlib import Path

# Where the tests' models differ from what a GGUF file can say.
TEXT_CHANGES = {
    "smolvlm": {},
    "gemma3": {"tie_word_embeddings": True, "query_pre_attn_scalar": 8, "sliding_window": 12}
    | {"num_hidden_layers": 6, "layer_types": None},
    "gemma4": {"tie_word_embeddings": True, "pad_token_id": 0},
    "qwen3_vl": {},
    "qwen3_5": {},
}


def build(name, folder):
    from safetensors.torch import load_file, save_file

    from tests.tiny_vision_models import WRAPPERS, build_vision_model

    # The Gemma converter cuts padding from the vocabulary, which would change every logprob.
    size = len(WRAPPERS[name]()[0].tokenizer)
    sizes = {"vocab_size": size} | (
        {"vocab_size_per_layer_input": size} if name == "gemma4" else {}
    )
    build_vision_model(folder, name, **TEXT_CHANGES[name], **sizes)
    weights = load_file(file := folder / "model.safetensors")
    for key, bound in weights.items():
        if key.endswith(("_min", "_max")):  # Gemma 4's start infinite, and would clip nothing.
            weights[key] = bound.sign() * (1 if "input" in key else 2)
    # The converter knows weights and settings only where the models' publishers put them.
    if name == "gemma3":
        weights = {k.replace("tower.", "tower.vision_model."): v for k, v in weights.items()}
    save_file({key: value.clone() for key, value in weights.items()}, file)
    settings = json.loads((folder / "processor_config.json").read_text())
    flat = settings["image_processor"] | {"image_seq_length": settings.get("image_seq_length")}
    (folder / "preprocessor_config.json").write_text(json.dumps(flat))


def vocabulary(folder):
    from tests.gguf_files import byte_vocabulary

    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    keys = byte_vocabulary(256 + len(added))
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    for token in added:
        tokens[token["id"]], types[token["id"]] = token["content"], 3
    unused = tokens.index("<|AUDIO|>")
    tokens[unused], types[unused] = "Ġa", 1
    return keys


def convert(folder):
    import conversion
    import gguf

    from tests.gguf_files import add_metadata

    config = json.loads((folder / "config.json").read_text())
    kind, name = gguf.LlamaFileType.ALL_F32, config["architectures"][0]
    file = folder.with_name(f"{folder.name}-mmproj.gguf")
    conversion.get_model_class(name, mmproj=True)(folder, kind, file, eager=True).write()
    text = conversion.get_model_class("LlamaForCausalLM" if "Smol" in name else name)
    text.set_vocab = lambda self: add_metadata(self.gguf_writer, vocabulary(folder))
    text.no_mtp = True
    text(folder, kind, folder.with_suffix(".gguf"), eager=True).write()


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for name in TEXT_CHANGES:
        if not (target / f"{name}.gguf").exists():
            build(name, target / name)
            convert(target / name)
