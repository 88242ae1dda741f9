"""A budget as the command line sees it: from the store alone, without the code that set it up."""

from dataclasses import dataclass
from datetime import datetime
from functools import cache

from .._report.budgets import CurrentPeriod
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
        calendar = _calendar_of(self.label)
        return calendar.projected(self.balance.spent, calendar.now(), self.label.per)


def current_period(key: str, label: Label) -> CurrentPeriod:
    return CurrentPeriod(key, _calendar_of(label).now(), label.per)


def _calendar_of(label: Label) -> Calendar:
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
