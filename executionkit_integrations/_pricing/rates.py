"""The caller's prices. There is no built-in price table."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any, Protocol, Union

from .._values.errors import CostWarning
from .._values.money import EXACT, Amount, parse_amount
from .._values.usage import CallUsage

INPUT_RATES = (
    "input",
    "cache_read",
    "cache_read_audio",
    "cache_write",
    "cache_write_1h",
    "cache_write_12h",
    "audio_input",
    "image_input",
)
OUTPUT_RATES = ("output", "reasoning", "audio_output", "image_output")
TOKEN_RATES = ("input", "output", *INPUT_RATES[1:], *OUTPUT_RATES[1:], "router_input")
FEES = ("per_request", "per_search")

_LOOKS_PER_MILLION = Decimal("0.01")
_LOOKS_PER_TOKEN = Decimal("0.001")

PricingFunction = Callable[[str, CallUsage], Amount | None]


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Rates:
    """One model's prices per token, in any currency. Each token is charged once.

    Attributes:
        input: Input tokens. For an embedding model, its tokens; give it `output=0`.
        output: Output tokens.
        cache_read: Input read from the provider's cache. Default: `input`.
        cache_read_audio: Audio read from that cache. Default: `cache_read`.
        cache_write: Input written to that cache. Default: `input`.
        cache_write_1h: Input written to it for an hour. Default: `cache_write`.
        cache_write_12h: Input written to it for 12 hours. Default: `cache_write_1h`.
        reasoning: Reasoning tokens. Default: `output`.
        audio_input: Default: `input`.
        audio_output: Default: `output`.
        image_input: Default: `input`.
        image_output: Default: `output`.
        router_input: A router's fee for each input token, on top of the model that answers.
        per_request: A fee for each call.
        per_search: A fee for each web search that the provider runs, or a reranker's search unit.
        long_context: By a number of input tokens, the rates of a whole request above it.
        service_tiers: By the tier that the reply names, a factor on the token rates, or rates.
        stated_cost: Take the cost that the reply states. The rates then size reservations.
    """

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    cache_write_1h: Amount | None = None
    reasoning: Amount | None = None
    audio_input: Amount | None = None
    audio_output: Amount | None = None
    image_output: Amount | None = None
    per_request: Amount | None = None
    per_search: Amount | None = None
    long_context: Mapping[int, "Rates"] = field(default_factory=dict, hash=False)
    service_tiers: Mapping[str, Union["Rates", Amount]] = field(default_factory=dict, hash=False)
    stated_cost: bool = False
    cache_read_audio: Amount | None = None
    cache_write_12h: Amount | None = None
    image_input: Amount | None = None
    router_input: Amount | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: (parse_amount if name in FEES else parse_token_rate)(value, name)
            for name in TOKEN_RATES + FEES
            if (value := getattr(self, name)) is not None or name in ("input", "output")
        }
        checked["long_context"] = _check_long_context(self.long_context)
        checked["service_tiers"] = _check_service_tiers(self.service_tiers)
        if not isinstance(self.stated_cost, bool):
            raise TypeError("stated_cost must be True or False.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def per_million(cls, *, input: Amount, output: Amount, **others: Any) -> "Rates":
        """Rates from prices per million tokens. Fees, factors and nested rates are not scaled."""
        given = {"input": input, "output": output, **others}
        prices = {
            name: parse_amount(given[name], name)
            for name in TOKEN_RATES
            if given.get(name) is not None
        }
        warn_if_per_token(prices, where="", remedy="use Rates(...)")
        given |= {name: price.scaleb(-6, EXACT) for name, price in prices.items()}
        return cls(**given)

    def __repr__(self) -> str:
        values = ((item.name, getattr(self, item.name)) for item in fields(self))
        given = (
            f"{name}={value}"
            for name, value in values
            if isinstance(value, Decimal) or value  # A rate of 0 is worth showing.
        )
        return f"Rates({', '.join(given)})"


class TokenCounts(Protocol):
    @property
    def input_tokens(self) -> int: ...

    @property
    def output_tokens(self) -> int: ...


def estimate_cost(usage: TokenCounts, *, input_rate: Amount, output_rate: Amount) -> float:
    """Input and output tokens at two rates per token, with no cache rates.

    Args:
        usage: Our `Usage`, or ExecutionKit's `TokenUsage`.
    """
    counts = [getattr(usage, name, None) for name in ("input_tokens", "output_tokens")]
    if any(type(count) is not int for count in counts):
        raise TypeError("usage must be a Usage or a TokenUsage, with whole numbers of tokens.")
    if usage.input_tokens < 0 or usage.output_tokens < 0:
        raise ValueError("usage must not have a negative number of tokens.")
    inputs = EXACT.multiply(usage.input_tokens, parse_token_rate(input_rate, "input_rate"))
    outputs = EXACT.multiply(usage.output_tokens, parse_token_rate(output_rate, "output_rate"))
    return float(EXACT.add(inputs, outputs))


class _Checked(Decimal):
    """A rate that has been warned about, if at all, under the name that the user gave it."""

    def __reduce__(self) -> tuple[type[Any], tuple[str]]:
        return Decimal, (str(self),)  # A pickle names no private class.


def parse_token_rate(value: object, argument: str) -> Decimal:
    rate = parse_amount(value, argument)
    if rate > _LOOKS_PER_MILLION and not isinstance(value, _Checked):
        warnings.warn(
            f"{argument}={rate} is charged for each token, but looks like a per-million price. "
            f"If it is one, give {rate}e-6 or use Rates.per_million(...).",
            CostWarning,
            stacklevel=4,
        )
    return _Checked(rate)


def warn_if_per_token(per_million: Mapping[str, Decimal], where: str, remedy: str) -> None:
    """Give one warning if a model's prices per million tokens are too small to be meant so."""
    for name in ("input", "output"):
        price = per_million.get(name, 0)
        if 0 < price < _LOOKS_PER_TOKEN:
            warnings.warn(
                f"{where}{name}={price:f} is charged for a million tokens, but looks like a "
                f"per-token price. If it is one, {remedy}.",
                CostWarning,
                stacklevel=3,
            )
            return


def _check_long_context(tiers: object) -> dict[int, Rates]:
    if not isinstance(tiers, Mapping) or not all(
        type(tokens) is int and tokens > 0 and isinstance(rates, Rates)
        for tokens, rates in tiers.items()
    ):
        raise TypeError(
            "long_context must map a number of input tokens to Rates, as in {200_000: Rates(...)}."
        )
    return dict(sorted(tiers.items()))


def _check_service_tiers(tiers: object) -> dict[str, Rates | Decimal]:
    if not isinstance(tiers, Mapping) or not all(isinstance(name, str) for name in tiers):
        raise TypeError(
            "service_tiers must map a tier's name to a factor or Rates, as in {'flex': 0.5}."
        )
    return {
        name.lower(): (
            price if isinstance(price, Rates) else parse_amount(price, f"service_tiers[{name!r}]")
        )
        for name, price in tiers.items()
    }
