"""What one request may cost, and did cost, at one handler's rates."""

from ._errors import UnknownModelError
from ._estimate import HIDDEN_PROMPT_TOKENS
from ._meter import Meter
from ._pricing import NoPriceError, Priced
from ._request import Request
from ._tuples import make
from ._usage import CallUsage, Tally


class Quote:
    __slots__ = ("_likely_input", "_most_input", "meter", "price", "request")

    def __init__(self, meter: Meter, request: Request) -> None:
        self.meter = meter
        self.request = request
        self.price = meter.prices.find(request.model, "", request.embedding)
        self._most_input = request.content.most_tokens()
        self._likely_input: int | None = None

    def worst_case(self, output_limit: int) -> int:
        """Raises UnknownModelError if the call must not be sent for want of a rate."""
        request = self.request
        if request.embedding:
            return self.worst_embedding() or 0
        if not self.price:
            raise self.meter.prices.unknown_model(request.model)
        most_input = self._most_input + HIDDEN_PROMPT_TOKENS
        try:
            return self.price.worst_case(request.model, most_input, output_limit * request.choices)
        except NoPriceError as error:
            raise UnknownModelError(
                f"The pricing function gave no price for model {request.model!r} ({error}), "
                "so the call was not sent. Make it return an amount for this model."
            ) from error.__cause__

    def worst_embedding(self) -> int | None:
        """None if it has no price."""
        usage = CallUsage(embedding_tokens=self._most_input)
        try:
            return self.price.cost(self.request.model, usage).cost if self.price else None
        except NoPriceError:
            return None

    def usage_with(self, output_tokens: int) -> CallUsage:
        """The estimated input, and this output."""
        if self._likely_input is None:
            self._likely_input = self.request.content.likely_tokens(self.meter.tokenizer)
        if self.request.embedding:
            return CallUsage(embedding_tokens=self._likely_input)
        return CallUsage(self._likely_input, output_tokens)

    def cost_of(self, usage: CallUsage) -> int:
        return self.tally(usage, "", False)[0].cost

    def tally(
        self, usage: CallUsage, served: str, estimated: bool
    ) -> tuple[Tally, str | None, tuple[str, ...]]:
        """What to book, the key of the rate used, and what to warn about."""
        asked, embedding = self.request.model, self.request.embedding
        priced, key = None, None
        offers = [(asked, self.price)]
        if served and served != asked:
            # A pricing function may know the name asked for and not the one in the reply.
            offers.insert(0, (served, self.meter.prices.find(asked, served, embedding)))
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
        guessed = cost if estimated or not exact else 0
        counts = (cost, guessed, *usage[:6], 0 if embedding else 1, 1, 0 if cost else unpriced)
        return make(Tally, counts), key, warnings

    def _without_price(self, usage: CallUsage, model: str) -> Priced:
        if self.request.embedding:
            warning = (
                f"Embedding model {model!r} has no rate, so its tokens are counted but cost "
                "nothing. Add embedding_rate=... (per token; 0 if it is free)."
            )
            return Priced(0, False, (warning,))
        try:
            # A function that priced the start but not the details still prices plain tokens.
            if self.price:
                cost = self.price.cost(self.request.model, CallUsage(*usage[:2])).cost
                warning = f"The pricing function failed on a reply from {model!r}; it is estimated."
                return Priced(cost, False, (warning,))
        except NoPriceError:
            pass
        warning = (
            f"A call to {model!r} has no price, so its tokens are counted but cost nothing. "
            f"Add rates[{model!r}] = Rates.per_million(input=..., output=...)."
        )
        return Priced(0, False, (warning,))
