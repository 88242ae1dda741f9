"""The stored calls of some budgets, and what of their spend the journal no longer reaches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._books.books import Books
from .._report.arguments import Days
from .._values.names import root_of
from .._values.usage import Tally
from ..stores._types import Charge, Details, Entry


class StoredCall(NamedTuple):
    entry: Entry
    charge: Charge
    details: Details
    tally: Tally  # What the budget that was asked about was charged.


class Unreached(NamedTuple):
    budget: str
    day: str  # In the budget's time zone.
    model: str


class StoredCalls:
    """Iterates over calls and charges. No budget may be inside another.

    Attributes:
        unreached: Once they have all been read, the spend on these days that none accounts for.
    """

    def __init__(self, books: Books, budgets: Sequence[str], days: Days) -> None:
        self._books = books
        self._budgets = budgets
        self._days = days
        self.unreached: dict[Unreached, Tally] = {}

    def __iter__(self) -> Iterator[StoredCall]:
        for budget in self._budgets:
            # The sums are read first, so that a call that settles meanwhile is not missed in them.
            left = sums_by_day_and_model(self._books, budget, self._days)
            for entry in self._books.journal(budget, *self._days):
                if entry.charge and entry.details:
                    tally, key = entry.tallies[budget], (entry.slot.day, entry.charge.model)
                    left[key] = left[key].minus(tally)
                    yield StoredCall(entry, entry.charge, entry.details, tally)
            for (day, model), tally in left.items():
                if tally.calls > 0:
                    self.unreached[Unreached(budget, day, model)] = tally


def sums_by_day_and_model(
    books: Books, budget: str, days: Days
) -> defaultdict[tuple[str, str], Tally]:
    sums: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)
    for row in books.sums(root_of(budget), budget, *days, hour=None, by=("day", "model"), depth=0):
        sums[row.day, row.model] = sums[row.day, row.model].plus(row.tally)
    return sums


def is_only_charges(model: str, tally: Tally) -> bool:
    """A model that gives no name shares the charges' row."""
    return not (model or tally.llm_calls or tally.embedding_tokens)
