"""Fill in the middle: a prompt that asks a code model for what lies between two texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

# The tokens that go before the prefix, before the suffix, and before the model's answer.
MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
)
# A middle ends as a training document did, which need not be how the model ends a chat turn.
END_TOKENS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
)


@dataclass(frozen=True, slots=True)
class Infill:
    markers: tuple[str, str, str]
    middle_id: int
    end_ids: tuple[int, ...]

    @classmethod
    def find(cls, added_tokens: Mapping[str, int]) -> Self | None:
        for markers in MARKERS:
            if all(marker in added_tokens for marker in markers):
                ends = (added_tokens.get(token) for token in (*markers, *END_TOKENS))
                end_ids = tuple(id for id in ends if id is not None)
                return cls(markers, added_tokens[markers[-1]], end_ids)
        return None

    def ends_after(self, prompt_ids: Sequence[int]) -> tuple[int, ...]:
        """The tokens that end the middle, if the prompt asks for one, whoever laid it out."""
        return self.end_ids if self.middle_id in prompt_ids else ()

    def write_prompt(self, prefix: str, suffix: str) -> str:
        before_prefix, before_suffix, before_middle = self.markers
        return f"{before_prefix}{prefix}{before_suffix}{suffix}{before_middle}"
