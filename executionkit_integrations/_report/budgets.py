"""A budget as reports see it."""

from typing import NamedTuple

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
