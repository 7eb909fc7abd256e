import codecs
import textwrap

import pytest
from msgspec.structs import replace

from enginebay.common.config.schema import LoraAdapter, ModelSpec
from enginebay.common.errors import LoadError
from enginebay.services.localai.config.model_yaml import read_model_yaml

SAMPLE = """\
name: café
backend: vllm
parameters:
  model: org/model
context_size: 8192
gpu_memory_utilization: 0.8
enforce_eager: true
limit_mm_per_prompt:
  image: 4
lora_adapters: [loras/a, loras/b]
lora_scales: [1, 0.5]
template:
  use_tokenizer_template: true
options:
  - tool_parser:hermes
  - --kv-cache-dtype:fp8
engine_args:
  max_num_seqs: 64
  speculative_config: {method: ngram}
"""
MINIMAL = "parameters: {model: m}\n"


@pytest.fixture
def read(tmp_path):
    def read(content, engine="vllm"):
        path = tmp_path / "model.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_model_yaml(path, engine)

    return read


def test_a_file_reads_as_the_options_that_localai_would_send(read, tmp_path, caplog):
    assert read(SAMPLE) == ModelSpec(
        model="org/model",
        model_file=f"{tmp_path}/org/model",
        models_dir=str(tmp_path),
        name="café",
        context_size=8192,
        adapters=(LoraAdapter("a", "loras/a", 1.0), LoraAdapter("b", "loras/b", 0.5)),
        fields={
            "gpu_memory_utilization": 0.8,
            "enforce_eager": True,
            "limit_mm_per_prompt": {"image": 4, "video": 1, "audio": 1},
        },
        options=("tool_parser:hermes", "--kv-cache-dtype:fp8"),
        engine_args={"max_num_seqs": 64, "speculative_config": {"method": "ngram"}},
    )
    assert not caplog.messages


SAME = {
    "bom": codecs.BOM_UTF8 + SAMPLE.encode(),
    "utf-16-le": codecs.BOM_UTF16_LE + SAMPLE.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + SAMPLE.encode("utf-16-be"),
    "crlf": SAMPLE.replace("\n", "\r\n"),
    "cr": SAMPLE.replace("\n", "\r"),
    "tab-after-colon": SAMPLE.replace(": ", ":\t"),
    "trailing-space": SAMPLE.replace("\n", " \t\n"),
    "document-marks": f"---\n{SAMPLE}---\n",
    "list-of-one": "- " + SAMPLE.replace("\n", "\n  "),
    "upper-case": SAMPLE.replace("true", "TRUE"),
    "yes": SAMPLE.replace("true", "Yes"),
    "separator": SAMPLE.replace("8192", "8_192"),
    "whole-float": SAMPLE.replace("8192", "8192.0").replace("64", "6.4e1"),
    "merge": SAMPLE.replace("max_num_seqs: 64", "<<: [{max_num_seqs: 64}, {max_num_seqs: 1}]"),
    "empty-keys": SAMPLE + "dtype:\nlora_scale: ~\n",
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_other_ways_to_save_it_read_the_same(read, caplog, content):
    assert read(content) == read(SAMPLE)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("8192", '"8192"', 5),
        ("0.8", "'0.8'", 6),
        ("eager: true", 'eager: "true"', 7),
        ("eager: true", "eager: tRuE", 7),
        ("tool_parser:hermes", "tool_parser: hermes", 15),
        ("dtype:fp8", "dtype: fp8", 16),
    ],
)
def test_what_only_localai_refuses_reads_the_same_with_a_warning(read, caplog, old, new, line):
    assert read(SAMPLE.replace(old, new)) == read(SAMPLE)
    (warning,) = caplog.messages
    assert f"line {line}: LocalAI itself refuses" in warning


def doubling(pair):
    """One line of engine_args in which each value holds the one before it twice."""
    values = "".join(f", a{n + 1}: &a{n + 1} {pair % (n, n)}" for n in range(40))
    return f"engine_args: {{a0: &a0 {{x: 1}}{values}}}"


WRONG = {
    "tab-indent": (SAMPLE.replace("  model", "\tmodel"), 4, "tabs"),
    "no-break-space": (SAMPLE.replace("  image", "\xa0\xa0image"), 9, "U+00A0"),
    "no-break-after-colon": (SAMPLE.replace("size: ", "size:\xa0"), 5, r"\xa0"),
    "curly-quotes": (SAMPLE.replace("org/model", "“org/model”"), 4, "straight quotes"),
    "latin-1": (SAMPLE.encode("latin-1"), 1, "UTF-8"),
    "utf-16-unmarked": (MINIMAL.encode("utf-16-le"), 1, "UTF-8"),
    "no-space": (SAMPLE.replace("size: ", "size:"), 5, "colon"),
    "open-quote": (SAMPLE.replace("backend: ", 'backend: "'), 2, "quotes"),
    "decimal-comma": (SAMPLE.replace("0.8", "0,8"), 6, "'0,8'"),
    "thousands": (SAMPLE.replace("8192", "8.192"), 5, "whole number"),
    "round-thousands": (SAMPLE.replace("8192", "8.000"), 5, "whole number"),
    "unit": (SAMPLE.replace("8192", "8k"), 5, "'8k'"),
    "too-large": (SAMPLE.replace("8192", "99999999999"), 5, "2^31"),
    "not-a-boolean": (SAMPLE.replace("eager: true", "eager: maybe"), 7, "true or false"),
    "duplicate": (SAMPLE + "context_size: 1\n", 20, "line 5"),
    "scalar-for-list": (MINIMAL + "options: tool_parser:hermes", 2, "list"),
    "list-for-mapping": (MINIMAL + "engine_args: [a]", 2, "mapping"),
    "unindented-model": (SAMPLE.replace("  model", "model"), 4, "under `parameters:`"),
    "dotted-key": ("parameters.model: m", 1, "nest"),
    "two-documents": (f"{MINIMAL}---\n{MINIMAL}", 3, "one model"),
    "two-models": (f"- {MINIMAL}- {MINIMAL}", 2, "second model"),
    "alias-loop": (MINIMAL + "engine_args: &a {b: *a}", 2, "holds itself"),
    "aliases-of-aliases": (MINIMAL + doubling("[*a%d, *a%d]"), 2, "4,000,000"),
    "merges-of-merges": (MINIMAL + doubling("{<<: [*a%d, *a%d]}"), 2, "4,000,000"),
    "aliases-of-text": (
        f"{MINIMAL}engine_args: {{a: &a {'x' * 30_000}, b: [{'*a, ' * 10_000}]}}",
        2,
        "4,000,000 bytes",
    ),
    "far-too-deep": ("a:\n" + "- " * 100_000, 2, "nested"),
    "too-deep": (MINIMAL + "engine_args: {a: " + "[" * 70 + "]" * 70 + "}", 2, "nested"),
    "prose": ("hello", 1, "mapping"),
}


@pytest.mark.parametrize(("content", "line", "words"), WRONG.values(), ids=WRONG)
def test_a_mistake_is_refused_with_its_line(read, content, line, words):
    with pytest.raises(LoadError, match=rf"model\.yaml, line {line}: ") as caught:
        read(content)
    assert words in str(caught.value)


def test_a_missing_or_empty_file(read, tmp_path):
    with pytest.raises(LoadError, match="is empty"):
        read("# Nothing yet.\n")
    with pytest.raises(LoadError, match=r"cannot read .*absent\.yaml"):
        read_model_yaml(tmp_path / "absent.yaml", "vllm")


def test_scalars_mean_what_they_mean_to_go(read):
    spec = read(
        MINIMAL + "name: 007\nmain_gpu: 1\n"
        "engine_args: {a: no, b: 1e9, c: '1:30', d: 2025-01-01, e: '8', f: 1e-3, g: False, h: ~}"
    )
    assert (spec.name, spec.fields) == ("007", {"main_gpu": "1"})
    expected = ["no", 10**9, "1:30", "2025-01-01", "8", 0.001, False, None]
    assert repr(list(spec.engine_args.values())) == repr(expected)


def test_a_gallery_entry_reads_as_the_model_inside_it(read):
    entry = "name: outer\nconfig_file: |\n" + textwrap.indent(SAMPLE, "  ")
    assert read(entry) == read(SAMPLE)
    with pytest.raises(LoadError, match="line 7: context_size"):
        read(entry.replace("8192", "many"))


def test_a_fetched_artifact_is_where_localai_keeps_it(read, tmp_path):
    spec = read("artifacts: [{source: {repo: org/m}, resolved: {cache_key: abc}}]")
    assert spec.model == "org/m"
    assert spec.model_file == f"{tmp_path}/.artifacts/huggingface/abc/snapshot"


def test_a_backend_name_can_set_the_type(read):
    spec = read(MINIMAL + "backend: sentencetransformers", "transformers")
    assert spec == replace(read(MINIMAL), type="SentenceTransformer")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("parameters: {model: m, ignore_eos: true}", "itself applies parameters.ignore_eos"),
        (MINIMAL + "stopwords: [x]\ntemplate: {chat: y}", "applies stopwords, template.chat"),
        (MINIMAL + "gpu_layers: 9", "ignoring gpu_layers"),
        (MINIMAL + "gpu_layers: 0", "ignoring gpu_layers"),
        (MINIMAL + "diffusers: {img2img: true}", "ignoring diffusers.img2img"),
        (MINIMAL + "n_draft: 9", "n_draft, which is meant for other backends"),
        (MINIMAL + "template: {image: x}", "template.multimodal has replaced it"),
        (MINIMAL + "backend: cuda12-sglang", "pass --engine sglang"),
        (MINIMAL + "backend: enginebay", "pass --engine transformers"),
        (MINIMAL + "backend: whisper", "no engine has that name"),
        (MINIMAL + "max_model_length: 9", "did you mean 'max_model_len'"),
        (MINIMAL + "temperature: 0", "did you mean 'parameters.temperature'"),
    ],
)
def test_what_is_not_applied_is_named(read, caplog, content, words):
    assert read(content) == read(MINIMAL)
    (warning,) = caplog.messages
    assert words in warning
