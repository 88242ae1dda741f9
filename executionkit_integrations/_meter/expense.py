"""One cost in all of a call's budgets. An estimate can be booked first and corrected later."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import reduce

from .._pricing.quote import Quote
from .._tracker.check import Check, Payer
from .._tracker.client import new_id
from .._tracker.notices import Notices
from .._tracker.route import Route
from .._values.errors import StoreUnavailableError
from .._values.money import to_decimal
from .._values.names import quoted_model, storable
from .._values.records import CallRecord
from .._values.usage import Reply, Tally
from .request import Request


class Expense:
    """Keeps no prompt, because the expense of a background job outlives its call."""

    def __init__(
        self,
        request: Request,
        quotes: Mapping[Payer, Quote],
        routes: Sequence[Route],
        began_at: float,
    ) -> None:
        self.replies: Sequence[Reply] = ()
        self.model = ""
        self._asked = request.model
        self._is_embedding = request.embedding
        self._step = storable(request.step)
        self._tags = request.tags
        self._run_id = request.run_id
        self._quotes = quotes
        self._routes = routes
        self._began_at = began_at
        self._id = new_id()
        self._booked: Mapping[Payer, Tally] = {}
        self._announced: Mapping[Payer, Tally] = {}
        self._rate_keys: dict[Payer, str | None] = {}
        self._warnings: list[tuple[Payer, str]] = []

    def book(self, replies: Sequence[Reply], notices: Notices) -> list[Check]:
        """Make the books show what these replies cost. Returns the caps that are now reached.

        The first booking takes the place of the routes' holds, and a later one books the
        difference. One that was interrupted can be repeated.
        """
        self.model = self.model or storable(replies[-1].model or self._asked)
        tallies = {payer: self._price(payer, replies) for payer in self._quotes}
        changes = _difference(tallies, self._booked)
        reached = []
        for route in self._routes:
            charge = route.charge(self.model, self._step, changes)
            try:
                reached += route.settle(charge, self._id, notices)
            except StoreUnavailableError as error:
                if not route.may_go_unchecked:
                    raise
                _, payer = route.members[0]
                self._warnings.append((payer, str(error)))
        # In one statement, so that an interrupt cannot come between the totals and their id.
        self.replies, self._booked, self._id = replies, tallies, new_id()
        for route in self._routes:
            route.hold = None
        return reached

    def announce(self, notices: Notices) -> None:
        """Add a record of what was booked since the last one to the notices, with its warnings."""
        for route in self._routes:
            route.tell_subscribers(self._unannounced, notices)
        self._announced = self._booked
        notices.warnings += self._warnings
        self._warnings = []
        for reply in self.replies:
            if reply.doubt:
                self._warn_of_an_estimate(reply.doubt, notices)

    def was_free(self, payer: Payer) -> bool:
        """Whether a free model was asked for, and no paid one answered."""
        return self._quotes[payer].is_free and not self._booked[payer].cost

    def record(self, payer: Payer) -> CallRecord:
        return self._record_of(self._booked[payer], payer)

    def _warn_of_an_estimate(self, doubt: str, notices: Notices) -> None:
        innermost = list(self._quotes)[-1]
        if self._booked[innermost].cost or not self._is_embedding:
            warning = f"The cost of a call to {quoted_model(self.model)} is an estimate: {doubt}"
            notices.warnings.append((innermost, warning))

    def _unannounced(self, payer: Payer) -> CallRecord:
        return self._record_of(_difference(self._booked, self._announced)[payer], payer)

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
            time=datetime.fromtimestamp(self._began_at, UTC),
            run_id=self._run_id,
            response_id=self.replies[-1].id or None,
        )

    def _price(self, payer: Payer, replies: Sequence[Reply]) -> Tally:
        tallies = []
        for reply in replies:
            cost = self._quotes[payer].cost(reply)
            tallies.append(cost.tally)
            self._rate_keys[payer] = cost.rate_key
            if cost.warnings and any(payer in route.payer_of.values() for route in self._routes):
                self._warnings += [(payer, warning) for warning in cost.warnings]
        return reduce(Tally.plus, tallies)


def _difference(now: Mapping[Payer, Tally], before: Mapping[Payer, Tally]) -> Mapping[Payer, Tally]:
    return {payer: tally.minus(before[payer]) for payer, tally in now.items()} if before else now
