"""A program that writes the text of the PDF on its stdin: `pdf_worker.py SECONDS BYTES CHARS`.

It stops early once it has written over CHARS. It imports nothing of ours, to start quickly.
With the status EX_DATAERR, what it wrote is PDFium's complaint.
"""

import contextlib
import os
import resource
import sys
from typing import Any

import psutil
import pypdfium2  # pyright: ignore[reportMissingTypeStubs]


def main(seconds: int, num_bytes: int, num_chars: int) -> int:
    for kind, amount in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_AS, psutil.Process().memory_info().vms + num_bytes),
    ):
        with contextlib.suppress(ValueError):  # The process already has a lower limit.
            resource.setrlimit(kind, (amount, amount))
    pages: list[str] = []
    status = 0
    try:
        document: Any = pypdfium2.PdfDocument(sys.stdin.buffer.read())
        for page in document:
            with contextlib.closing(page):
                pages.append(page.get_textpage().get_text_bounded().replace("\r\n", "\n"))
            if (num_chars := num_chars - len(pages[-1])) < 0:
                break
    except (pypdfium2.PdfiumError, MemoryError) as error:
        pages, status = [str(error) or "out of memory"], os.EX_DATAERR
    sys.stdout.buffer.write("\n\n".join(pages).encode(errors="replace"))
    return status


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
