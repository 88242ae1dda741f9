"""Budgets as the command line sees them: from the store alone, without the code that made them."""

import csv
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from itertools import islice
from typing import NamedTuple

from .._books.books import Books
from .._report.arguments import Days
from .._report.spend import Spend
from .._values.names import MAX_DEPTH, budget_key, is_within, names_of, parent_of, path_of, root_of
from .._values.periods import Calendar, calendar_for
from ..stores._types import Balance, Label, is_near

NO_LABEL = Label(None, None, "UTC")

_READ_AT_ONCE = 500


class Budget(NamedTuple):
    """One budget's figures for its current period, its descendants included."""

    key: str
    label: Label
    balance: Balance
    is_rest: bool = False  # Whether it stands for all the children that `--top` left out.

    @property
    def period(self) -> str:
        """In words."""
        per = self.label.per
        if per is None:
            return "all time"
        return "today" if per == "day" else f"this {per}"

    @property
    def cap(self) -> int | None:
        return self.balance.cap_in_force(self.label.max_cost)

    @property
    def projected(self) -> int | None:
        calendar = calendar_of(self.label)
        return calendar.projected(self.balance.spent, calendar.now(), self.label.per)

    def spend(self, books: Books, days: Days | None) -> Spend:
        return Spend(books, self.key, calendar_of(self.label).now(), self.label.per, days)


def read_budget(books: Books, key: str) -> Budget:
    """It need not be in use yet."""
    [budget] = _with_balances(books, {key: _label_of(books, key)})
    return budget


def read_budgets(books: Books, top: str | None, depth: int | None = 0) -> list[Budget]:
    """This budget, or else every top budget, and `depth` levels below. None is all levels."""
    if top and not books.exists(top):
        raise ValueError(
            f"The store has no budget {path_of(top)}. Give its names from the top down, "
            "as in --budget acme alice."
        )
    budgets: list[Budget] = []
    for first in [top] if top else books.store.roots():
        labels = {top: _label_of(books, top)} if top else {}
        # A budget is listed before its descendants, so at depth 0 the first entry is enough.
        for key, label in islice(books.budgets(first), 1 if depth == 0 else None):
            if label:
                labels[key] = label
            # A budget can be given a cap before anything is stored for its ancestors.
            while is_within(key, first):
                labels.setdefault(key, NO_LABEL)
                key = parent_of(key)
        near = {key: label for key, label in labels.items() if is_near(key, first, depth)}
        budgets += _with_balances(books, near)
    return budgets


def key_meant_by(books: Books, key: str) -> str:
    """One name that no top budget has may be a path, as reports print it."""
    name, *below = names_of(key)
    if below or "/" not in name or not name.isprintable() or books.exists(key):
        return key
    [names] = csv.reader([name], delimiter="/")
    is_path = all(names) and len(names) <= MAX_DEPTH and books.exists(budget_key(None, names[0]))
    return "/".join(budget_key(None, each) for each in names) if is_path else key


def calendar_of(label: Label) -> Calendar:
    """In UTC, if the label's time zone is not known here."""
    return calendar_named(label.timezone) or calendar_for("UTC")


@cache
def calendar_named(zone: str) -> Calendar | None:
    """None if the zone is not known here."""
    try:
        if zone.startswith(("UTC+", "UTC-")):  # This is how Python names a fixed offset.
            return calendar_for(datetime.strptime(zone, "UTC%z").tzinfo)
        return calendar_for(zone)
    except ValueError:
        return None


def _label_of(books: Books, key: str) -> Label:
    """A budget with no label has no cap or period on record, and is in its parent's time zone."""
    first_key, label = next(books.budgets(key), (key, None))
    if label and first_key == key:
        return label
    parent = parent_of(key)
    return NO_LABEL._replace(timezone=_label_of(books, parent).timezone) if parent else NO_LABEL


def _with_balances(books: Books, labels: dict[str, Label]) -> Iterator[Budget]:
    """They are all of one tree, and are read in pages that live calls can come between."""
    unread = iter(labels.items())
    while page := dict(islice(unread, _READ_AT_ONCE)):
        accounts = [(key, calendar_of(each).now().period(each.per)) for key, each in page.items()]
        balances = books.read(root_of(accounts[0][0]), accounts)
        yield from map(Budget, page, page.values(), balances)
