"""The text of a PDF. PDFium reads each file in a process of its own, which may crash."""

import hashlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cachetools import LRUCache

from ..errors import EngineError, InvalidRequest
from ..lanes import run_to_its_end
from ..limits import MIB, Limits
from .decode import media_bytes
from .inline import InlineMedia

CACHE_BYTES = 32 * MIB
ENTRY_BYTES = 1024
WORKER = Path(__file__).with_name("pdf_worker.py")
# Its threads only wait for workers, so slow files hold up no other kind of request.
_LANE = ThreadPoolExecutor(2, "pdf")

Outcome = subprocess.CompletedProcess[bytes]


class PdfReader:
    """It remembers recent files, since a conversation sends its PDFs again with every turn."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lock = threading.Lock()
        self._cache = LRUCache[bytes, Outcome](CACHE_BYTES, _size)

    async def read(self, item: InlineMedia) -> str:
        outcome = await run_to_its_end(self._run, item, lane=_LANE)
        text, limits = outcome.stdout.decode(), self._limits
        if outcome.returncode < 0:
            raise InvalidRequest(
                f"{item.label} is a PDF that is damaged, or takes over {limits.max_pdf_seconds} s "
                "(max_pdf_seconds) or more memory than max_media_bytes; send its text"
            )
        if outcome.returncode:
            raise InvalidRequest(f"{item.label} is not a PDF that can be read: {text}")
        limits.check("max_text_chars", len(text), f"characters in {item.label}")
        if not text.strip():
            raise InvalidRequest(
                f"{item.label} is a PDF with no text, such as a scan; send its pages as images"
            )
        return text

    def _run(self, item: InlineMedia) -> Outcome:
        data, limits = media_bytes(item), self._limits
        key = hashlib.sha256(data).digest()
        with self._lock:
            if known := self._cache.get(key):
                return known
        bounds = limits.max_pdf_seconds, limits.max_media_bytes, limits.max_text_chars
        command = [sys.executable, "-P", WORKER, *map(str, bounds)]
        outcome = subprocess.run(command, input=data, stdout=subprocess.PIPE, process_group=0)
        if outcome.returncode > 0 and outcome.returncode != os.EX_DATAERR:
            raise EngineError("the PDF reader failed; see the server's log")
        if _size(outcome) <= CACHE_BYTES:
            with self._lock:
                self._cache[key] = outcome
        return outcome


def _size(outcome: Outcome) -> int:
    return ENTRY_BYTES + len(outcome.stdout)
