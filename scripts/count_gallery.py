"""Counts the llama-cpp entries of a LocalAI gallery as served, handed over or failing, on a CPU.

Each entry's settings go through the load's own code. Its files are not fetched, so what only their
headers would show is inferred from the entry's words, by the patterns below. These are
model-labelled, and an entry that none of them matches counts as handed over.
"""

# pyright: reportMissingImports=false
# It cannot follow the mapping that makes the top-level folders into the package `enginebay`.

import argparse
import functools
import logging
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from enginebay.backends.transformers.loop.arguments import read_arguments
from enginebay.common.config.resolve import resolve_settings
from enginebay.common.errors import LoadError, NotServed
from enginebay.common.gguf.architectures import ARCHITECTURES
from enginebay.services.doctor.report import Verdict
from enginebay.services.localai.config.llama_cpp import names_gguf
from enginebay.services.localai.config.model_yaml import read_definitions
from enginebay.services.localai.handover.reasons import check_served

Entry = dict[str, Any]

NEWEST = 150
# By `general.architecture`. The first match wins, so a family comes before those that it contains.
FAMILIES = {
    "speech": r"tts|omni|\basr\b|ultravox|voxtral",
    "laguna": r"laguna",
    "minimax-m2": r"minimax-m2",
    "other": r"minimax|kimi-k3|inkling|\bling-\d|hunyuan|\bhy-?(mt|3)|mellum|muse-glim|rwkv"
    r"|north-mini|instella|step-3|jamba|ernie|olmo|afm-|\bdream-|moondream|command-?r|\baya-|exaone"
    r"|glm-(5|ocr|4\.\dv|4-|z1)|\bglm-?4\b(?!\.)|(?<!b-)deepseek-(v4|v3\.2|ocr|coder-v2)|mistral-small-4"
    r"|minicpm(?!5)|nanbeige4\.2|jina|embeddinggemma|gemma-?3n|falcon-?h1|internlm\d"
    r"|nemotron-(super-49|ultra|51|3-embed)|starcoder|apertus|seed-oss|bonsai|iquest",
    "qwen3next": r"qwen3-(coder-)?next",
    "qwen35": r"qw(en|opus)-?3\.[5-9]|qwen3-?5|qwythos|ornith|hermes3\.6|35b-a3b|huihui3\.5",
    "qwen3vl": r"qwen3-?vl",
    "qwen2vl": r"qwen2(\.5)?-?vl",
    "gemma4": r"gem(ma|opus|mable)-?4(?!b)|26b-a4b",
    "gemma3": r"gemma-?3|medgemma",
    "gemma2": r"gemma",
    "lfm2": r"lfm-?2",
    "nemotron_h": r"nemotron-(3|nano-\d+b-v2|h\b)",
    "granite": r"granite",
    "gpt-oss": r"gpt-oss|harmony",
    "deepseek2": r"glm-4\.7-flash|kimi-k2|deepseek-v3",
    "glm4moe": r"glm-4\.[5-7]",
    "qwen3": r"qwen-?3",
    "qwen2": r"qwen|qwq",
    "smollm3": r"smollm3",
    "phi3": r"phi-?[34]",
    "phi2": r"phi-?2",
    "nomic-bert": r"nomic-embed",
    "bert": r"\bbert|minilm|\bbge-",
    "llama": r"llama|\bl3\b|[sx]tral|\bnemo\b|\bmn-|smol|\byi-|falcon3|minicpm5",
}
# Recipes that hold a tensor type which is not served.
OTHER_TYPES = re.compile(r"\b(iq[123]|tq[12]?|nvfp4|q1_0|q2_0)|ud-q[23]_|apex.*-(mini|nano)\b")
# A family, then a file's name. Gemma 4 12B's projector is of another type.
WITH_PROJECTOR = re.compile(r"qwen35 |qwen3vl |gemma3 |gemma4 .*(26|31|e2|e4)b|llama .*smolvlm")


def infer_family(entry: Entry, model: str) -> str:
    """The entry's name is the best evidence, and its description the worst."""
    texts = (f"{entry['name']} {model}", " ".join(entry.get("urls", ())), entry.get("url", ""))
    for text in (*texts, " ".join([*entry.get("tags", ()), entry.get("description", "")])):
        words = re.sub(r"llama[.-]?cpp|ollama", "", text.lower().replace("_", "-"))
        for family, pattern in FAMILIES.items():
            if re.search(pattern, words):
                return family
    return "unknown"


def judge(entry: Entry, config: Entry, scratch_dir: Path) -> tuple[Verdict, str] | None:
    """None if the entry is not for llama-cpp."""
    if config.get("backend", "llama-cpp") != "llama-cpp" or "parameters" not in config:
        return None
    (scratch_dir / "model.yaml").write_text(yaml.safe_dump(config))
    try:
        (definition,) = read_definitions(scratch_dir / "model.yaml")
        options = definition.read_options()
        if not (names_gguf(options) or "backend" in config):
            return None
        check_served(options, "transformers", None, [definition])
        read_arguments(resolve_settings(definition.read_spec(options), "transformers"))
    except NotServed as error:
        return Verdict.HANDED_OVER, error.reason
    except LoadError as error:
        return Verdict.WILL_FAIL, f"{entry['name']}: {error}"
    family, name = infer_family(entry, options.Model), options.Model.lower()
    if family not in ARCHITECTURES:
        return Verdict.HANDED_OVER, f"architecture: {family}"
    if OTHER_TYPES.search(name.replace("_iq", "-iq")):
        return Verdict.HANDED_OVER, "tensor type"
    if options.MMProj and not WITH_PROJECTOR.match(f"{family} {name}"):
        return Verdict.HANDED_OVER, "projector"
    return Verdict.SERVED, family


@functools.cache
def read_base(path: Path) -> Entry:
    """The settings that an entry's `url` names, from the file of that name beside the index."""
    text = _load(path.read_text()).get("config_file") if path.is_file() else None
    return _load((text or "").replace("\\'", "'")) or {}  # Only Go's parser knows that escape.


def merge(base: Entry, overrides: Entry) -> Entry:
    return base | {
        key: merge(base[key], value) if isinstance(base.get(key), dict) and value else value
        for key, value in overrides.items()
    }


def count(index: Path) -> list[tuple[Verdict, str]]:
    """In the index's order, which has the newest entries first."""
    results = []
    with tempfile.TemporaryDirectory() as scratch_dir:
        for entry in _load(index.read_text()):
            base = read_base(index.parent / Path(entry.get("url", "")).name.partition("@")[0])
            config = merge(base or entry.get("config_file", {}), entry.get("overrides", {}))
            results.append(judge(entry, config, Path(scratch_dir)))
    return [result for result in results if result]


def summarize(title: str, results: list[tuple[Verdict, str]]) -> str:
    lines = [f"{title}: {len(results)}"]
    for verdict in (Verdict.SERVED, Verdict.HANDED_OVER, Verdict.WILL_FAIL):
        reasons = Counter(reason for each, reason in results if each == verdict)
        details = ", ".join(f"{reason} {number}" for reason, number in reasons.most_common())
        share = reasons.total() / max(len(results), 1)
        lines.append(f"  {verdict:11} {reasons.total():5} {share:4.0%}  {details}")
    return "\n".join(lines)


def _load(text: str) -> Any:
    return yaml.load(text, yaml.CSafeLoader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m scripts.count_gallery", description=__doc__)
    parser.add_argument("index", type=Path, help="gallery/index.yaml, in a checkout of LocalAI")
    logging.disable(logging.ERROR)
    found = count(parser.parse_args().index)
    print(summarize("All", found), summarize("The newest", found[:NEWEST]), sep="\n")  # noqa: T201
