"""Token counts: of one call, and summed."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from operator import add, sub
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts.

    `input_tokens` includes cache reads and writes, and `output_tokens` includes reasoning.
    `embedding_tokens` stands apart from both.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    embedding_tokens: int = 0
    llm_calls: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, astuple(self), astuple(other)))


class CallUsage(NamedTuple):
    """All that can change the price of one call. A pricing function receives it.

    The first six counts are as in `Usage`. The next four are parts of those.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    embedding_tokens: int = 0
    cache_write_1h_tokens: int = 0
    audio_input_tokens: int = 0
    audio_output_tokens: int = 0
    image_output_tokens: int = 0
    searches: int = 0
    service_tiers: tuple[str, ...] = ()  # Those other than the standard one.
    stated_cost: float | str | None = None


def is_passed_on(usage: CallUsage | None, inner: Iterable[CallUsage | None]) -> bool:
    """Whether a wrapping model's usage is only that of a call that it made, or their sum."""
    counts = [each[:2] for each in inner if each]
    return usage is None or usage[:2] in (*counts, tuple(map(sum, zip(*counts, strict=True))))


class Tally(NamedTuple):
    """What stores add up. Money is in 1e-12."""

    cost: int = 0
    estimated: int = 0  # The part of `cost` that is an estimate.
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    embedding_tokens: int = 0
    llm_calls: int = 0
    calls: int = 0  # Model calls, embedding calls and charges.
    unpriced_tokens: int = 0

    @property
    def usage(self) -> Usage:
        return Usage(*self[2:9])

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*map(add, self, other))

    def minus(self, other: "Tally") -> "Tally":
        return Tally(*map(sub, self, other))
