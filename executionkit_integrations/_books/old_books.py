"""`Books` over a store that is not on the new contract yet."""

from collections.abc import Sequence

from .._values.names import is_within
from .._values.periods import Per, Slot
from .._values.usage import Tally
from ..stores import _base
from ..stores._base import OpenHold, Store
from ..stores._types import Account, Balance, Charge, Hold, Limit, Row, is_near


class OldBooks:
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

    def sums(self, root, budget, first_day, last_day, *, hour, by, depth):
        for row in self.store.rows(root, budget, first_day, last_day, descendants=depth != 0):
            if is_near(row.budget, budget, depth) and hour in (None, row.hour):
                yield Row(row.budget, row.day, row.model, row.step, row.tally).grouped(by)

    def budgets(self, under=None):
        return (each for each in self.store.budgets() if not under or is_within(each[0], under))

    def exists(self, budget):
        return next(self.budgets(budget), None) is not None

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
