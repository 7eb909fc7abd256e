"""Reads a checkpoint's JSON files, any of which may be absent."""

import json
from pathlib import Path
from typing import Any

from ..errors import LoadError
from ..json_types import is_dict


def read_json(path: Path) -> Any:
    """The file's content, or None if there is no such file."""
    if not path.is_file():
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON ({error}); download it again") from None


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file, which is empty if there is no such file."""
    value = read_json(path)
    if value and not is_dict(value):
        raise LoadError(f"{path} must hold a JSON object; download it again")
    return value or {}
