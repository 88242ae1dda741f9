"""A handler's rates, and which of them a model gets."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from os import PathLike

from .._providers.models import is_on_bedrock, is_reranker
from .._values.money import Amount
from .price import ANY_MODEL, FunctionPrice, Price, RatePrice
from .rates import PricingFunction, Rates, parse_token_rate

RatesArgument = Rates | PricingFunction | Mapping[str, Rates | PricingFunction]

# -2024-08-06, -20240620, @20240620, -0613 or -2411, and Cohere's and Gemini's -08-2024.
_SNAPSHOT = re.compile(r"(.+?)[-@](?:\d{4}-\d\d-\d\d|20\d{6}|\d\d-20\d\d|\d{4})")
_ROUTES = (":nitro", ":floor")  # OpenRouter's fastest and cheapest hosts of the same model.
_KEY, _GLOB = 2, 1
_MOST_PREFIXES = 3


class PriceList:
    def __init__(
        self,
        input_rate: Amount | None,
        output_rate: Amount | None,
        embedding_rate: Amount | None,
        rates: RatesArgument | None,
    ) -> None:
        self._listed: dict[str, Price] = {}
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
        self._keys = frozenset(self._listed) - {ANY_MODEL}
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
        price = self.listed(served, rather_than=asked) or self.listed(asked)
        if price is None and not embedding:
            price = self._listed.get(ANY_MODEL, self._for_unlisted)
        elif price is None:
            # A catch-all is written for chat models, whose rates are far above embeddings'.
            is_flat_rate = isinstance(self._for_embeddings, RatePrice)
            price = None if is_flat_rate and is_reranker(asked) else self._for_embeddings
        return price

    def for_media(self, asked: str, served: str, rate: str) -> Price | None:
        """The price of a model for images or audio, which no chat model's rates may stand for."""
        price = self.find(asked, served)
        if price is None or isinstance(price, FunctionPrice):
            return price
        if price.key == ANY_MODEL:
            return None
        # A pattern such as "gpt-*" fits these models too, and may be meant only for chat.
        is_pattern = "*" in price.key or "?" in price.key
        is_meant = price.is_free or rate in price.given or "per_request" in price.given
        return price if is_meant or not is_pattern else None

    def names_a_price(self, asked: str, is_deployment: bool) -> bool:
        """Whether the name asked for decides the bill, as on Azure and Bedrock, routers aside."""
        if not (is_deployment or is_on_bedrock(asked)) or "router" in asked.lower():
            return False
        price = self.listed(asked)
        return not (price and "router_input" in price.given)

    def goes_by_the_reply(self, asked: str, served: str, is_deployment: bool) -> bool:
        """Whether another model answered, and no key of the name asked for wins over its key."""
        if served in ("", asked):
            return False
        own = self.listed(asked) if self.names_a_price(asked, is_deployment) else None
        if own is None:
            return True
        # A deployment's name is free text, so a pattern may fit it only by chance.
        return own.key.lower() != asked.lower() and (is_deployment or self.covers(own, served))

    def listed(self, model: str, rather_than: str = "") -> Price | None:
        """The price under the key that fits a name best, leaving out the catch-all.

        A glob that also matches `rather_than` does not tell the two apart, and is left out too.
        """
        return self._listed.get(_best_key(self._keys, model, rather_than)) if model else None

    def covers(self, price: Price, model: str) -> bool:
        """Whether the user meant this price for this model too."""
        return price is self._for_embeddings or _rank(price.key, model) is not None

    def keys_in_words(self) -> str:
        return ", ".join(map(repr, list(self._listed)[:8])) + ", ..." * (len(self._listed) > 8)


@lru_cache(maxsize=1024)
def _best_key(keys: frozenset[str], model: str, rather_than: str) -> str:
    """The empty text if no key fits."""
    ranked = []
    for key in keys:
        rank = _rank(key, model)
        if rank and not (rank[0] == _GLOB and rather_than and _rank(key, rather_than)):
            ranked.append((rank, key))
    return max(ranked)[1] if ranked else ""


def _rank(key: str, name: str) -> tuple[int, ...] | None:
    """How well a key fits a name; the higher the better. Any key comes before any pattern."""
    spellings = [(key, name), (key.lower(), name.lower())]
    # A gateway puts the provider first, as in "openrouter/openai/gpt-4o".
    parts = name.lower().split("/", _MOST_PREFIXES)
    spellings += [(key.lower(), "/".join(parts[start:])) for start in range(1, len(parts))]
    if name.endswith(_ROUTES):
        spellings += [(wanted, spelling.rpartition(":")[0]) for wanted, spelling in spellings]
    for changes, (wanted, spelling) in enumerate(spellings):
        snapshot = _SNAPSHOT.fullmatch(spelling)
        if wanted == spelling or (snapshot and snapshot[1] == wanted):
            return _KEY, -changes, len(key)
    for changes, (wanted, spelling) in enumerate(spellings):
        # Brackets occur in models' names, so only * and ? are wildcards.
        if fnmatchcase(spelling, wanted.replace("[", "[[]")):
            return _GLOB, -changes, len(key) - key.count("*") - key.count("?")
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
