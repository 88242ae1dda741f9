"""What a request for images, speech or a transcript may cost, and did cost."""

from .._providers.media_requests import MediaRequest
from .._values.usage import CallUsage, Reply
from .price import Price, try_cost
from .price_list import PriceList
from .quote import SILENT_DOUBT, Quote, unknown_field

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
        self._rate, self._whole_count = _MEDIUM[request.kind]
        # A request that names no model can still be given a rate, under the name of its kind.
        super().__init__(prices, model or request.kind, embedding=True)

    def worst_case(self, input_tokens: int = 0, output_tokens: int = 0) -> int:
        """The request's own size counts, whatever the arguments are."""
        most = self._request.most_usage
        if not self._price:
            raise self._no_rate()
        worst = self._price.worst_case(self._model, most.input_tokens, most.output_tokens)
        return max(worst, self._fees(self._price))

    def _find(self, served: str) -> Price | None:
        return self._prices.for_media(self._model, served, self._rate)

    def _from_rates(
        self, reply: Reply, price: Price | None, doubts: list[str]
    ) -> tuple[int, Price | None]:
        most = try_cost(price, self._model, self._request.most_usage, [], is_pass=True)
        if price is None or most is None:
            return self._without_price(CallUsage(), self._model, doubts), None
        if counted := self._counts_in(reply, price):
            cost = try_cost(price, self._model, counted, doubts, is_pass=True)
            if cost is not None and (cost or not self._fees(price)):
                for each in reply.passes:
                    cost += self._pass(each, self._model, price, doubts)
                doubts += price.doubts_about_images(counted)
                doubts += map(unknown_field, reply.unknown_fields)
                return cost, price
            doubts.clear()
        if "per_request" in price.given or price.is_free:
            doubts.append(SILENT_DOUBT)
            return self._fees(price), price
        doubts.append(
            f"A reply from {self._model!r} has no counts, so it was charged its worst case. Add "
            "per_request=... to its Rates."
        )
        return most, price

    def _counts_in(self, reply: Reply, price: Price) -> CallUsage | None:
        """None unless they are the provider's own."""
        usage, medium = reply.usage, f"{self._rate}_tokens"
        if usage is None or reply.doubt or not (usage.input_tokens or usage.output_tokens):
            return None
        if self._rate in price.given and not getattr(usage, medium):
            return usage._replace(**{medium: getattr(usage, self._whole_count)})
        return usage

    def _fees(self, price: Price) -> int:
        if "per_request" not in price.given:
            return 0
        return price.cost(self._model, CallUsage(), []) * self._request.outputs

    def _subject_and_advice(self, model: str) -> tuple[str, str]:
        return f"The {self._request.kind} model {model!r}", (
            f"Add rates[{model!r}] = Rates.per_million(input=..., output=..., {self._rate}=...) "
            "if it is billed by tokens, or else Rates(input=0, output=0, per_request=...)."
        )
