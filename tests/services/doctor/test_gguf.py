"""`doctor` on a folder of llama-cpp's models, some of which are not downloaded yet."""

import functools
import http.server
import threading

import pytest

from enginebay.services.doctor import remote_headers
from tests.gguf_files import write_gguf, write_llama
from tests.services.cli.test_register import add_stock, contents
from tests.services.doctor.test_doctor import examine  # noqa: F401
from tests.services.doctor.test_routing import LINE


@pytest.fixture
def url(tmp_path, monkeypatch):
    """Serves the folder `remote`, of whose files only the start may be read."""
    (tmp_path / "remote").mkdir()
    monkeypatch.setattr(remote_headers, "HEAD_BYTES", 20_000)
    monkeypatch.setattr(remote_headers, "LATER_PART_BYTES", 2_000)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "remote")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_each_entry_gets_the_verdict_of_its_header(tmp_path, url, examine):  # noqa: F811
    models = tmp_path / "models"
    models.mkdir()
    add_stock(tmp_path / "backends", {"cpu-llama-cpp": {"alias": "llama-cpp"}})
    for folder, prefix in ((models, "here"), (tmp_path / "remote", "far")):
        write_llama(folder / f"{prefix}.gguf")
        write_gguf(folder / f"{prefix}-rwkv.gguf", "rwkv7")
    write_llama(tmp_path / "remote/split.gguf", split_max_tensors=12)
    write_gguf(tmp_path / "remote/voice.gguf", "clip", {"clip.has_gen_audio_encoder": True})
    write_llama(models / "base.gguf", {"tokenizer.chat_template": None})
    parts = [f"split-0000{n}-of-00002.gguf" for n in (1, 2)]
    (models / "cut.gguf").write_bytes((models / "here.gguf").read_bytes()[:-99])

    def entry(model, *downloads, backend="llama-cpp"):
        files = ", ".join(f"{{filename: {name}, uri: '{url}/{name}'}}" for name in downloads)
        return f"backend: {backend}\nparameters: {{model: '{model}'}}\ndownload_files: [{files}]"

    expected = {
        "here": (entry("here.gguf"), "served"),
        "no-backend": (entry("here.gguf", backend="''"), "served"),
        "here-rwkv": (entry("here-rwkv.gguf"), "handed over"),
        "no-template": (entry("base.gguf"), "handed over"),
        "go-template": (entry("base.gguf") + "\ntemplate: {chat: '{{.Input}}'}", "served"),
        "shifts": (entry("here.gguf") + "\noptions: ['context_shift:true']", "handed over"),
        "far": (entry("far.gguf", "far.gguf"), "served"),
        "by-uri": (entry(f"{url}/far.gguf"), "served"),
        "split": (entry(parts[0], *parts), "served"),
        "far-rwkv": (entry("far-rwkv.gguf", "far-rwkv.gguf"), "handed over"),
        "speaks": (entry("here.gguf", "voice.gguf") + "\nmmproj: voice.gguf", "handed over"),
        "out-of-reach": (entry("gone.gguf", "gone.gguf"), "unchecked"),
        "missing": (entry("gone.gguf"), "will fail"),
        "cut": (entry("cut.gguf"), "will fail"),
    }
    for name, (text, _) in expected.items():
        (models / f"{name}.yaml").write_text(f"name: {name}\n{text}")
    before = contents(tmp_path)
    _, report = examine(models)
    lines = {name: (verdict, reason) for name, verdict, reason in LINE.findall(report)}
    assert {name: line[0] for name, line in lines.items()} == {
        n: e[1] for n, e in expected.items()
    }, report
    assert lines["here"][1] == "on transformers"
    assert "'rwkv7'; the stock backend cpu-llama-cpp takes it" in lines["far-rwkv"][1]
    assert contents(tmp_path) == before
