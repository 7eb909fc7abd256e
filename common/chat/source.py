"""Finds the source of a checkpoint's chat template among its files, without a tokenizer."""

from collections.abc import Mapping
from pathlib import Path

from ..config.json_files import read_object
from ..errors import LoadError
from ..json_types import is_list

ChatTemplateSource = str | Mapping[str, str]
"""One template, or several by name, of which "default" and "tool_use" are used."""
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}{{ '' if loop.last else '\\n\\n' }}"
    "{% endfor %}"
)
"""For encoder-decoder models, which seldom have a template: the messages' texts, with no roles."""


def read_template(folder: Path) -> ChatTemplateSource | None:
    """The template in the first place that has one.

    A processor's template comes first, as the tokenizer's may know nothing of media. The other two
    places are in the order that transformers reads them.
    """
    return (
        _in_json(folder / "chat_template.json")
        or _in_jinja_files(folder)
        or _in_json(folder / "tokenizer_config.json")
    )


def split_template(source: ChatTemplateSource) -> tuple[str, str]:
    """The template for a request without tools, and the one for a request with them."""
    named = {"default": source} if isinstance(source, str) else source
    plain = named.get("default") or next(iter(named.values()))
    return plain, named.get("tool_use", plain)


def read_template_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise LoadError(f"the chat template {path} is not UTF-8 text; save it as UTF-8") from None


def _in_json(path: Path) -> ChatTemplateSource | None:
    source = read_object(path).get("chat_template")
    return {entry["name"]: entry["template"] for entry in source} if is_list(source) else source


def _in_jinja_files(folder: Path) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    texts = {name: read_template_file(path) for name, path in paths.items() if path.is_file()}
    return {name: text for name, text in texts.items() if text}
