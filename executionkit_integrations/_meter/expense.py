"""One cost in all of a call's budgets. An estimate can be booked first and corrected later."""

from collections.abc import Mapping, Sequence

from .._books.records import call_record
from .._pricing.quote import Quote
from .._tracker.check import Payer
from .._tracker.client import new_id
from .._tracker.notices import Notices
from .._tracker.route import Route
from .._values.errors import StoreUnavailableError
from .._values.names import quoted_model, storable
from .._values.records import CallRecord
from .._values.usage import Reply, Tally
from ..stores._types import Details, Entry
from .request import Request
from .scope import Scope


class Expense:
    """Keeps no prompt, because the expense of a background job outlives its call."""

    def __init__(
        self,
        request: Request,
        scope: Scope,
        quotes: Mapping[Payer, Quote],
        routes: Sequence[Route],
        began_at: float,
    ) -> None:
        self._reply = Reply()
        self.model = ""
        self._asked = request.model
        self._is_embedding = request.embedding
        self._step = storable(scope.step)
        self._tags = scope.tags
        self._labels = scope.all_labels()
        self._after = request.after
        media = request.media
        self._media = (media.kind, media.outputs, *media.most_usage[:2]) if media else ()
        self._run_id = request.run_id
        self._quotes = quotes
        self.routes = routes
        self._began_at = began_at
        self._id = new_id()
        self._booked: Mapping[Payer, Tally] = {}
        self._entries: Mapping[Route, Entry] = {}
        self._announced: Mapping[Payer, Tally] = {}
        self._rate_keys: dict[Payer, str | None] = {}
        self._warnings: list[tuple[Payer, str]] = []

    def book(self, reply: Reply, notices: Notices) -> None:
        """Make the books show what this reply cost. This does not wait for the store.

        The first booking takes the place of the routes' holds, and a later one corrects it. Only
        an estimate can be corrected. A booking that was interrupted can be repeated.
        """
        self.model = self.model or storable(reply.model or self._asked)
        tallies = {payer: self._price(payer, reply) for payer in self._quotes}
        entries = {route: self._entry_in(route, tallies, reply) for route in self.routes}
        for route, entry in entries.items():
            try:
                route.settle(entry, notices, self._entries.get(route))
            except StoreUnavailableError as error:
                if not route.may_go_unchecked:
                    raise
                _, payer = route.members[0]
                self._warnings.append((payer, str(error)))
        self._reply, self._booked, self._entries = reply, tallies, entries
        for route, entry in entries.items():
            if route.hold and route.hold.id == entry.id:
                route.hold = None

    def announce(self, notices: Notices) -> None:
        """Add a record of what was booked since the last one to the notices, with its warnings."""
        if self._announced:
            self._id = new_id()  # This record is of the difference, and so of another cost.
        for route in self.routes:
            route.tell_subscribers(self._unannounced, notices)
        self._announced = self._booked
        notices.warnings += self._warnings
        self._warnings = []
        if self._reply.doubt:
            self._warn_of_an_estimate(self._reply.doubt, notices)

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
        now, before = self._booked[payer], self._announced.get(payer)
        return self._record_of(now if before is None else now.minus(before), payer)

    def _record_of(self, tally: Tally, payer: Payer) -> CallRecord:
        return call_record(self.model, self._step, self._details(payer, self._reply), tally)

    def _entry_in(self, route: Route, tallies: Mapping[Payer, Tally], reply: Reply) -> Entry:
        _, innermost = route.members[-1]
        details = self._details(innermost, reply)
        details.budget = route.named_budget
        charge = route.charge(self.model, self._step, tallies, details)
        earlier = self._entries.get(route)
        entry = earlier.corrected(charge) if earlier else route.entry_for(charge, self._id)
        entry.is_provisional = bool(reply.doubt or reply.is_queued)
        return entry

    def _details(self, payer: Payer, reply: Reply) -> Details:
        return Details(
            kind="call",
            id=self._id,
            time=self._began_at,
            asked=storable(self._asked),
            rate_key=self._rate_keys[payer],
            tags=tuple(self._tags),
            labels=self._labels,
            after=tuple(self._after),
            media=self._media,
            run_id=self._run_id,
            is_embedding=self._is_embedding,
            replies=(reply,),
        )

    def _price(self, payer: Payer, reply: Reply) -> Tally:
        cost = self._quotes[payer].cost(reply)
        self._rate_keys[payer] = cost.rate_key
        if cost.warnings and any(payer in route.payer_of.values() for route in self.routes):
            self._warnings += [(payer, warning) for warning in cost.warnings]
        return cost.tally
