import pytest

from enginebay.common.errors import LoadError
from enginebay.services.localai.models_dir import read_definitions


def read(folder, text):
    (folder / "m.yaml").write_text(f"parameters: {{model: m}}\n{text}")
    return read_definitions(folder / "m.yaml")[0].read_options()


@pytest.mark.parametrize("text", ["context_size: 512.5", "a.b: 1", "---\nname: second"])
def test_a_mistake_that_localai_passes_over_only_warns(tmp_path, caplog, text):
    assert read(tmp_path, text).Model == "m"
    assert "m.yaml, line" in caplog.text


@pytest.mark.parametrize(
    "text", ["context_size: '512'", "stopwords: end", "roles: [a]", "options: [{a: b}]"]
)
def test_what_makes_localai_skip_the_file_is_an_error(tmp_path, text):
    with pytest.raises(LoadError, match="line 2: LocalAI itself refuses"):
        read(tmp_path, text)
