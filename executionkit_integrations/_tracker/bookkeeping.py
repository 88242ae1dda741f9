"""The rules of the books, written once for every store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from .._values.periods import Per, Slot
from .._values.usage import Tally
from ..stores import _base
from ..stores._base import Label, OpenHold, Store


@dataclass(frozen=True, slots=True)
class Balance:
    """One budget's period, as the store has it."""

    tally: Tally = field(default_factory=Tally)  # Only `read` fills in more than its cost.
    reserved: int = 0
    override: int | None = None
    credits: int = 0

    @property
    def spent(self) -> int:
        return self.tally.cost

    def cap_in_force(self, max_cost: int | None) -> int | None:
        """The override or else `max_cost`, plus credits. An override of 0 blocks."""
        if self.override == 0:
            return 0
        cap = max_cost if self.override is None else self.override
        return None if cap is None else cap + self.credits


@dataclass(frozen=True, slots=True)
class Limit:
    """Asks that spent + reserved + `need` be at most the cap in force, if there is one."""

    budget: str
    period: str
    max_cost: int | None
    need: int | None  # It may be negative. None asks nothing, and only reads the balance.
    is_fixed: bool = False  # Whether `max_cost` holds whatever the override and the credits.


@dataclass(frozen=True, slots=True)
class Charge:
    """What one call adds to the budgets of one tree."""

    slot: Slot
    hourly: bool  # Whether its rows keep the hour as well as the day.
    keep_until: int  # When its rows may be dropped, in seconds since the epoch.
    model: str
    step: str
    tallies: Mapping[str, Tally]  # By budget key, ancestors included.
    labels: Mapping[str, Label]  # By budget key. Other budgets keep the label that they have.


@dataclass(frozen=True, slots=True)
class Hold:
    """One call's reservation in the budgets of one tree."""

    id: str
    root: str
    slot: Slot
    amounts: Mapping[str, int]  # By budget key, ancestors included.
    estimate: Callable[[], Charge]  # What to book if the lease ends.


Account = tuple[str, str]  # A budget's key and a period's id.


class Books:
    """Totals and reservations in one store. Every write can be repeated, and counts once."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def reserve(
        self, hold: Hold, limits: Sequence[Limit], lease: float
    ) -> tuple[bool, list[Balance]]:
        """Take the hold if every limit is kept. Also gives each limit's balance without it."""
        ceilings = [
            (each.budget, each.period, 8 * 10**27)
            if each.max_cost is None or each.need is None
            else (each.budget, each.period, each.max_cost - each.need)
            for each in limits
        ]
        amounts = list(hold.amounts.items())
        stored = _base.Hold(hold.id, hold.slot, amounts, lambda: _entry(hold.estimate()))
        taken, found = self.store.reserve(hold.root, stored, ceilings, lease)
        return taken, [Balance(Tally(spent), reserved) for spent, reserved in found]

    def settle(
        self,
        root: str,
        hold_id: str,
        hold: Hold | None,
        charge: Charge | None,
        watch: Sequence[Account],
    ) -> list[Balance]:
        """End a hold and book a charge. Returns the watched balances afterwards.

        Args:
            hold: The hold of this id, if one was ever offered. It may have lapsed since, or
                never have reached the store.
            charge: None only releases.
        """
        spent = self.store.settle(root, hold_id, charge and _entry(charge), watch)
        return [Balance(Tally(each)) for each in spent]

    def read(self, root: str, accounts: Sequence[Account]) -> list[Balance]:
        return [Balance(*each) for each in self.store.read(root, accounts)]

    def renew(self, root: str, hold_ids: Sequence[str], lease: float) -> None:
        self.store.renew(root, hold_ids, lease)

    def holds(self, root: str, budget: str) -> list[OpenHold]:
        return self.store.holds(root, budget)

    def mark_alert(self, root: str, account: Account, name: str, token: str) -> bool:
        """Whether `token` is the first to mark this alert as fired in this account."""
        return self.store.claim(root, account, name, token)

    def unmark_alert(self, root: str, account: Account, name: str) -> None:
        """Let this alert fire again."""
        raise NotImplementedError

    def reset(self, root: str, budget: str, slot: Slot, per: Per | None) -> None:
        """Clear a period's spend, credits and alert marks, in a budget and its descendants."""
        self.store.reset(root, budget, slot, per)

    def override_cap(self, root: str, budget: str, cap: int | None) -> None:
        raise NotImplementedError

    def credit(self, root: str, budget: str, slot: Slot, amount: int, id: str | None) -> None:
        raise NotImplementedError

    def forget(self, root: str, budget: str) -> None:
        raise NotImplementedError


def _entry(charge: Charge) -> _base.Entry:
    tallies, labels = list(charge.tallies.items()), list(charge.labels.items())
    return _base.Entry(
        charge.slot, charge.hourly, charge.keep_until, charge.model, charge.step, tallies, labels
    )
