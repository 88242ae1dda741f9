"""Reads what one budget spent. Every report and command reads through this."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, get_args

from .._books.books import Books
from .._values.names import root_of
from .._values.periods import Per, Slot, days_of
from .._values.usage import Tally, sum_of
from ..stores._types import Charge, Details, Entry, Grouping, Row
from .arguments import Days


class StoredCall(NamedTuple):
    entry: Entry
    charge: Charge
    details: Details
    tally: Tally  # What the budget that was asked about was charged.


class Spend(NamedTuple):
    """A budget and its descendants over the chosen days, or else over its current period."""

    books: Books
    budget: str  # Its key.
    now: Slot
    per: Per | None
    chosen_days: Days | None

    @property
    def days(self) -> Days:
        return self.chosen_days or Days(*days_of(self.now, self.per))

    @property
    def hour(self) -> int | None:
        """None if it covers whole days."""
        return self.now.hour if self.per == "hour" and not self.chosen_days else None

    def total(self) -> Tally:
        if self.chosen_days:
            return sum_of(row.tally for row in self.sums())
        [balance] = self.books.read(
            root_of(self.budget), [(self.budget, self.now.period(self.per))]
        )
        return balance.tally

    def sums(self, by: Collection[str] = (), depth: int | None = 0) -> Iterator[Row]:
        """As `Books.sums`. The names in `by` that a store does not sum by are ignored."""
        groups = [name for name in get_args(Grouping) if name in by]
        root = root_of(self.budget)
        return self.books.sums(
            root, self.budget, *self.days, hour=self.hour, by=groups, depth=depth
        )

    def calls(self) -> Iterator[StoredCall]:
        """The calls and charges that the journal still has, oldest first."""
        for entry in self.books.journal(self.budget, *self.days):
            if self.hour in (None, entry.row_hour) and entry.charge and entry.details:
                yield StoredCall(entry, entry.charge, entry.details, entry.tallies[self.budget])

    def not_itemized(self, total_before: Tally, itemized: Tally) -> Tally:
        """The part of the total whose details are no longer stored."""
        if itemized.calls >= total_before.calls:
            return Tally()
        # A settle or a reset may have come between the two reads. The lower of the totals from
        # before and after the rows were read holds neither what was just added nor just cleared.
        missing = Tally(*map(min, total_before, self.total())).minus(itemized)
        return Tally(*(max(figure, 0) for figure in missing))
