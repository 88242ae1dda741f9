"""What one request may cost, and did cost, at one handler's rates."""

from .._pricing import quote
from .._providers.estimate import HIDDEN_PROMPT_TOKENS
from .._values.errors import UnknownModelError
from .._values.usage import CallUsage, Reply, Tally
from .meter import Meter
from .request import Request


class Quote:
    def __init__(self, meter: Meter, request: Request) -> None:
        self.meter = meter
        self.request = request
        self._quote = quote.Quote(meter.prices, request.model, request.embedding)
        self._most_input = request.content.most_tokens()
        self._likely_input: int | None = None

    def worst_case(self, output_limit: int) -> int:
        """Raises UnknownModelError if the call must not be sent for want of a rate."""
        if self.request.embedding:
            return self.worst_embedding() or 0
        most_input = self._most_input + HIDDEN_PROMPT_TOKENS
        return self._quote.worst_case(most_input, output_limit * self.request.choices)

    def worst_embedding(self) -> int | None:
        """None if it has no price."""
        try:
            return self._quote.worst_case(self._most_input, 0)
        except UnknownModelError:
            return None

    def usage_with(self, output_tokens: int) -> CallUsage:
        """The estimated input, and this output."""
        if self._likely_input is None:
            self._likely_input = self.request.content.likely_tokens(self.meter.tokenizer)
        if self.request.embedding:
            return CallUsage(embedding_tokens=self._likely_input)
        return CallUsage(self._likely_input, output_tokens)

    def cost_of(self, usage: CallUsage) -> int:
        return self.tally(Reply(usage))[0].cost

    def tally(self, reply: Reply) -> tuple[Tally, str | None, tuple[str, ...]]:
        cost = self._quote.cost(reply)
        return cost.tally, cost.rate_key, cost.warnings
