"""Token counts: of one call, and summed."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from operator import add, sub
from typing import Any, NamedTuple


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

    The first six counts are as in `Usage`. The other counts of tokens are parts of those.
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
    image_input_tokens: int = 0
    cache_read_audio_tokens: int = 0  # Part of both `cache_read_tokens` and `audio_input_tokens`.
    cache_write_12h_tokens: int = 0


_COUNTS = tuple(name for name in CallUsage._fields if name.endswith(("_tokens", "searches")))


@dataclass(slots=True)
class Reply:
    """What a provider said of one request, as far as it reached us. It holds no text.

    Attributes:
        usage: The counts, apart from those of `passes`. None if there are none to go by.
        model: The model that answered, if the reply names it.
        id: The provider's id of the reply.
        passes: Parts of the reply that are billed apart, each at its own model's rates.
        doubt: Why the counts are missing, or may not be the whole bill. It ends the sentence
            "The cost of a call is an estimate:".
        unknown_fields: Non-zero counts or costs that we neither price nor know to be harmless.
        is_running: Whether the counts are a stream's so far, and not its last.
        is_queued: Whether this only accepts a background job, whose usage comes later.
        may_lack_cache_lifetimes: Whether 1-hour cache writes may look like any other.
        is_summary: Whether the counts are a framework's summary of the provider's own.
        is_unbilled: Whether the provider waives `usage`, as it does for some refusals, for a
            blocked prompt and for an error before any output. Nothing is then left to estimate.
        is_deployment: Whether the name asked for is an Azure deployment's, and so no model's.
    """

    usage: CallUsage | None = None
    model: str = ""
    id: str = ""
    passes: tuple["Reply", ...] = ()
    doubt: str = ""
    unknown_fields: tuple[str, ...] = ()
    is_running: bool = False
    is_queued: bool = False
    may_lack_cache_lifetimes: bool = False
    is_summary: bool = False
    is_unbilled: bool = False
    is_deployment: bool = False

    @property
    def total_usage(self) -> CallUsage | None:
        """The counts with those of the passes added."""
        if self.usage is None or not self.passes:
            return self.usage
        parts = [self.usage, *(each.usage for each in self.passes if each.usage)]
        sums: dict[str, Any] = {name: sum(getattr(p, name) for p in parts) for name in _COUNTS}
        return self.usage._replace(**sums)

    def with_pass(self, other: "Reply") -> "Reply":
        """This reply with one more pass, whose doubts become its own."""
        return replace(
            self,
            passes=(*self.passes, other) if other.usage else self.passes,
            doubt=self.doubt or other.doubt,
            unknown_fields=tuple(dict.fromkeys(self.unknown_fields + other.unknown_fields)),
        )


def is_passed_on(usage: CallUsage | None, inner: Iterable[CallUsage | None]) -> bool:
    """Whether a wrapping model's usage is only that of a call that it made, or their sum."""
    if usage is None:
        return True
    calls = [(each.input_tokens, each.output_tokens) for each in inner if each]
    if not calls:
        return False
    total = (sum(inputs for inputs, _ in calls), sum(outputs for _, outputs in calls))
    return (usage.input_tokens, usage.output_tokens) in (*calls, total)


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
        return Usage(
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            cache_read_tokens=self.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens,
            embedding_tokens=self.embedding_tokens,
            llm_calls=self.llm_calls,
        )

    def plus(self, other: "Tally") -> "Tally":
        return Tally._make(map(add, self, other))

    def minus(self, other: "Tally") -> "Tally":
        return Tally._make(map(sub, self, other))


def sum_of(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))
