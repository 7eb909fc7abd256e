"""How much one caller may ask for. Passing a limit gives a quick refusal that names it."""

import os
from collections.abc import Mapping
from typing import Self

import msgspec

from .errors import InvalidRequest, LoadError

MIB = 1 << 20


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """Each is a model option, and `ENGINEBAY_<NAME>` sets its default for the process."""

    max_requests: int = 1024
    max_memory_bytes: int = 1024 * MIB
    max_body_values: int = 4_200_000
    max_messages: int = 16_384
    max_tools: int = 1024
    max_json_depth: int = 64
    max_grammar_bytes: int = MIB
    max_grammar_seconds: int = 10
    max_grammar_memory_bytes: int = 256 * MIB
    max_text_chars: int = 4_000_000
    max_media_items: int = 64
    max_image_pixels: int = 64_000_000
    max_kept_pixels: int = 3 * 4096 * 4096
    max_audio_seconds: int = 2400
    max_media_bytes: int = 1024 * MIB
    max_video_frames: int = 32
    max_video_pixels: int = 50_000_000_000
    max_pdf_seconds: int = 20
    max_stop_strings: int = 256
    max_top_logprobs: int = 20
    max_choices: int = 128
    max_parallel_choices: int = 32
    max_reply_tokens: int = 1_000_000
    max_embedding_inputs: int = 2048
    max_documents: int = 65_536
    max_stored_bytes: int = 256 * MIB
    max_stored_seconds: int = 3600

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> Self:
        values: dict[str, int] = {}
        for name in cls.__struct_fields__:
            variable = f"ENGINEBAY_{name.upper()}"
            if text := environ.get(variable):
                if not text.isdecimal():
                    raise LoadError(f"{variable} must be a whole number, not {text!r}")
                values[name] = int(text)
        return cls(**values)

    def check(self, name: str, amount: int, what: str) -> None:
        """Refuse `amount` of `what` ("stop strings") if it passes the limit called `name`."""
        limit = getattr(self, name)
        if amount > limit:
            raise InvalidRequest(
                f"{amount} {what} is over the limit of {limit}; send less, or raise {name}"
            )
