"""What one call may cost, and did cost, at one handler's rates."""

from dataclasses import dataclass

from .._values.errors import UnknownModelError
from .._values.usage import CallUsage, Reply, Tally
from .price import NoPriceError, Priced
from .price_list import PriceList


@dataclass(frozen=True, slots=True)
class Cost:
    """What to book for a reply, the key of the rate used, and what to warn about."""

    tally: Tally
    rate_key: str | None = None
    warnings: tuple[str, ...] = ()


class Quote:
    """The price of the model that a call asks for."""

    def __init__(self, prices: PriceList, model: str, embedding: bool = False) -> None:
        self._prices = prices
        self._model = model
        self._embedding = embedding
        self._price = prices.find(model, "", embedding)

    @property
    def is_free(self) -> bool:
        """Whether every rate of this model was given as 0. An unpriced model is not free."""
        return False

    def worst_case(self, input_tokens: int, output_tokens: int) -> int:
        """The most that this many tokens can cost.

        Raises:
            UnknownModelError: If the model has no price.
        """
        if not self._price:
            raise self._prices.unknown_model(self._model)
        try:
            if self._embedding:
                return self._price.cost(self._model, CallUsage(embedding_tokens=input_tokens)).cost
            return self._price.worst_case(self._model, input_tokens, output_tokens)
        except NoPriceError as error:
            raise UnknownModelError(
                f"The pricing function gave no price for model {self._model!r} ({error}), "
                "so the call was not sent. Make it return an amount for this model."
            ) from error.__cause__

    def cost(self, reply: Reply) -> Cost:
        """The price of a reply that has usage. It is an estimate if the reply has a doubt."""
        usage, served = reply.usage or CallUsage(), reply.model
        asked, embedding = self._model, self._embedding
        priced, key = None, None
        offers = [(asked, self._price)]
        if served and served != asked:
            # A pricing function may know the name asked for and not the one in the reply.
            offers.insert(0, (served, self._prices.find(asked, served, embedding)))
        for model, price in offers:
            if price:
                try:
                    priced, key = price.cost(model, usage), price.key
                    break
                except NoPriceError:
                    pass
        unpriced = 0
        if priced is None:
            priced = self._without_price(usage, served or asked)
            unpriced = usage.input_tokens + usage.output_tokens + usage.embedding_tokens
        cost, exact, warnings = priced
        guessed = cost if reply.doubt or not exact else 0
        counts = (cost, guessed, *usage[:6], 0 if embedding else 1, 1, 0 if cost else unpriced)
        return Cost(Tally(*counts), key, warnings)

    def _without_price(self, usage: CallUsage, model: str) -> Priced:
        if self._embedding:
            warning = (
                f"Embedding model {model!r} has no rate, so its tokens are counted but cost "
                "nothing. Add embedding_rate=... (per token; 0 if it is free)."
            )
            return Priced(0, False, (warning,))
        try:
            # A function that priced the start but not the details still prices plain tokens.
            if self._price:
                cost = self._price.cost(self._model, CallUsage(*usage[:2])).cost
                warning = f"The pricing function failed on a reply from {model!r}; it is estimated."
                return Priced(cost, False, (warning,))
        except NoPriceError:
            pass
        warning = (
            f"A call to {model!r} has no price, so its tokens are counted but cost nothing. "
            f"Add rates[{model!r}] = Rates.per_million(input=..., output=...)."
        )
        return Priced(0, False, (warning,))
