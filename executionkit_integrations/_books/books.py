"""What the tracker and the reports ask of a store."""

import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice

from .._values.errors import StoreUnavailableError
from .._values.names import is_within, root_of
from .._values.periods import ALL_TIME, FIRST_DAY, LAST_DAY, Per, Slot
from ..stores._contract import Store
from ..stores._types import (
    SETTLED,
    Account,
    Balance,
    Clearing,
    Credit,
    Entry,
    Grouping,
    Label,
    OpenHold,
    Outcome,
    Ranking,
    Row,
    Write,
    is_near,
)
from .clearing import clear, forget_calls, resetting

_READS_AT_ONCE = 500
_WRITES_AT_ONCE = 100
_DAY = 86400
_END_OF_TIME = 2.0**38


class Books:
    """Totals and reservations in one store. `root` is the key of a tree's top budget.

    An open entry whose lease has ended *lapses*: it is no longer reserved, and its estimate is
    booked. The next write does that. Reads never write, and show such an entry as if it had lapsed.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def write_all(self, writes: Sequence[Write]) -> list[Outcome | StoreUnavailableError]:
        """As `Store.write`, but it lapses what is overdue, so no verdict is "overdue"."""
        results = list(self.store.write(writes))
        while held_up := [place for place, each in enumerate(results) if _is_overdue(each)]:
            for root in {writes[place].root for place in held_up}:
                self._lapse_overdue(root)
            again = self.store.write([writes[place] for place in held_up])
            for place, result in zip(held_up, again, strict=True):
                results[place] = result
        return results

    def write(self, write: Write) -> Outcome:
        [result] = self.write_all([write])
        if isinstance(result, StoreUnavailableError):
            raise result
        return result

    def rewrite(self, entries: Sequence[Entry]) -> None:
        """Store entries, such as repriced ones, in batches that live calls can come between."""
        for start in range(0, len(entries), _WRITES_AT_ONCE):
            batch = entries[start : start + _WRITES_AT_ONCE]
            for result in self.write_all([Write(entry.root, entry) for entry in batch]):
                if isinstance(result, StoreUnavailableError):
                    raise result

    def renew(self, root: str, entry_ids: Sequence[str], lease: float) -> None:
        self.store.renew(root, entry_ids, lease)

    def mark_alert(self, root: str, account: Account, name: str, token: str) -> bool:
        """Whether `token` is the first to mark this alert as fired in this account."""
        return self.store.mark(root, account, name, token)

    def read(self, root: str, accounts: Sequence[Account]) -> list[Balance]:
        balances, overdue = self.store.read(root, accounts)
        for entry in map(Entry.lapsed, overdue):
            for place, (budget, period) in enumerate(accounts):
                if period in entry.slot.periods:
                    balances[place] = _with_lapse(balances[place], budget, entry)
        return balances

    def holds(self, root: str, budget: str) -> list[OpenHold]:
        """The running calls in a budget, named by their estimates' model and step."""
        found = []
        for entry in self.store.holds(root, "live"):
            if budget in entry.amounts:
                estimate = entry.lapsed().charge
                model, step = (estimate.model, estimate.step) if estimate else ("", "")
                found.append(OpenHold(model, step, entry.amounts[budget]))
        return found

    def journal(
        self,
        budget: str,
        first_day: str = FIRST_DAY,
        last_day: str = LAST_DAY,
        *,
        run_id: str | None = None,
    ) -> Iterator[Entry]:
        """The calls and charges that count in a budget on these local days, oldest first.

        Each has a charge with details. One that is overdue shows once a write has lapsed it.
        """
        # No time zone is more than a day from UTC.
        since = 0.0 if first_day == FIRST_DAY else _midnight_of(first_day) - _DAY
        until = _END_OF_TIME if last_day == LAST_DAY else _midnight_of(last_day) + 2 * _DAY
        entries = self.store.journal(root_of(budget), budget, since, until, run_id)
        return (entry for entry in entries if first_day <= entry.slot.day <= last_day)

    def sums(
        self,
        root: str,
        budget: str,
        first_day: str,
        last_day: str,
        *,
        hour: int | None,
        by: Collection[Grouping],
        depth: int | None,
    ) -> Iterator[Row]:
        """What `Store.sums` gives, with the estimates of overdue entries, and no row of zeros."""
        stored = self.store.sums(root, budget, first_day, last_day, hour=hour, by=by, depth=depth)
        yield from (row for row in stored if any(row.tally))
        # These are read last, so that an entry that lapses meanwhile cannot show twice.
        for entry in map(Entry.lapsed, self.store.holds(root, "overdue")):
            estimate, day = entry.charge, entry.slot.day
            if estimate and first_day <= day <= last_day and hour in (None, entry.row_hour):
                for key, tally in estimate.tallies.items():
                    if is_near(key, budget, depth) and any(tally):
                        yield Row(key, day, estimate.model, estimate.step, tally).grouped(by)

    def ranking(self, budget: str, period: str, count: int) -> Ranking | None:
        """None while an entry is overdue, as only `sums` can show its estimate."""
        root = root_of(budget)
        if self.store.holds(root, "overdue"):
            return None
        return self.store.ranking(root, budget, period, count)

    def budgets(self, under: str | None = None) -> Iterator[tuple[str, Label | None]]:
        """Each budget with a label, a total, an override or credits, in one subtree or in all."""
        for top in self.store.roots() if under is None else [under]:
            root = root_of(top)
            overdue = self.store.holds(root, "overdue")
            unlisted = {key for hold in overdue for key in hold.amounts if is_within(key, top)}
            stored = self.store.budgets(root, top)
            while page := dict(islice(stored, _READS_AT_ONCE)):
                unlisted.difference_update(page)
                yield from self._in_use(root, page)
            yield from self._in_use(root, dict.fromkeys(unlisted))

    def exists(self, budget: str) -> bool:
        """Whether this budget, or one below it, has been used."""
        return next(self.budgets(budget), None) is not None

    def override_cap(self, root: str, budget: str, cap: int | None) -> None:
        self.store.override(root, budget, cap)

    def credit(self, root: str, budget: str, slot: Slot, amount: int, id: str | None) -> bool:
        """Raise a budget's cap in the slot's periods. False if this `id` had already counted."""
        # A digest has one length and one alphabet, whatever text the user gave.
        receipt = id and hashlib.sha256(id.encode(errors="surrogatepass")).hexdigest()
        credit = Credit(budget, amount, receipt)
        entry = Entry(os.urandom(12).hex(), root, slot, {}, SETTLED, credit=credit)
        return self.write(Write(root, entry)).verdict == "done"

    def reset(self, root: str, budget: str, slot: Slot, per: Per | None) -> None:
        """Clear a period's spend and credits, and all alert marks, in a budget and below it.

        Ancestors keep their totals, and open entries stay.
        """
        self._lapse_overdue(root)
        clear(self.store, root, budget, resetting(slot, per))

    def forget(self, root: str, budget: str) -> None:
        """Remove a budget and its descendants. Ancestors keep their totals; open entries stay."""
        self._lapse_overdue(root)
        forget_calls(self.store, root, budget)
        clear(self.store, root, budget, Clearing(forgets=True))

    def _lapse_overdue(self, root: str) -> None:
        self.rewrite([entry.lapsed() for entry in self.store.holds(root, "overdue")])

    def _in_use(
        self, root: str, labels: dict[str, Label | None]
    ) -> Iterator[tuple[str, Label | None]]:
        unlabelled = [key for key, label in labels.items() if label is None]
        balances = self.read(root, [(key, ALL_TIME) for key in unlabelled]) if unlabelled else []
        unused = {
            key
            for key, balance in zip(unlabelled, balances, strict=True)
            if balance._replace(reserved=0) == Balance()
        }
        return ((key, label) for key, label in labels.items() if key not in unused)


def _is_overdue(result: Outcome | StoreUnavailableError) -> bool:
    return isinstance(result, Outcome) and result.verdict == "overdue"


def _with_lapse(balance: Balance, budget: str, lapsed: Entry) -> Balance:
    share = lapsed.tallies.get(budget)
    return balance._replace(
        tally=balance.tally.plus(share) if share else balance.tally,
        reserved=balance.reserved - lapsed.amounts.get(budget, 0),
    )


def _midnight_of(day: str) -> float:
    return datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp()
