"""A budget as reports see it: its path and its current period."""

from typing import NamedTuple

from .._values.names import names_of
from .._values.periods import Per, Slot
from ..stores._types import Account


class CurrentPeriod(NamedTuple):
    """The period that one budget is in now."""

    budget: str  # Its key.
    slot: Slot
    per: Per | None

    @property
    def account(self) -> Account:
        return self.budget, self.slot.period(self.per)


def path_of(key: str) -> str:
    """A budget's names joined by "/". One that holds a slash or a quote is quoted, as in CSV."""
    return "/".join(
        '"' + name.replace('"', '""') + '"' if "/" in name or '"' in name else name
        for name in names_of(key)
    )
