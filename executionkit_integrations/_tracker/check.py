"""One cap, what a call asks of it, and what was found under it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from .._values.errors import BudgetExceededError
from .._values.money import format_amount, to_float
from .._values.periods import Slot
from .._values.usage import Tally
from .._values.warn import WarnOnce
from ..stores._types import Balance, Limit
from .budget import Budget

Stop = Literal["at_limit", "next_call", "before_limit", "never"]

_CAP_ID = "_cap_id"


class Payer:
    """Whoever spends in a budget, and when they stop: a handler's meter, or a direct charge."""

    def __init__(self, budget: Budget, stop: Stop = "at_limit") -> None:
        self.budget = budget
        self.stop = stop
        self.is_strict = stop == "before_limit"
        self.is_observer = stop == "never"
        self.ceiling: int | None = None  # A handler's own `max_cost`, on top of the budget's.
        self.warn = WarnOnce()

    def is_stopped_by(self, error: BudgetExceededError) -> bool:
        """Whether the error comes from one of the caps that this payer keeps."""
        if _CAP_ID not in vars(error):
            return False
        budget_id, ceiling = vars(error)[_CAP_ID]
        is_on_the_way_up = any(budget.id == budget_id for budget in self.budget.upwards())
        return is_on_the_way_up and ceiling in (None, self.ceiling) and not self.is_observer


@dataclass(slots=True)
class Check:
    """One payer's view of one cap, in one period.

    Attributes:
        payer: Who keeps this cap, by their own `stop`.
        priced_by: The payer at whose rates the budget is charged. With several handlers on one
            budget, that is the innermost.
        max_cost: The cap as the code set it. `cap` is the one in force.
        is_ceiling: Whether it is the payer's own, which no override or credit changes.
        need: The room that a call requires. None if it requires none.
        unneeded: What idle calls have reserved beyond the cost that they are counted at.
        balance: What the store last said.
    """

    budget: Budget
    payer: Payer
    priced_by: Payer
    slot: Slot
    max_cost: int | None
    is_ceiling: bool = False
    need: int | None = None
    unneeded: int = 0
    balance: Balance = field(default_factory=Balance)

    @property
    def cap(self) -> int | None:
        return self.max_cost if self.is_ceiling else self.balance.cap_in_force(self.max_cost)

    @property
    def left(self) -> int:
        """What is not spent, of a cap that exists."""
        return (self.cap or 0) - self.balance.spent

    @property
    def room(self) -> int:
        """What is neither spent nor needed by open calls, of a cap that exists."""
        return self.left - self.balance.reserved + self.unneeded

    @property
    def is_reached(self) -> bool:
        cap = self.cap
        return cap is not None and self.balance.spent >= cap

    @property
    def lacks(self) -> int:
        """How much more room the call would need."""
        if self.cap is None or self.need is None:
            return 0
        return max(0, self.need - self.room)

    def after(self, tally: Tally) -> "Check":
        """This cap as it will stand once that much more is spent."""
        return replace(self, balance=self.balance._replace(tally=self.balance.tally.plus(tally)))

    def limit(self) -> Limit:
        """The same question, for the store to answer atomically."""
        key, period = self.budget.account(self.slot)
        need = None if self.need is None else self.need - self.unneeded
        return Limit(key, period, self.max_cost, need, self.is_ceiling)

    def renews_at(self) -> datetime | None:
        """When this cap stops refusing by itself. None if a new period would have no room."""
        without_credits = replace(self, balance=Balance(override=self.balance.override))
        if without_credits.cap is not None and without_credits.cap < (self.need or 1):
            return None
        return self.budget.resets_at(self.slot)

    def exceeded(self, message: str, others: Sequence["Check"] = ()) -> BudgetExceededError:
        """The error whose message goes on from the budget's name.

        Args:
            others: More caps that refuse the call. It cannot go until all of them have renewed.
        """
        moments = [each.renews_at() for each in (self, *others)]
        resets_at = None if None in moments else max(filter(None, moments))
        if resets_at and resets_at == moments[0]:
            message += f" It renews at {resets_at.isoformat(' ', 'minutes')}."
        elif moments[0]:
            when = f"renews at {resets_at.isoformat(' ', 'minutes')}" if resets_at else "stays so"
            message += f" Another cap is spent too, and {when}."
        error = BudgetExceededError(
            f"{self.budget.title()} {message}",
            budget=self.budget.name,
            max_cost=to_float(self.cap or 0),
            spent=to_float(self.balance.spent),
            resets_at=resets_at,
        )
        vars(error)[_CAP_ID] = (self.budget.id, self.max_cost if self.is_ceiling else None)
        return error

    def how_to_raise(self) -> str:
        if self.balance.override is not None and not self.is_ceiling:
            return "raise the cap that override_cap set"
        return "raise max_cost"


def cap_reached(
    reached: Sequence[Check], outcome: str, others: Sequence[Check] = ()
) -> BudgetExceededError:
    """The error for caps that are reached. It names the tightest."""
    check = min(reached, key=lambda each: each.left)
    spent, cap = format_amount(check.balance.spent), format_amount(check.cap or 0)
    fix = check.how_to_raise().capitalize()
    message = f"has spent {spent} of max_cost={cap}. {outcome} {fix} to go on."
    return check.exceeded(message, [*reached, *others])
