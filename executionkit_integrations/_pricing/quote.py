"""What one call may cost, and did cost, at one handler's rates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._providers.models import is_reranker, is_same_model
from .._values.errors import UnknownModelError
from .._values.money import to_units
from .._values.names import quoted_model
from .._values.usage import CallUsage, Reply, Tally
from .price import FunctionPrice, Price, try_cost
from .price_list import PriceList

SILENT_DOUBT = ""  # It makes a cost an estimate, but gives no warning.
# Cohere and Bedrock bill a search unit for each 100 documents of up to 500 tokens.
_TOKENS_IN_A_SEARCH_UNIT = 50_000


class Cost(NamedTuple):
    """What to book for a reply, the key of the rate used, and what to warn about."""

    tally: Tally
    rate_key: str | None
    warnings: tuple[str, ...]


class Quote:
    """The price of the model that a call asks for. A reranker counts as an embedding model.

    Args:
        fallbacks: The models that the provider may try after this one, each billed apart.

    Attributes:
        is_free: Whether every rate of this model was given as 0. An unpriced model is not free.
    """

    def __init__(
        self, prices: PriceList, model: str, embedding: bool = False, fallbacks: Sequence[str] = ()
    ) -> None:
        self._prices = prices
        self._model = model
        self._embedding = embedding
        self._fallbacks = fallbacks
        self._price = self._find(served="")
        self.is_free = self._price is not None and self._price.is_free

    def worst_case(self, input_tokens: int, output_tokens: int) -> int:
        """The most that this many tokens can cost.

        Raises:
            UnknownModelError: If the model has no price.
        """
        price = self._price
        if not price:
            raise self._no_rate()
        if self._embedding:
            usage = self._with_search_units(CallUsage(embedding_tokens=input_tokens), [])
            worst = price.cost(self._model, usage, [])
            if "audio_input" in price.given or "image_input" in price.given:
                worst = max(worst, price.worst_case(self._model, input_tokens, 0))
            return worst
        worst = price.worst_case(self._model, input_tokens, output_tokens)
        for name in self._fallbacks:
            fallback = self._prices.listed(name) or price
            worst += fallback.worst_case(name or self._model, input_tokens, output_tokens)
        return worst + price.router_fee(input_tokens)

    def cost(self, reply: Reply) -> Cost:
        """The price of a reply that has usage. It is an estimate if the reply has a doubt."""
        total = reply.total_usage or CallUsage()
        price = self._price
        if self._prices.goes_by_the_reply(self._model, reply.model, reply.is_deployment):
            price = self._find(reply.model)
        stating = next((p for p in (price, self._price) if p and p.takes_stated_cost), None)
        doubts: list[str] = []
        if stating and total.stated_cost is not None:
            cost, price = to_units(total.stated_cost, "the stated cost"), stating
        elif reply.is_unbilled and not reply.passes:
            cost = 0
        else:
            cost, price = self._from_rates(reply, price, doubts)
            if stating:
                doubts.append(_no_stated_cost(stating))
        tokens = total.input_tokens + total.output_tokens + total.embedding_tokens
        tally = Tally(
            cost=cost,
            estimated=cost if reply.doubt or doubts else 0,
            input_tokens=total.input_tokens,
            output_tokens=total.output_tokens,
            cache_read_tokens=total.cache_read_tokens,
            cache_write_tokens=total.cache_write_tokens,
            reasoning_tokens=total.reasoning_tokens,
            embedding_tokens=total.embedding_tokens,
            llm_calls=0 if self._embedding else 1,
            calls=1,
            unpriced_tokens=0 if price or cost else tokens,
        )
        return Cost(tally, price.key if price else None, tuple(dict.fromkeys(filter(None, doubts))))

    def _find(self, served: str) -> Price | None:
        return self._prices.find(self._model, served, self._embedding)

    def _from_rates(
        self, reply: Reply, price: Price | None, doubts: list[str]
    ) -> tuple[int, Price | None]:
        """The sum of a reply's parts, and the price that the model that answered got."""
        usage = reply.usage or CallUsage()
        cost, charged = self._answer(reply, price, doubts)
        if reply.is_unbilled:
            cost = 0
            doubts.clear()
        for each in reply.passes:
            cost += self._pass(each, reply.model or self._model, price, doubts)
        if self._price:
            cost += self._price.router_fee(usage.input_tokens)
        if price and self._embedding:
            doubts += price.doubts_about_images(usage)
        doubts += map(unknown_field, reply.unknown_fields)
        return cost, charged

    def _answer(
        self, reply: Reply, served_price: Price | None, doubts: list[str]
    ) -> tuple[int, Price | None]:
        asked, served = self._model, reply.model or self._model
        usage = self._with_search_units(reply.usage or CallUsage(), doubts)
        # A pricing function may know the name asked for, and not the one in the reply.
        for price, name in ((served_price, served), (self._price, asked)):
            cost = try_cost(price, name, usage, doubts)
            if price is None or cost is None:
                continue
            is_meant_for_it = (
                is_same_model(asked, served)
                or self._prices.names_a_price(asked, reply.is_deployment)
                or (name == served and isinstance(price, FunctionPrice))
                or (name == served and self._prices.covers(price, served))
            )
            if not is_meant_for_it:
                doubts.append(_no_rate_of_its_own(served, price))
            return cost, price
        return self._without_price(usage, served, doubts), None

    def _pass(self, part: Reply, served: str, served_price: Price | None, doubts: list[str]) -> int:
        """A pass is priced as its own model, or else as the one that answered."""
        usage, model = part.usage or CallUsage(), part.model or served
        own = served_price if model == served else self._prices.listed(model)
        if own is None and is_same_model(self._model, model):
            own = self._price
        if (cost := try_cost(own, model, usage, doubts, is_pass=True)) is not None:
            return cost
        for name in (model, served, self._model):
            cost = try_cost(served_price, name, usage, doubts, is_pass=True)
            if served_price and cost is not None:
                # With `image_output`, the user has priced the image tool under its caller's key.
                is_priced_tool = usage.image_output_tokens and "image_output" in served_price.given
                is_covered = name == model and self._prices.covers(served_price, model)
                if not (is_priced_tool or is_covered):
                    doubts.append(_no_rate_of_its_own(model, served_price))
                return cost
        return self._without_price(usage, model, doubts)

    def _with_search_units(self, usage: CallUsage, doubts: list[str]) -> CallUsage:
        """Guess a reranker's search units where it has a fee for them and no reply counts them."""
        has_fee = self._embedding and self._price and "per_search" in self._price.given
        if usage.searches or not (has_fee and is_reranker(self._model)):
            return usage
        doubts.append(SILENT_DOUBT)
        units = math.ceil(usage.embedding_tokens / _TOKENS_IN_A_SEARCH_UNIT)
        return usage._replace(searches=max(units, 1))

    def _without_price(self, usage: CallUsage, model: str, doubts: list[str]) -> int:
        name = quoted_model(model)
        if self._embedding:
            subject, advice = self._subject_and_advice(model)
            doubts.append(f"{subject} has no rate, so it is counted but costs nothing. {advice}")
            return 0
        # A function that priced the start but not the details still prices plain tokens.
        plain = CallUsage(usage.input_tokens, usage.output_tokens)
        if (cost := try_cost(self._price, self._model, plain, doubts)) is not None:
            doubts.append(f"The pricing function failed on a reply from {name}; it is estimated.")
            return cost
        doubts.append(
            f"A call to {name} has no price, so its tokens are counted but cost nothing. "
            + _how_to_price(model)
        )
        return 0

    def _no_rate(self) -> UnknownModelError:
        if self._embedding:
            subject, advice = self._subject_and_advice(self._model)
            return UnknownModelError(f"{subject} has no rate, so the call was not sent. {advice}")
        if self._model:
            cause = f"No rate for model {self._model!r}, so the call was not sent."
            cause += f" Rates exist for: {self._prices.keys_in_words()}."
        else:
            cause = "The model does not give its name, so no rate fits and the call was not sent."
        return UnknownModelError(f"{cause} {_how_to_price(self._model)}")

    def _subject_and_advice(self, model: str) -> tuple[str, str]:
        """What a message calls a model that is not for chat, and how to give it a rate."""
        if is_reranker(model):
            rates = "Rates.per_million(input=..., output=0, per_search=...)"
            return f"Reranker {model!r}", f"Add rates[{model!r}] = {rates}."
        subject = f"Embedding model {model!r}" if model else "An unnamed embedding model"
        return subject, "Add embedding_rate=... (per token; 0 if it is free)."


def _how_to_price(model: str) -> str:
    if not model:
        return "Add input_rate and output_rate, which cover unlisted models."
    rates = "Rates.per_million(input=..., output=...)"
    return f"Add rates[{model!r:.200}] = {rates} with your provider's prices."


def _no_rate_of_its_own(model: str, charged: Price) -> str:
    return (
        f"Model {model!r:.200} did the work of a call but has no rate, so it was charged as "
        f"{charged.key!r}. {_how_to_price(model)}"
    )


def unknown_field(name: str) -> str:
    return (
        f"A reply reports {name!r:.100}, which no rate covers, so its cost is an estimate. "
        "If your provider bills for that, add the amount with tracker.charge()."
    )


def _no_stated_cost(price: Price) -> str:
    return (
        f"A reply from {price.key!r} reached us without its stated cost, so it was estimated from "
        "the rates. A cost that is stated in a header comes only with unstreamed calls."
    )
