"""From a released handler's price list back to the arguments that made it."""

from decimal import Decimal
from typing import Any

from .._values.money import EXACT
from .stand_ins import Bag, public

_FEES = ("per_request", "per_search")
_RATE_DIGITS = 30  # A rate was kept as an integer of 1e-30.


def price_arguments(prices: Bag) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for_unlisted, for_embeddings = prices._for_unlisted, prices._for_embeddings
    if prices._listed:
        arguments["rates"] = {key: _rates(price) for key, price in prices._listed.items()}
        if for_unlisted:
            pair = _rates(for_unlisted)
            arguments |= {"input_rate": pair.input, "output_rate": pair.output}
    else:
        arguments["rates"] = _rates(for_unlisted)
    if for_embeddings and for_embeddings.key == "embedding_rate":
        arguments["embedding_rate"] = _rates(for_embeddings).input
    return arguments


def _rates(price: Bag) -> Any:
    """The user's pricing function, or the `Rates` that this price was worked out from."""
    if hasattr(price, "_function"):
        return price._function
    scaled = {name: (price._fees if name in _FEES else price._fine)[name] for name in price._given}
    factors = {
        name: EXACT.divide(factor.numerator, factor.denominator)
        for name, factor in price._factors.items()
    }
    return public("Rates")(
        **{name: _amount(rate) for name, rate in scaled.items()},
        long_context={tokens: _rates(dearer) for tokens, dearer in price._long},
        service_tiers=factors | {name: _rates(tier) for name, tier in price._tiers.items()},
        stated_cost=price._stated,
    )


def _amount(scaled: int) -> Decimal:
    return Decimal(scaled).scaleb(-_RATE_DIGITS, EXACT).normalize(EXACT)
