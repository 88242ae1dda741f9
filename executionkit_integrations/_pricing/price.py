"""What a call's usage costs at one model's rates. Amounts are in 1e-12.

Where a cost cannot be trusted, the warning that says why is added to a list of `doubts`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction

from .._values.errors import UnknownModelError
from .._values.money import EXACT, to_units
from .._values.usage import CallUsage
from .rates import FEES, INPUT_RATES, OUTPUT_RATES, TOKEN_RATES, PricingFunction, Rates

ANY_MODEL = "*"

# Rates are held far finer than amounts, so that a call is rounded once, at the end.
_FINE_DIGITS = 30
_FINER = 10**18

# For each count, the counts inside it that have rates of their own.
_PARTS = {
    "input": ("audio_input", "image_input"),
    "output": ("reasoning", "audio_output", "image_output"),
    "cache_read": ("cache_read_audio",),
    "cache_write": ("cache_write_1h", "cache_write_12h"),
}
# For each rate that may be left out, those that stand in for it. The first that is given counts.
_FALLBACKS = {
    **dict.fromkeys(("cache_read", "cache_write", *_PARTS["input"]), ("input",)),
    **dict.fromkeys(_PARTS["output"], ("output",)),
    "cache_read_audio": ("cache_read", "audio_input", "input"),
    "cache_write_1h": ("cache_write", "input"),
    "cache_write_12h": ("cache_write_1h", "cache_write", "input"),
}
# The rates that are seldom the same as their fallback, and what a warning calls their counts.
_UNLIKE_FALLBACK = {
    "cache_read": "cache reads",
    "cache_write": "cache writes",
    "cache_write_1h": "1-hour cache writes",
    "cache_write_12h": "12-hour cache writes",
    "audio_input": "audio input",
    "audio_output": "audio output",
    "image_input": "image input",
    "image_output": "image output",
    "per_search": "searches",
}


class Price(ABC):
    """What the user gave under one key. The defaults are those of a price with no `Rates`.

    Its methods raise UnknownModelError if a pricing function gives no price.
    """

    key: str
    given: Mapping[str, int] = {}  # The keywords of `Rates` that the user gave.
    is_free = False
    takes_stated_cost = False

    @abstractmethod
    def cost(self, model: str, usage: CallUsage, doubts: list[str], is_pass: bool = False) -> int:
        """The price of a call, or of one pass inside it, which pays no fee for the request."""

    @abstractmethod
    def worst_case(self, model: str, input_tokens: int, output_tokens: int) -> int:
        """The cost if every token were of the dearest kind."""

    def doubts_about_images(self, usage: CallUsage) -> list[str]:
        """Chat models bill input images as text, but embedding and image models do not."""
        return []

    def router_fee(self, input_tokens: int) -> int:
        """What this model charges for passing so much input on to another."""
        return _round(input_tokens * self.given.get("router_input", 0))


class RatePrice(Price):
    """`Rates` as integers. `base` is the price of the model, if these are one of its tiers."""

    def __init__(self, key: str, rates: Rates, base: "RatePrice | None" = None) -> None:
        self.key = key
        self.takes_stated_cost = rates.stated_cost
        # Tiers change token rates, so they keep the model's fees unless they have their own.
        given = {name: base.given[name] for name in FEES if base and name in base.given}
        for name in TOKEN_RATES + FEES:
            if (value := getattr(rates, name)) is not None:
                given[name] = round(Decimal(value).scaleb(_FINE_DIGITS, EXACT))
        self.given = given
        self._rates = {name: given.get(self._stand_in(name), 0) for name in TOKEN_RATES + FEES}
        self._left_out = _UNLIKE_FALLBACK.keys() - {*given, "image_input"}
        if not given["input"]:
            self._left_out.discard("cache_read")  # No cache is cheaper than free.
        if "cache_write_1h" in given:
            self._left_out.discard("cache_write_12h")  # No provider has both, so either will do.
        self._dearest_input = max(self._rates[name] for name in INPUT_RATES)
        self._dearest_output = max(self._rates[name] for name in OUTPUT_RATES)
        self._long_context = {n: RatePrice(key, r, self) for n, r in rates.long_context.items()}
        self._tiers: dict[str, RatePrice] = {}
        self._factors: dict[str, Fraction] = {}
        for name, tier in rates.service_tiers.items():
            if isinstance(tier, Rates):
                self._tiers[name] = RatePrice(key, tier, self)
            else:
                self._factors[name] = Fraction(tier)
        self._dearest_factor = math.prod(each for each in self._factors.values() if each > 1)
        nested = (*self._long_context.values(), *self._tiers.values())
        may_cost = any(given.values()) or rates.stated_cost
        self.is_free = not may_cost and all(price.is_free for price in nested)

    def cost(self, model: str, usage: CallUsage, doubts: list[str], is_pass: bool = False) -> int:
        price = self
        factor: Fraction | int = 1
        for tier in usage.service_tiers:
            price = self._tiers.get(tier, price)
            factor *= self._factors.get(tier, 1)
            if tier not in self._tiers and tier not in self._factors:
                doubts.append(
                    f"A call to {self.key!r} ran on the {tier!r:.40} tier and was charged at the "
                    f"standard rates. Add service_tiers={{{tier!r:.40}: factor}} to its Rates."
                )
        for threshold, dearer in price._long_context.items():
            if usage.input_tokens > threshold:
                price = dearer
        fine: Fraction | int = 0 if is_pass else price._rates["per_request"]
        for name, count in _counts_by_rate(usage).items():
            fine += count * price._rates[name] * (1 if name in FEES else factor)
            if count and name in price._left_out:
                doubts.append(price._missing_rate(name))
        return _round(fine)

    def worst_case(self, model: str, input_tokens: int, output_tokens: int) -> int:
        fine = input_tokens * self._dearest_input + output_tokens * self._dearest_output
        worst = _round(fine + self._rates["per_request"])
        for threshold, price in self._long_context.items():
            if input_tokens > threshold:
                worst = max(worst, price.worst_case(model, input_tokens, output_tokens))
        for price in self._tiers.values():
            worst = max(worst, price.worst_case(model, input_tokens, output_tokens))
        return math.ceil(worst * self._dearest_factor)

    def doubts_about_images(self, usage: CallUsage) -> list[str]:
        if not usage.image_input_tokens or self.is_free or "image_input" in self.given:
            return []
        return [self._missing_rate("image_input")]

    def _stand_in(self, name: str) -> str:
        """The keyword whose rate is charged for this one; "" if there is none."""
        return next((each for each in (name, *_FALLBACKS.get(name, ())) if each in self.given), "")

    def _missing_rate(self, name: str) -> str:
        stand_in = self._stand_in(name)
        if name in _PARTS["cache_write"] and stand_in == "input":
            name = "cache_write"  # One warning serves every lifetime when writes have no rate.
        charged = f"at the {stand_in} rate" if stand_in else "nothing"
        side = "above" if name == "cache_read" else "below"
        subject, fix = f"A call to {self.key!r}", f"Add {name}=... to its Rates."
        if self.key == ANY_MODEL:
            subject = "A call"
            fix = f"Give rates=Rates.per_million(input=..., output=..., {name}=...)."
        return (
            f"{subject} had {_UNLIKE_FALLBACK[name]}, charged {charged}, so the total may be "
            f"{side} the bill. {fix}"
        )


class FunctionPrice(Price):
    """The user's own pricing function."""

    def __init__(self, key: str, function: PricingFunction) -> None:
        self.key = key
        self._function = function

    def cost(self, model: str, usage: CallUsage, doubts: list[str], is_pass: bool = False) -> int:
        try:
            return to_units(self._function(model, usage), "a pricing function's result")
        except Exception as error:
            subject = f"model {model!r}" if model else "an unnamed model"
            raise UnknownModelError(
                f"The pricing function gave no price for {subject} ({type(error).__name__}), "
                "so the call was not sent. Make it return an amount for this model."
            ) from error

    def worst_case(self, model: str, input_tokens: int, output_tokens: int) -> int:
        plain = CallUsage(input_tokens, output_tokens)
        cached = plain._replace(cache_write_tokens=input_tokens, cache_write_1h_tokens=input_tokens)
        # The function may give no price for writes, as the model may have no cache.
        return max(self.cost(model, plain, []), try_cost(self, model, cached, []) or 0)


def try_cost(
    price: Price | None, model: str, usage: CallUsage, doubts: list[str], is_pass: bool = False
) -> int | None:
    """None if there is no price, or its function gives none."""
    try:
        return price.cost(model, usage, doubts, is_pass) if price else None
    except UnknownModelError:
        return None


def _counts_by_rate(usage: CallUsage) -> dict[str, int]:
    """Split counts that contain one another, so that each token is charged at one rate."""
    reads, writes = usage.cache_read_tokens, usage.cache_write_tokens
    fresh = usage.input_tokens - reads - writes
    if fresh < 0:
        # OpenRouter can write Gemini's cache and read the same tokens in one call. Both are billed.
        fresh = max(usage.input_tokens - max(reads, writes), 0)
    if cached_audio := min(usage.cache_read_audio_tokens, reads):
        usage = usage._replace(audio_input_tokens=max(usage.audio_input_tokens - cached_audio, 0))
    counts = {
        "input": fresh + usage.embedding_tokens,
        "output": usage.output_tokens,
        "cache_read": reads,
        "cache_write": writes,
        "per_search": usage.searches,
    }
    for whole, parts in _PARTS.items():
        for part in parts:
            if count := getattr(usage, f"{part}_tokens"):
                counts[part] = min(count, counts[whole])
                counts[whole] -= counts[part]
    return counts


def _round(fine: int | Fraction) -> int:
    """To the nearest amount. Something never becomes nothing."""
    return (fine + _FINER // 2) // _FINER or (1 if fine else 0)
