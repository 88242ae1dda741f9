"""A handler's rates, and which of them a model gets."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from os import PathLike

from .._providers.models import is_reranker
from .._values.errors import UnknownModelError
from .._values.money import Amount
from .price import FunctionPrice, Price, RatePrice
from .rates import PricingFunction, Rates, parse_token_rate

RatesArgument = Rates | PricingFunction | Mapping[str, Rates | PricingFunction]

ANY_MODEL = "*"

# -2024-08-06, -20240620, @20240620, -0613 or -2411, and Cohere's and Gemini's -08-2024.
_SNAPSHOT = re.compile(r"(.+?)[-@](?:\d{4}-\d\d-\d\d|20\d{6}|\d\d-20\d\d|\d{4})")
_EXACT, _DATED, _GLOB = 3, 2, 1
_MOST_REMEMBERED = 1024


class PriceList:
    def __init__(
        self,
        input_rate: Amount | None,
        output_rate: Amount | None,
        embedding_rate: Amount | None,
        rates: RatesArgument | None,
    ) -> None:
        self._listed: dict[str, Price] = {}
        self._found: dict[tuple[str, str, bool], Price | None] = {}
        self._for_embeddings: Price | None = None
        if embedding_rate is not None:
            rate = parse_token_rate(embedding_rate, "embedding_rate")
            self._for_embeddings = RatePrice("embedding_rate", Rates(input=rate, output=0))
        pair = _flat_pair(input_rate, output_rate)
        self._for_unlisted: Price | None = pair
        if isinstance(rates, Mapping):
            self._listed = {key: _price(key, value) for key, value in rates.items()}
        elif rates is not None:
            if pair:
                raise ValueError(
                    "Both rates and input_rate/output_rate price every model. Give one of them, "
                    "or make rates a mapping by model."
                )
            self._for_unlisted = _price(ANY_MODEL, rates)
            if callable(rates):
                self._for_embeddings = self._for_embeddings or self._for_unlisted
        if not self._listed and not self._for_unlisted:
            raise ValueError(
                "Rates are required, as there is no built-in price table. Give input_rate and "
                "output_rate (per token), or rates={'model': Rates.per_million(input=..., "
                "output=...)}."
            )

    @property
    def has_free_model(self) -> bool:
        return any(price.is_free for price in self._listed.values())

    def find(self, asked: str, served: str = "", embedding: bool = False) -> Price | None:
        """The price of the model that answered, if it has a key, or else of the one asked for."""
        question = (asked, served, embedding)
        if question in self._found:
            return self._found[question]
        price = self.listed(served, rather_than=asked) or self.listed(asked)
        if price is None and not embedding:
            price = self._listed.get(ANY_MODEL, self._for_unlisted)
        elif price is None:
            # A catch-all is written for chat models, whose rates are far above embeddings'.
            is_flat_rate = isinstance(self._for_embeddings, RatePrice)
            price = None if is_flat_rate and is_reranker(asked) else self._for_embeddings
        if len(self._found) < _MOST_REMEMBERED:
            self._found[question] = price
        return price

    def listed(self, model: str, rather_than: str = "") -> Price | None:
        """The price under the key that fits a name best, leaving out the catch-all.

        A glob that also matches `rather_than` does not tell the two apart, and is left out too.
        """
        ranked = []
        for key in self._listed:
            rank = _rank(key, model) if model and key != ANY_MODEL else None
            if rank and not (rank[0] == _GLOB and rather_than and _rank(key, rather_than)):
                ranked.append((rank, key))
        return self._listed[max(ranked)[1]] if ranked else None

    def covers(self, price: Price, model: str) -> bool:
        """Whether the user meant this price for this model too."""
        return price is self._for_embeddings or _rank(price.key, model) is not None

    def unknown_model(self, model: str) -> UnknownModelError:
        if not model:
            return UnknownModelError(
                "The model does not give its name, so no rate fits and the call was not sent. "
                "Add input_rate and output_rate, which cover unlisted models."
            )
        keys = ", ".join(map(repr, list(self._listed)[:8])) + ", ..." * (len(self._listed) > 8)
        return UnknownModelError(
            f"No rate for model {model!r}, so the call was not sent. Rates exist for: {keys}. "
            f"Add rates[{model!r}] = Rates.per_million(input=..., output=...) with your "
            "provider's prices."
        )


def _rank(key: str, name: str) -> tuple[int, int] | None:
    if key == name:
        return _EXACT, 0
    if (snapshot := _SNAPSHOT.fullmatch(name)) and snapshot[1] == key:
        return _DATED, 0
    # Brackets occur in models' names, so only * and ? are wildcards.
    if fnmatchcase(name, key.replace("[", "[[]")):
        return _GLOB, len(key) - key.count("*") - key.count("?")
    return None


def _flat_pair(input_rate: Amount | None, output_rate: Amount | None) -> Price | None:
    if input_rate is None and output_rate is None:
        return None
    if input_rate is None or output_rate is None:
        missing = "input_rate" if input_rate is None else "output_rate"
        raise ValueError(f"{missing} is missing: input_rate and output_rate go together.")
    rates = Rates(
        input=parse_token_rate(input_rate, "input_rate"),
        output=parse_token_rate(output_rate, "output_rate"),
    )
    return RatePrice(ANY_MODEL, rates)


def _price(key: object, value: object) -> Price:
    if not isinstance(key, str) or not key:
        raise TypeError(f"The keys of rates must be models' names, not {key!r}.")
    if isinstance(value, Rates):
        return RatePrice(key, value)
    if callable(value):
        return FunctionPrice(key, value)
    argument = "rates" if key == ANY_MODEL else f"rates[{key!r}]"
    advice = " For a file, pass load_rates(path)." if isinstance(value, str | PathLike) else ""
    raise TypeError(
        f"{argument} must be Rates(...) or a pricing function, not {type(value).__name__}.{advice}"
    )
