"""One cost in all of a call's budgets. An estimate can be booked first and corrected later."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from .._pricing.quote import Quote
from .._tracker.check import Check, Payer
from .._tracker.client import new_id
from .._tracker.news import News
from .._tracker.route import Route
from .._values.errors import StoreUnavailableError
from .._values.money import to_decimal
from .._values.names import storable
from .._values.records import CallRecord
from .._values.usage import Reply, Tally
from .request import Request


class Expense:
    """It keeps no prompt, as that of a background job outlives its call."""

    def __init__(
        self,
        request: Request,
        quotes: Mapping[Payer, Quote],
        routes: Sequence[Route],
        began_at: datetime,
    ) -> None:
        self.replies: Sequence[Reply] = ()
        self._warnings: list[tuple[Payer, str]] = []
        self.model = ""
        self._asked, self._is_embedding = request.model, request.embedding
        self._step, self._tags, self._run_id = storable(request.step), request.tags, request.run_id
        self._quotes = quotes
        self._routes = routes
        self._began_at = began_at
        self._id = new_id()
        self._booked = dict.fromkeys(quotes, Tally())
        self._announced = dict.fromkeys(quotes, Tally())
        self._rate_keys: dict[Payer, str | None] = {}

    def book(self, replies: Sequence[Reply], news: News) -> list[Check]:
        """Make the books show what these replies cost. Returns the caps that are now reached.

        The first booking takes the place of the routes' holds, and a later one books the
        difference. One that was interrupted can be repeated.
        """
        self.model = self.model or storable(replies[-1].model or self._asked)
        tallies = {payer: self._price(payer, replies) for payer in self._quotes}
        changes = {payer: tally.minus(self._booked[payer]) for payer, tally in tallies.items()}
        reached = []
        for route in self._routes:
            try:
                reached += route.settle(
                    route.charge(self.model, self._step, changes), self._id, news
                )
            except StoreUnavailableError as error:
                if not route.may_go_unchecked:
                    raise
                self._warnings.append((route.members[0][1], str(error)))
        self.replies, self._booked, self._id = replies, tallies, new_id()
        for route in self._routes:
            route.hold = None
        return reached

    def announce(self, news: News) -> list[tuple[Payer, str]]:
        """Give subscribers a record of what was booked since they were last told.

        Returns the warnings that go with it, each with the payer that should give it.
        """
        for route in self._routes:
            route.tell_subscribers(self._unannounced, news)
        self._announced = self._booked
        innermost = list(self._quotes)[-1]
        warnings, self._warnings = self._warnings, []
        if self._booked[innermost].cost or not self._is_embedding:
            for doubt in filter(None, (reply.doubt for reply in self.replies)):
                warning = f"The cost of a call to {self.model!r} is an estimate: {doubt}"
                warnings.append((innermost, warning))
        return warnings

    def record(self, payer: Payer) -> CallRecord:
        return self._record_of(self._booked[payer], payer)

    def _unannounced(self, payer: Payer) -> CallRecord:
        return self._record_of(self._booked[payer].minus(self._announced[payer]), payer)

    def _record_of(self, tally: Tally, payer: Payer) -> CallRecord:
        return CallRecord(
            model=self.model,
            rate_key=self._rate_keys[payer],
            step=self._step,
            tags=tuple(self._tags),
            usage=tally.usage,
            cost=to_decimal(tally.cost),
            estimated=tally.estimated > 0 or any(reply.doubt for reply in self.replies),
            id=self._id,
            time=self._began_at,
            run_id=self._run_id,
            response_id=self.replies[-1].id or None,
        )

    def _price(self, payer: Payer, replies: Sequence[Reply]) -> Tally:
        is_paying = any(payer in route.payer_of.values() for route in self._routes)
        total = Tally()
        for reply in replies:
            cost = self._quotes[payer].cost(reply)
            total = total.plus(cost.tally)
            self._rate_keys[payer] = cost.rate_key
            if is_paying:
                self._warnings += [(payer, warning) for warning in cost.warnings]
        return total
