"""What one call may cost, and did cost, at one handler's rates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .._providers.models import is_reranker, is_same_model
from .._values.errors import UnknownModelError
from .._values.money import to_units
from .._values.names import quoted_model
from .._values.usage import CallUsage, Reply, Tally
from .price import FunctionPrice, NoPriceError, Price, Priced, doubted, try_cost
from .price_list import PriceList

# Cohere and Bedrock bill a search unit for each 100 documents of up to 500 tokens.
_TOKENS_IN_A_SEARCH_UNIT = 50_000


@dataclass(slots=True)
class Cost:
    """What to book for a reply, the key of the rate used, and what to warn about."""

    tally: Tally
    rate_key: str | None = None
    warnings: tuple[str, ...] = ()


class Quote:
    """The price of the model that a call asks for. A reranker counts as an embedding model.

    Args:
        fallbacks: The models that the provider may try after this one, each billed apart.
    """

    def __init__(
        self, prices: PriceList, model: str, embedding: bool = False, fallbacks: Sequence[str] = ()
    ) -> None:
        self._prices = prices
        self._model = model
        self._embedding = embedding
        self._fallbacks = fallbacks
        self._price = self._find(Reply())

    @property
    def is_free(self) -> bool:
        """Whether every rate of this model was given as 0. An unpriced model is not free."""
        return self._price is not None and self._price.is_free

    def worst_case(self, input_tokens: int, output_tokens: int) -> int:
        """The most that this many tokens can cost.

        Raises:
            UnknownModelError: If the model has no price.
        """
        price = self._price
        if not price:
            raise self._no_rate()
        try:
            if self._embedding:
                usage = self._with_search_units(CallUsage(embedding_tokens=input_tokens))
                worst = price.cost(self._model, usage).cost
                if price.has_rate("audio_input") or price.has_rate("image_input"):
                    worst = max(worst, price.worst_case(self._model, input_tokens, 0))
                return worst
            worst = price.worst_case(self._model, input_tokens, output_tokens)
            for name in self._fallbacks:
                fallback = self._prices.listed(name) or price
                worst += fallback.worst_case(name or self._model, input_tokens, output_tokens)
        except NoPriceError as error:
            model = f"model {self._model!r}" if self._model else "an unnamed model"
            raise UnknownModelError(
                f"The pricing function gave no price for {model} ({error}), "
                "so the call was not sent. Make it return an amount for this model."
            ) from error.__cause__
        return worst + price.router_fee(input_tokens)

    def cost(self, reply: Reply) -> Cost:
        """The price of a reply that has usage. It is an estimate if the reply has a doubt."""
        total = reply.total_usage or CallUsage()
        price = self._find(reply)
        stating = next((p for p in (price, self._price) if p and p.takes_stated_cost), None)
        if stating and total.stated_cost is not None:
            priced = Priced(to_units(total.stated_cost, "the stated cost"))
            key: str | None = stating.key
        elif reply.is_unbilled and not reply.passes:
            priced, key = Priced(0), price.key if price else None
        else:
            priced, key = self._from_rates(reply, price)
            if stating:
                priced += doubted(_no_stated_cost(stating))
        is_unpriced = key is None and not priced.cost
        tokens = total.input_tokens + total.output_tokens + total.embedding_tokens
        tally = Tally(
            cost=priced.cost,
            estimated=priced.cost if reply.doubt or not priced.exact else 0,
            input_tokens=total.input_tokens,
            output_tokens=total.output_tokens,
            cache_read_tokens=total.cache_read_tokens,
            cache_write_tokens=total.cache_write_tokens,
            reasoning_tokens=total.reasoning_tokens,
            embedding_tokens=total.embedding_tokens,
            llm_calls=0 if self._embedding else 1,
            calls=1,
            unpriced_tokens=tokens if is_unpriced else 0,
        )
        return Cost(tally, key, priced.warnings)

    def _find(self, reply: Reply) -> Price | None:
        return self._prices.find(self._model, self._name_to_price(reply), self._embedding)

    def _name_to_price(self, reply: Reply) -> str:
        keeps_its_price = self._prices.keeps_its_price(
            self._model, reply.model, reply.is_deployment
        )
        return self._model if keeps_its_price else reply.model

    def _no_rate(self) -> UnknownModelError:
        if self._embedding:
            subject, advice = _embedding_without_a_rate(self._model)
            return UnknownModelError(f"{subject} has no rate, so the call was not sent. {advice}")
        if self._model:
            cause = f"No rate for model {self._model!r}, so the call was not sent."
            cause += f" Rates exist for: {self._prices.keys_in_words()}."
        else:
            cause = "The model does not give its name, so no rate fits and the call was not sent."
        return UnknownModelError(f"{cause} {_how_to_price(self._model)}")

    def _from_rates(self, reply: Reply, price: Price | None) -> tuple[Priced, str | None]:
        """The sum of a reply's parts, and the key that priced the model that answered."""
        usage = reply.usage or CallUsage()
        priced, key = self._answer(reply, price)
        if reply.is_unbilled:
            priced = Priced(0)
        for each in reply.passes:
            priced += self._pass(each, reply.model or self._model, price)
        if self._price and self._price.has_rate("router_input"):
            priced += Priced(self._price.router_fee(usage.input_tokens))
        if price and self._embedding:
            priced += price.doubt_about_images(usage)
        return priced + doubt_about_fields(reply), key

    def _answer(self, reply: Reply, price: Price | None) -> tuple[Priced, str | None]:
        asked, served = self._model, reply.model or self._model
        counted = reply.usage or CallUsage()
        usage = self._with_search_units(counted) if self._embedding else counted
        is_other = not (
            is_same_model(asked, served) or self._prices.names_a_price(asked, reply.is_deployment)
        )
        priced = try_cost(price, served, usage)
        if price and priced:
            is_function = isinstance(price, FunctionPrice)  # It was given the served name.
            if is_other and not is_function and not self._prices.covers(price, served):
                priced += doubted(_no_rate_of_its_own(served, price))
            if usage is not counted:
                priced += Priced(0, exact=False)
            return priced, price.key
        # A pricing function may know the name asked for, and not the one in the reply.
        priced = try_cost(self._price, asked, usage) if served != asked else None
        if self._price and priced:
            warnings = (_no_rate_of_its_own(served, self._price),) if is_other else ()
            return priced + Priced(0, warnings=warnings), self._price.key
        return self._without_price(usage, served), None

    def _pass(self, part: Reply, served: str, served_price: Price | None) -> Priced:
        """A pass is priced as its own model, or else as the one that answered."""
        usage, model = part.usage or CallUsage(), part.model or served
        own = served_price if model == served else self._prices.listed(model)
        if own is None and is_same_model(self._model, model):
            own = self._price
        priced = try_cost(own, model, usage, is_pass=True)
        if priced:
            return priced
        for name in (model, served, self._model):
            priced = try_cost(served_price, name, usage, is_pass=True)
            if served_price and priced:
                # With `image_output`, the user has priced the image tool under its caller's key.
                is_priced_tool = usage.image_output_tokens and served_price.has_rate("image_output")
                is_covered = name == model and self._prices.covers(served_price, model)
                if is_priced_tool or is_covered:
                    return priced
                return priced + doubted(_no_rate_of_its_own(model, served_price))
        return self._without_price(usage, model)

    def _with_search_units(self, usage: CallUsage) -> CallUsage:
        """Guess a reranker's search units where it has a fee for them and no reply counts them."""
        has_fee = self._price is not None and self._price.has_rate("per_search")
        if usage.searches or not (has_fee and is_reranker(self._model)):
            return usage
        units = math.ceil(usage.embedding_tokens / _TOKENS_IN_A_SEARCH_UNIT)
        return usage._replace(searches=max(units, 1))

    def _without_price(self, usage: CallUsage, model: str) -> Priced:
        if self._embedding:
            subject, advice = _embedding_without_a_rate(model)
            return doubted(f"{subject} has no rate, so it is counted but costs nothing. {advice}")
        # A function that priced the start but not the details still prices plain tokens.
        plain = try_cost(
            self._price, self._model, CallUsage(usage.input_tokens, usage.output_tokens)
        )
        if plain:
            name = quoted_model(model)
            failed = f"The pricing function failed on a reply from {name}; it is estimated."
            return plain + doubted(failed)
        return doubted(
            f"A call to {quoted_model(model)} has no price, so its tokens are counted but cost "
            f"nothing. {_how_to_price(model)}"
        )


def _how_to_price(model: str) -> str:
    if not model:
        return "Add input_rate and output_rate, which cover unlisted models."
    rates = "Rates.per_million(input=..., output=...)"
    return f"Add rates[{model!r:.200}] = {rates} with your provider's prices."


def _embedding_without_a_rate(model: str) -> tuple[str, str]:
    """What to call the model in a message, and how to give it a rate."""
    if is_reranker(model):
        rates = "Rates.per_million(input=..., output=0, per_search=...)"
        return f"Reranker {model!r}", f"Add rates[{model!r}] = {rates}."
    subject = f"Embedding model {model!r}" if model else "An unnamed embedding model"
    return subject, "Add embedding_rate=... (per token; 0 if it is free)."


def _no_rate_of_its_own(model: str, charged: Price) -> str:
    return (
        f"Model {model!r:.200} did the work of a call but has no rate, so it was charged as "
        f"{charged.key!r}. {_how_to_price(model)}"
    )


def doubt_about_fields(reply: Reply) -> Priced:
    warnings = tuple(
        f"A reply reports {name!r:.100}, which no rate covers, so its cost is an estimate. "
        "If your provider bills for that, add the amount with tracker.charge()."
        for name in reply.unknown_fields
    )
    return Priced(0, exact=not warnings, warnings=warnings)


def _no_stated_cost(price: Price) -> str:
    return (
        f"A reply from {price.key!r} reached us without its stated cost, so it was estimated from "
        "the rates. A cost that is stated in a header comes only with unstreamed calls."
    )
