"""Keeps torch out of the front process, which needs transformers only for tokenizers.

transformers imports torch if it can find it, which costs seconds and hundreds of megabytes that
Free could never return. transformers 5 has no setting for this (`USE_TORCH` is gone), so this uses
Python's documented way to make a module look absent: None in `sys.modules`. Converting the
tokenizer in a subprocess would not do, since tokenizers that are written in Python and a
checkpoint's `response_template` need transformers here at each request.
"""

import os
import sys


def hide_torch() -> None:
    sys.modules["torch"] = None  # pyright: ignore[reportArgumentType]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def allow_torch() -> None:
    """For a checkpoint's own tokenizer code, which may import it."""
    if not sys.modules.get("torch", True):
        del sys.modules["torch"]
