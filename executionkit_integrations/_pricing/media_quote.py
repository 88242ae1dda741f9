"""What a request for images, speech or a transcript may cost, and did cost."""

from .._providers.media_requests import MediaRequest
from .._values.errors import UnknownModelError
from .._values.usage import CallUsage, Reply
from .price import Price, Priced, doubted, try_cost
from .price_list import PriceList
from .quote import Quote, doubt_about_fields

# For each kind, the rate of its medium, and the count that this is all of unless a reply splits it.
_MEDIUM = {
    "image": ("image_output", "output_tokens"),
    "speech": ("audio_output", "output_tokens"),
    "transcription": ("audio_input", "input_tokens"),
}


class MediaQuote(Quote):
    """Priced from the reply's counts, or else by `per_request`, for each image, as an estimate."""

    def __init__(self, prices: PriceList, model: str, request: MediaRequest) -> None:
        self._request = request
        # A request that names no model can still be given a rate, under the name of its kind.
        super().__init__(prices, model or request.kind, embedding=True)

    def worst_case(self, input_tokens: int = 0, output_tokens: int = 0) -> int:
        """The request's own size counts, whatever the arguments are."""
        most = self._request.most_usage
        if not self._price or not try_cost(self._price, self._model, most):
            raise UnknownModelError(
                f"No rate for the {self._request.kind} model {self._model!r}, so the call was not "
                f"sent. {self._advice()}"
            )
        worst = self._price.worst_case(self._model, most.input_tokens, most.output_tokens)
        return max(worst, self._fees(self._price))

    def _find(self, reply: Reply) -> Price | None:
        own_rate, _ = _MEDIUM[self._request.kind]
        return self._prices.for_media(self._model, self._name_to_price(reply), own_rate)

    def _from_rates(self, reply: Reply, price: Price | None) -> tuple[Priced, str | None]:
        counted = self._counts_in(reply, price)
        most = try_cost(price, self._model, self._request.most_usage, is_pass=True)
        if price is None or most is None:
            warning = f"A call to {self._model!r} has no rate, so it cost nothing. {self._advice()}"
            return doubted(warning), None
        priced = try_cost(price, self._model, counted, is_pass=True) if counted else None
        if counted and priced and (priced.cost or not self._fees(price)):
            priced += price.doubt_about_images(counted)
            for each in reply.passes:
                priced += self._pass(each, self._model, price)
            return priced + doubt_about_fields(reply), price.key
        if price.has_rate("per_request") or price.is_free:
            return Priced(self._fees(price), exact=price.is_free), price.key
        warning = (
            f"A reply from {self._model!r} has no counts, so it was charged its worst case. Add "
            "per_request=... to its Rates."
        )
        return Priced(most.cost) + doubted(warning), price.key

    def _counts_in(self, reply: Reply, price: Price | None) -> CallUsage | None:
        """None unless they are the provider's own."""
        usage = reply.usage
        if usage is None or reply.doubt or not (usage.input_tokens or usage.output_tokens):
            return None
        rate, whole = _MEDIUM[self._request.kind]
        if price and price.has_rate(rate) and not getattr(usage, f"{rate}_tokens"):
            return usage._replace(**{f"{rate}_tokens": getattr(usage, whole)})
        return usage

    def _fees(self, price: Price) -> int:
        if not price.has_rate("per_request"):
            return 0
        return price.cost(self._model, CallUsage()).cost * self._request.outputs

    def _advice(self) -> str:
        rate, _ = _MEDIUM[self._request.kind]
        return (
            f"Add rates[{self._model!r}] = Rates.per_million(input=..., output=..., {rate}=...) "
            "if it is billed by tokens, or else Rates(input=0, output=0, per_request=...)."
        )
