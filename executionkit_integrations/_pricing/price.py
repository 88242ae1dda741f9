"""What a call's usage costs at one model's rates."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from .._values.money import EXACT, to_units
from .._values.usage import CallUsage
from .rates import FEES, INPUT_RATES, OUTPUT_RATES, TOKEN_RATES, PricingFunction, Rates

ANY_MODEL = "*"

# Rates are held far finer than amounts, so that a call is rounded once, at the end.
_FINE_DIGITS = 30
_FINER = 10**18

# For each rate that may be left out, those that stand in for it. The first that is given counts.
_FALLBACKS = {
    "cache_read": ("input",),
    "cache_read_audio": ("cache_read", "audio_input", "input"),
    "cache_write": ("input",),
    "cache_write_1h": ("cache_write", "input"),
    "cache_write_12h": ("cache_write_1h", "cache_write", "input"),
    "audio_input": ("input",),
    "image_input": ("input",),
    "reasoning": ("output",),
    "audio_output": ("output",),
    "image_output": ("output",),
}
# The rates that are seldom the same as their fallback, and what a warning calls their counts.
_UNLIKE_FALLBACK = {
    "cache_read": "cache reads",
    "cache_write": "cache writes",
    "cache_write_1h": "1-hour cache writes",
    "cache_write_12h": "12-hour cache writes",
    "audio_input": "audio input",
    "audio_output": "audio output",
    "image_output": "image output",
    "per_search": "searches",
}


@dataclass(slots=True)
class Priced:
    """An amount in 1e-12, whether it can be trusted, and what the user should hear of it."""

    cost: int
    exact: bool = True
    warnings: tuple[str, ...] = ()

    def __add__(self, other: "Priced") -> "Priced":
        warnings = tuple(dict.fromkeys(self.warnings + other.warnings))
        return Priced(self.cost + other.cost, self.exact and other.exact, warnings)


def doubted(warning: str) -> Priced:
    """Added to a price, this makes it an estimate."""
    return Priced(0, exact=False, warnings=(warning,))


class NoPriceError(Exception):
    """A pricing function gave no price."""


class Price(ABC):
    """What the user gave under one key. The defaults are those of a price with no `Rates`."""

    key: str
    is_free = False
    takes_stated_cost = False

    @abstractmethod
    def cost(self, model: str, usage: CallUsage, is_pass: bool = False) -> Priced:
        """The price of a call, or of one pass inside it, which pays no fee for the request."""

    @abstractmethod
    def worst_case(self, model: str, input_tokens: int, output_tokens: int) -> int:
        """The cost if every token were of the dearest kind."""

    def has_rate(self, name: str) -> bool:
        """Whether the user gave this keyword of `Rates`."""
        return False

    def doubt_about_images(self, usage: CallUsage) -> Priced:
        """Chat models bill input images as text, but embedding and image models do not."""
        return Priced(0)

    def router_fee(self, input_tokens: int) -> int:
        """What this model charges for passing so much input on to another."""
        return 0


class RatePrice(Price):
    """`Rates` as integers. `base` is the price of the model, if these are one of its tiers."""

    def __init__(self, key: str, rates: Rates, base: "RatePrice | None" = None) -> None:
        self.key = key
        self.takes_stated_cost = rates.stated_cost
        self._given: dict[str, int] = {
            name: round(Decimal(value).scaleb(_FINE_DIGITS, EXACT))
            for name in TOKEN_RATES + FEES
            if (value := getattr(rates, name)) is not None
        }
        if base:
            # Tiers change token rates, so they keep the model's fees unless they have their own.
            fees = {name: base._given[name] for name in FEES if name in base._given}
            self._given = fees | self._given
        self._rates = dict.fromkeys(TOKEN_RATES + FEES, 0) | self._given
        for name in _FALLBACKS:
            self._rates[name] = self._given[self._stand_in(name)]
        self._left_out = _UNLIKE_FALLBACK.keys() - self._given.keys()
        if not self._given["input"]:
            self._left_out.discard("cache_read")  # No cache is cheaper than free.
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
        may_cost = any(self._given.values()) or rates.stated_cost
        self.is_free = not may_cost and all(price.is_free for price in nested)

    def has_rate(self, name: str) -> bool:
        return name in self._given

    def doubt_about_images(self, usage: CallUsage) -> Priced:
        if not usage.image_input_tokens or self.is_free or self.has_rate("image_input"):
            return Priced(0)
        return doubted(self._missing_rate("image_input", "image input", "input"))

    def cost(self, model: str, usage: CallUsage, is_pass: bool = False) -> Priced:
        price, factor, warnings = self._on_tiers(usage.service_tiers)
        for threshold, dearer in price._long_context.items():
            if usage.input_tokens > threshold:
                price = dearer
        tokens = _tokens_by_rate(usage)
        token_cost = sum(count * price._rates[name] for name, count in tokens.items())
        fine = token_cost * factor + usage.searches * price._rates["per_search"]
        if not is_pass:
            fine += price._rates["per_request"]
        warnings += price._missing_rates(tokens | {"per_search": usage.searches})
        return Priced(_round(fine), not warnings, tuple(warnings))

    def router_fee(self, input_tokens: int) -> int:
        return _round(input_tokens * self._rates["router_input"])

    def worst_case(self, model: str, input_tokens: int, output_tokens: int) -> int:
        fine = input_tokens * self._dearest_input + output_tokens * self._dearest_output
        worst = _round(fine + self._rates["per_request"])
        for threshold, price in self._long_context.items():
            if input_tokens > threshold:
                worst = max(worst, price.worst_case(model, input_tokens, output_tokens))
        for price in self._tiers.values():
            worst = max(worst, price.worst_case(model, input_tokens, output_tokens))
        return math.ceil(worst * self._dearest_factor)

    def _on_tiers(self, tiers: tuple[str, ...]) -> tuple["RatePrice", Fraction | int, list[str]]:
        """The rates of a call on these tiers, the factor on them, and warnings of unknown ones."""
        price, warnings = self, []
        factor: Fraction | int = 1
        for tier in tiers:
            if tier in self._tiers:
                price = self._tiers[tier]
            elif tier in self._factors:
                factor *= self._factors[tier]
            else:
                warnings.append(
                    f"A call to {self.key!r} ran on the {tier!r:.40} tier and was charged at the "
                    f"standard rates. Add service_tiers={{{tier!r:.40}: factor}} to its Rates."
                )
        return price, factor, warnings

    def _stand_in(self, name: str) -> str:
        """The keyword whose rate is charged for this one; "" if there is none."""
        return next((each for each in (name, *_FALLBACKS.get(name, ())) if each in self._given), "")

    def _missing_rates(self, counts: dict[str, int]) -> list[str]:
        warnings = {}
        for name, count in counts.items():
            if not count or name not in self._left_out:
                continue
            stand_in = self._stand_in(name)
            if stand_in == "cache_write_1h":
                continue  # No provider has both long lifetimes, so either keyword will do.
            # One warning serves every lifetime when there is no rate for writes at all.
            is_unpriced_write = name.startswith("cache_write") and stand_in == "input"
            wanted = "cache_write" if is_unpriced_write else name
            warnings[wanted] = self._missing_rate(wanted, _UNLIKE_FALLBACK[wanted], stand_in)
        return list(warnings.values())

    def _missing_rate(self, name: str, counts: str, stand_in: str) -> str:
        charged = f"at the {stand_in} rate" if stand_in else "nothing"
        side = "above" if name == "cache_read" else "below"
        subject, fix = f"A call to {self.key!r}", f"Add {name}=... to its Rates."
        if self.key == ANY_MODEL:
            subject = "A call"
            fix = f"Give rates=Rates.per_million(input=..., output=..., {name}=...)."
        return (
            f"{subject} had {counts}, charged {charged}, so the total may be {side} the bill. {fix}"
        )


class FunctionPrice(Price):
    """The user's own pricing function."""

    def __init__(self, key: str, function: PricingFunction) -> None:
        self.key = key
        self._function = function

    def cost(self, model: str, usage: CallUsage, is_pass: bool = False) -> Priced:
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


def try_cost(
    price: Price | None, model: str, usage: CallUsage, is_pass: bool = False
) -> Priced | None:
    """None if there is no price, or its function gives none."""
    try:
        return price.cost(model, usage, is_pass) if price else None
    except NoPriceError:
        return None


def _tokens_by_rate(usage: CallUsage) -> dict[str, int]:
    """Split counts that contain one another, so that each token is charged at one rate."""
    if usage == CallUsage(usage.input_tokens, usage.output_tokens):
        return {"input": usage.input_tokens, "output": usage.output_tokens}
    reads, writes = usage.cache_read_tokens, usage.cache_write_tokens
    fresh = usage.input_tokens - reads - writes
    if fresh < 0:
        # OpenRouter can write Gemini's cache and read the same tokens in one call. Both are billed.
        fresh = max(usage.input_tokens - max(reads, writes), 0)
    cached_audio = min(usage.cache_read_audio_tokens, reads)
    fresh_audio = max(usage.audio_input_tokens - cached_audio, 0)
    return {
        **_split(reads, "cache_read", cache_read_audio=cached_audio),
        **_split(
            writes,
            "cache_write",
            cache_write_1h=usage.cache_write_1h_tokens,
            cache_write_12h=usage.cache_write_12h_tokens,
        ),
        **_split(
            fresh + usage.embedding_tokens,
            "input",
            audio_input=fresh_audio,
            image_input=usage.image_input_tokens,
        ),
        **_split(
            usage.output_tokens,
            "output",
            reasoning=usage.reasoning_tokens,
            audio_output=usage.audio_output_tokens,
            image_output=usage.image_output_tokens,
        ),
    }


def _split(whole: int, rest: str, **parts: int) -> dict[str, int]:
    """Each part takes what it can of the whole, in order. What is left goes by the name `rest`."""
    taken = {}
    for name, count in parts.items():
        taken[name] = min(count, whole)
        whole -= taken[name]
    return taken | {rest: whole}


def _round(fine: int | Fraction) -> int:
    """To the nearest amount. Something never becomes nothing."""
    return (fine + _FINER // 2) // _FINER or (1 if fine else 0)
