"""A budget as the command line sees it: from the store alone, without the code that set it up."""

from dataclasses import dataclass
from datetime import datetime
from functools import cache

from .._books.books import Books
from .._report.arguments import CurrentPeriod
from .._values.names import parent_of
from .._values.periods import Calendar, calendar_for
from ..stores._types import Balance, Label

NO_LABEL = Label(None, None, "UTC")


@dataclass(frozen=True, slots=True)
class Node:
    """One budget's figures, its descendants included."""

    key: str
    label: Label
    balance: Balance
    is_rest: bool = False  # Whether it stands for all the children that `--top` left out.

    @property
    def period(self) -> str:
        """The current period, in words."""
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


def label_of(books: Books, key: str) -> Label:
    """A budget with no label has no cap or period on record, and is in its parent's time zone."""
    # Budgets are listed in the order of their keys, so this one comes before its descendants.
    first_key, label = next(books.budgets(key), (key, None))
    if label and first_key == key:
        return label
    parent = parent_of(key)
    return NO_LABEL._replace(timezone=label_of(books, parent).timezone) if parent else NO_LABEL


def current_period(key: str, label: Label) -> CurrentPeriod:
    return CurrentPeriod(key, calendar_of(label).now(), label.per)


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
