"""Reads the image file that each of a request's `mm_items` holds or points to. It blocks."""

import time
from http import HTTPStatus
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

import urllib3

from ...common.config.schema import ModelConfig
from ...common.errors import InvalidRequest
from ...common.media.decode import media_bytes
from ...common.media.inline import InlineMedia

FETCH_SECONDS = 30.0
READ_BYTES = 1 << 20
MAX_LOCATION_CHARS = 4096
URL_SCHEMES = ("http", "https")


def read_item(item: str, label: str, config: ModelConfig, max_bytes: int) -> bytes:
    """Read an item: inline data, or a file or URL below one of `encoder_image_sources`."""
    sources = config.options.encoder_image_sources.replace(",", " ").split()
    try:
        if len(item) <= MAX_LOCATION_CHARS:
            for source in sources:
                read = _read_url if urlsplit(source).scheme in URL_SCHEMES else _read_file
                if (data := read(item, source, max_bytes)) is not None:
                    return data
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        raise InvalidRequest(f"{label} cannot be read: {error}") from None
    try:
        return media_bytes(InlineMedia("image", item, label))
    except InvalidRequest as error:
        raise InvalidRequest(f"{error}, or add its place to encoder_image_sources") from None


def _read_file(item: str, folder: str, max_bytes: int) -> bytes | None:
    name = unquote(item.removeprefix("file://")) if item.startswith("file://") else item
    if not name.startswith("/") or not Path(name).is_relative_to(folder):
        return None
    path = Path(name).resolve()
    if not (path.is_relative_to(Path(folder).resolve()) and path.is_file()):
        raise ValueError("it is not a file within encoder_image_sources")
    _check_size(path.stat().st_size, max_bytes)
    return path.read_bytes()


def _read_url(item: str, prefix: str, max_bytes: int) -> bytes | None:
    """Follows no redirect, which could lead anywhere."""
    url = urlsplit(item)
    if not _is_below(url, urlsplit(prefix)):
        return None
    deadline = time.monotonic() + FETCH_SECONDS
    target = f"{url.path}?{url.query}" if url.query else url.path
    # The host comes from the listed prefix, so a URL that two parsers read differently is harmless.
    with (
        urllib3.connection_from_url(prefix, timeout=FETCH_SECONDS, retries=False) as pool,
        pool.urlopen("GET", target, redirect=False, preload_content=False) as response,
    ):
        if response.status != HTTPStatus.OK:
            raise ValueError(f"its server answered with the status {response.status}")
        data = bytearray()
        while piece := response.read1(READ_BYTES, decode_content=False):
            data += piece
            _check_size(len(data), max_bytes)
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took over {FETCH_SECONDS:g} s")
        return bytes(data)


def _is_below(url: SplitResult, prefix: SplitResult) -> bool:
    return (
        (url.scheme, url.netloc) == (prefix.scheme, prefix.netloc)
        and url.path.startswith(prefix.path.rstrip("/") + "/")
        and ".." not in unquote(url.path)
    )


def _check_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise ValueError("the request's files pass max_media_bytes; send less, or raise it")
