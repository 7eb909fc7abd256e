"""Fetches only the start of a GGUF file, into a sparse file that reads like the whole one."""

import re
from pathlib import Path

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers  # pyright: ignore[reportPrivateImportUsage]

from ...common.config.download import explain_offline
from ...common.errors import HubUnavailable
from ...common.gguf.header import PART

HEAD_BYTES = 24 << 20
"""A header with a vocabulary of 262,000 tokens and its merges takes 16 MiB."""
LATER_PART_BYTES = 1 << 20
TIMEOUT = 20.0
HUB_URI = re.compile(r"(?:huggingface://|hf://|hf\.co/)([^/]+/[^/]+)/([^@]+)(?:@(.+))?")


def fetch_headers(uris: dict[str, str], model_file: str, folder: Path) -> str:
    """Make stand-ins in `folder` for the model and its other parts. `uris` are by path."""
    split = PART.fullmatch(model_file)
    for path, uri in uris.items():
        part = split and PART.fullmatch(path)
        if path == model_file or (split and part and part["stem"] == split["stem"]):
            is_later = part and int(part["number"]) > 1
            _fetch(
                _url_of(uri), folder / Path(path).name, LATER_PART_BYTES if is_later else HEAD_BYTES
            )
    return str(folder / Path(model_file).name)


def _url_of(uri: str) -> str:
    if found := HUB_URI.fullmatch(uri):
        return f"{constants.ENDPOINT}/{found[1]}/resolve/{found[3] or 'main'}/{found[2]}"
    return uri.replace("https://huggingface.co/", f"{constants.ENDPOINT}/", 1)


def _fetch(url: str, path: Path, num_bytes: int) -> None:
    is_on_hub = url.startswith(f"{constants.ENDPOINT}/")  # Only the hub may see the hub's token.
    if is_on_hub and (cause := explain_offline()):
        raise HubUnavailable(f"{path.name} is not downloaded, and {cause}")
    headers = (build_hf_headers() if is_on_hub else {}) | {"accept-encoding": "identity"}
    try:
        request = get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT
        )
        with request as response, path.open("wb") as file:
            file.write(next(response.raise_for_status().iter_bytes(num_bytes)))
            file.truncate(int(response.headers["content-length"]))
    except Exception as error:  # The hub's errors and its HTTP library's share no base class.
        cause = str(error).partition("\n")[0]
        raise HubUnavailable(
            f"{path.name} is not downloaded, and its URI fails ({cause})"
        ) from None
