"""What a call's usage costs at one model's rates."""

import math
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, Protocol

from .._values.money import EXACT, to_units
from .._values.usage import CallUsage
from .rates import FEES, TOKEN_RATES, PricingFunction, Rates

# Rates are held far finer than amounts, so that a call is rounded once, at the end.
_FINER = 10**18
_HALF = _FINER // 2
_FINE_DIGITS = 30

_FALLS_BACK_TO = {
    "cache_read": "input",
    "cache_write": "input",
    "cache_write_1h": "cache_write",
    "reasoning": "output",
    "audio_input": "input",
    "audio_output": "output",
    "image_output": "output",
}


class Priced(NamedTuple):
    cost: int
    exact: bool = True
    warnings: tuple[str, ...] = ()


class NoPriceError(Exception):
    """A pricing function gave no price."""


class Price(Protocol):
    key: str

    def cost(self, model: str, usage: CallUsage) -> Priced: ...

    def worst_case(self, model: str, input_tokens: int, output_tokens: int) -> int:
        """The cost if every token were of the dearest kind."""


class RatePrice:
    """`Rates` as integers, with every fallback filled in."""

    def __init__(self, key: str, rates: Rates, base: "RatePrice | None" = None) -> None:
        self.key = key
        fine = {
            name: round(Decimal(value).scaleb(_FINE_DIGITS, EXACT))
            for name in TOKEN_RATES + FEES
            if (value := getattr(rates, name)) is not None
        }
        # Tiers change token rates, so they keep the model's fees unless they have their own.
        self._fees: dict[str, int] = {name: fine[name] for name in FEES if name in fine}
        if base:
            self._fees = base._fees | self._fees
        self._given = frozenset(fine) | frozenset(self._fees)
        for name, fallback in _FALLS_BACK_TO.items():
            fine.setdefault(name, fine[fallback])
        self._fine = fine
        self._per_request = self._fees.get("per_request", 0)
        self._stated = rates.stated_cost
        self._long = [(n, RatePrice(key, r, self)) for n, r in rates.long_context.items()]
        self._tiers: dict[str, RatePrice] = {}
        self._factors: dict[str, Fraction] = {}
        for name, tier in rates.service_tiers.items():
            if isinstance(tier, Rates):
                self._tiers[name] = RatePrice(key, tier, self)
            else:
                self._factors[name] = Fraction(tier)
        self._dearest_factor = math.prod(f for f in self._factors.values() if f > 1)
        inputs = ("input", "cache_read", "cache_write", "cache_write_1h", "audio_input")
        self._dearest_input = max(fine[name] for name in inputs)
        self._dearest_output = max(fine[name] for name in TOKEN_RATES if name not in inputs)

    def cost(self, model: str, usage: CallUsage) -> Priced:
        warnings: list[str] = []
        if self._stated:
            if usage.stated_cost is not None:
                return Priced(to_units(usage.stated_cost, "the stated cost"))
            warnings.append(
                f"A reply from {self.key!r} reached us without its stated cost, so it was "
                "estimated from the rates. Unstreamed calls keep it."
            )
        price = self
        factor: Fraction | int = 1
        for tier in usage.service_tiers:
            if tier in self._tiers:
                price = self._tiers[tier]
            elif tier in self._factors:
                factor *= self._factors[tier]
            else:
                warnings.append(
                    f"A call to {self.key!r} ran on the {tier!r} tier and was charged at the "
                    f"standard rates. Add service_tiers={{{tier!r}: factor}} to its Rates."
                )
        for threshold, dearer in price._long:
            if usage.input_tokens > threshold:
                price = dearer
        fine = price._token_cost(usage, warnings) * factor + price._per_request
        if usage.searches:
            fine += price._fees.get("per_search", 0) * usage.searches
            price._note_missing("per_search", "web searches", "nothing", warnings)
        return Priced(_round(fine), not self._stated, tuple(warnings))

    def worst_case(self, model: str, input_tokens: int, output_tokens: int) -> int:
        fine = input_tokens * self._dearest_input + output_tokens * self._dearest_output
        worst = _round(fine + self._per_request)
        if not (self._long or self._tiers or self._factors):
            return worst
        reachable = [price for threshold, price in self._long if input_tokens > threshold]
        for price in (*reachable, *self._tiers.values()):
            worst = max(worst, price.worst_case(model, input_tokens, output_tokens))
        return math.ceil(worst * self._dearest_factor)

    def _token_cost(self, usage: CallUsage, warnings: list[str]) -> int:
        rate = self._fine
        fresh = usage.input_tokens + usage.embedding_tokens
        text = usage.output_tokens
        total = 0
        if tokens := usage.cache_read_tokens:
            fresh -= tokens
            total += tokens * rate["cache_read"]
        if tokens := usage.cache_write_tokens:
            fresh -= tokens
            if for_an_hour := min(usage.cache_write_1h_tokens, tokens):
                total += for_an_hour * rate["cache_write_1h"]
                self._note_missing("cache_write_1h", "1-hour cache writes", "less", warnings)
            if tokens > for_an_hour:
                total += (tokens - for_an_hour) * rate["cache_write"]
                self._note_missing("cache_write", "cache writes", "as input", warnings)
        # Providers do not say which cached tokens were audio, so fresh ones are taken first.
        if usage.audio_input_tokens and (tokens := min(usage.audio_input_tokens, fresh)):
            fresh -= tokens
            total += tokens * rate["audio_input"]
            self._note_missing("audio_input", "audio input", "as text", warnings)
        if usage.reasoning_tokens or usage.audio_output_tokens or usage.image_output_tokens:
            for name in ("reasoning", "audio_output", "image_output"):
                if tokens := min(getattr(usage, f"{name}_tokens"), text):
                    text -= tokens
                    total += tokens * rate[name]
                    if name != "reasoning":
                        self._note_missing(name, name.replace("_", " "), "as text", warnings)
        return total + fresh * rate["input"] + text * rate["output"]

    def _note_missing(self, rate: str, what: str, charged: str, warnings: list[str]) -> None:
        if rate in self._given:
            return
        # One warning serves both lifetimes when there is no rate for writes at all.
        if rate == "cache_write_1h" and "cache_write" not in self._given:
            rate, what, charged = "cache_write", "cache writes", "as input"
        warnings.append(
            f"A call to {self.key!r} had {what}, charged {charged} for want of a rate, so the "
            f"total may be below the bill. Add {rate}=... to its Rates."
        )


class FunctionPrice:
    """The user's own pricing function."""

    def __init__(self, key: str, function: PricingFunction) -> None:
        self.key = key
        self._function = function

    def cost(self, model: str, usage: CallUsage) -> Priced:
        try:
            return Priced(to_units(self._function(model, usage), "a pricing function's result"))
        except Exception as error:
            raise NoPriceError(type(error).__name__) from error

    def worst_case(self, model: str, input_tokens: int, output_tokens: int) -> int:
        plain = CallUsage(input_tokens, output_tokens)
        written = plain._replace(
            cache_write_tokens=input_tokens, cache_write_1h_tokens=input_tokens
        )
        worst = self.cost(model, plain).cost
        try:
            return max(worst, self.cost(model, written).cost)
        except NoPriceError:
            return worst  # The model has no cache to write to.


def _round(fine: int | Fraction) -> int:
    """To the nearest amount. Something never becomes nothing."""
    return (fine + _HALF) // _FINER or (1 if fine else 0)
