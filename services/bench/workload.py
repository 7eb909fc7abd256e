"""Generates the seeded requests of a benchmark, independently of the protocol."""

import random
from dataclasses import dataclass
from enum import StrEnum

# After a space, each is one token in the common vocabularies, so no tokenizer is needed.
WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work government
    number night point home water room mother area money story fact month lot right study book eye
    job word business issue side kind head house service friend father power hour game line end
    member law car city community name president team minute idea body information back parent face
    level office door health person art war history party result change morning reason research
""".split()  # noqa: SIM905
CITIES = ("Paris", "Tokyo", "Lima", "Cairo", "Oslo", "Sydney", "Toronto", "Mumbai")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Get the current weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
            },
        },
    }
]
NUM_VARIANT_WORDS = 3


class Kind(StrEnum):
    RANDOM = "random"
    PREFIX = "prefix"
    TOOLS = "tools"


@dataclass(frozen=True, slots=True)
class Job:
    text: str
    max_tokens: int
    temperature: float = 0.0
    has_tools: bool = False
    """Whether `text` is a user's message that comes with `TOOLS`, and not a raw prompt."""
    repetition_penalty: float = 1.0
    """Sent over gRPC only."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    kind: Kind = Kind.RANDOM
    num_requests: int
    prompt_tokens: int = 128
    output_tokens: int = 48
    prefix_tokens: int = 1024
    temperature: float = 0.0
    seed: int = 0

    def jobs(self, variant: object = 0) -> list[Job]:
        """Variants differ only in their first words, which keeps a prefix cache from helping."""
        words, openings = random.Random(self.seed), random.Random(f"{self.seed} {variant}")

        def write(count: int) -> str:
            opening = openings.choices(WORDS, k=min(count, NUM_VARIANT_WORDS))
            return " ".join(opening + words.choices(WORDS, k=count - len(opening)))

        prefix = write(self.prefix_tokens) + " " if self.kind == Kind.PREFIX else ""
        has_tools = self.kind == Kind.TOOLS
        jobs = []
        for _ in range(self.num_requests):
            text = prefix + write(self.prompt_tokens)
            if has_tools:
                text += f"\n\nIgnore that. What is the weather in {words.choice(CITIES)}?"
            jobs.append(Job(text, self.output_tokens, self.temperature, has_tools))
        return jobs
