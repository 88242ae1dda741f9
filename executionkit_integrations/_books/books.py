"""What the tracker and the reports ask of a store."""

import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice

from .._values import periods
from .._values.errors import StoreUnavailableError
from .._values.names import MAX_DEPTH, is_within, root_of
from .._values.periods import ALL_TIME, FIRST_DAY, LAST_DAY, Per, Slot, slot_of
from .._values.usage import sum_of
from ..stores._contract import Store
from ..stores._format import keep_until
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
    Selection,
    Write,
    subtree,
)
from .clearing import clear, resetting, stored_budgets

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
        """The rows of these days, inclusive, summed by budget and by `by`, in any order.

        A group may come in several parts. Overdue entries show as their estimates.

        Args:
            hour: Only the rows of this hour, or None for all.
            depth: How many levels of descendants to give too. 0 is none, and None is all.
        """
        deepest = budget.count("/") + (MAX_DEPTH if depth is None else min(depth, MAX_DEPTH))
        own, others = (
            Selection(keys, deepest, first_day, last_day, hour, by) for keys in subtree(budget)
        )
        yield from (row for row in self.store.sums(root, own) if any(row.tally))
        if depth != 0:
            yield from (row for row in self._sums_below(root, own, others) if any(row.tally))
        # These are read last, so that an entry that lapses meanwhile cannot show twice.
        for entry in map(Entry.lapsed, self.store.holds(root, "overdue")):
            estimate, day = entry.charge, entry.slot.day
            if estimate and own.has_time(day, entry.row_hour):
                for key, tally in estimate.tallies.items():
                    if any(tally) and (key == budget or others.has_budget(key)):
                        yield Row(key, day, estimate.model, estimate.step, tally).grouped(by)

    def ranking(self, budget: str, period: str, count: int) -> Ranking | None:
        """The dearest come by falling cost, and then by key.

        It is None while an entry is overdue, as only `sums` can show its estimate.
        """
        root = root_of(budget)
        if self.store.holds(root, "overdue"):
            return None
        pages = list(self.store.ranking(root, budget, period, count))
        candidates = [child for page in pages for child in page.dearest]
        return Ranking(
            dearest=sorted(candidates, key=lambda child: (-child[1].cost, child[0]))[:count],
            children=sum(page.children for page in pages),
            total=sum_of(page.total for page in pages),
            is_flat=all(page.is_flat for page in pages),
        )

    def budgets(self, under: str | None = None) -> Iterator[tuple[str, Label | None]]:
        """Each budget with a label, a total, an override or credits, in one subtree or in all."""
        for top in self.store.roots() if under is None else [under]:
            root = root_of(top)
            overdue = self.store.holds(root, "overdue")
            unlisted = {key for hold in overdue for key in hold.amounts if is_within(key, top)}
            stored = stored_budgets(self.store, top)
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
        clear(self.store, budget, resetting(slot, per))

    def forget(self, root: str, budget: str) -> None:
        """Remove a budget and its descendants. Ancestors keep their totals; open entries stay."""
        self._lapse_overdue(root)
        clear(self.store, budget, Clearing(forgets=True))

    def _lapse_overdue(self, root: str) -> None:
        self.rewrite([entry.lapsed() for entry in self.store.holds(root, "overdue")])

    def _sums_below(self, root: str, own: Selection, others: Selection) -> Iterator[Row]:
        """Where one total for each budget says the same, reading it is far quicker than summing."""
        period = not own.by and own.hour is None and self._period_like(root, own)
        if not period:
            return self.store.sums(root, others)
        totals = self.store.totals(root, others.keys, period)
        return (Row(key, "", "", "", tally) for key, tally in totals if others.has_budget(key))

    def _period_like(self, root: str, own: Selection) -> str | None:
        """A period in which one budget's total is the sum of its selected rows, if there is one.

        A budget counts every call of its descendants, so the same then holds for each of them.
        """
        for _ in range(3):  # A call may end between the two reads.
            rows = list(self.store.sums(root, own._replace(by=["day"])))
            if not rows:
                break
            period = _shortest_kept_period([row.day for row in rows])
            [balance], _overdue = self.store.read(root, [(own.keys.first, period)])
            if balance.tally == sum_of(row.tally for row in rows):
                return period
        return None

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


def _shortest_kept_period(days: Collection[str]) -> str:
    """Of those that have all these days. Expiry may have taken a part of any other's totals."""
    first, last = slot_of(min(days), 0), slot_of(max(days), 0)
    for per in ("day", "week", "month"):
        period = first.period(per)
        if period == last.period(per) and (keep_until(period) or 0) > periods.wall_clock():
            return period
    return ALL_TIME


def _midnight_of(day: str) -> float:
    return datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp()
