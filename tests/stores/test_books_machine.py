"""The books of each store beside a plain model, through random histories."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from executionkit_integrations._values.names import is_within
from executionkit_integrations._values.periods import KINDS, Slot, days_of
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._types import Balance, Label, Limit, OpenHold, Row, Write
from tests.stores.books import (
    ALIVE,
    ENDED,
    EVERY_FIELD,
    books_at,
    charge,
    entry_for,
    hold_for,
    id_of,
    rows,
    slot_at,
)

# Two hours of a Friday, then a new month in the same week, then a new week.
SLOTS = [slot_at(f"2025-{when}:00") for when in ("02-28T09", "02-28T10", "03-01T00", "03-03T00")]
PERIODS = sorted({period for slot in SLOTS for period in slot.periods})
PATHS = ["", "/b", "/b/c", "/b-"]

calls = st.sampled_from("pqrstu")
paths = st.sampled_from(PATHS)
slots = st.sampled_from(SLOTS)
pers = st.sampled_from(KINDS)
models = st.sampled_from(["m", "n"])
amounts = st.sampled_from([0, 1, 7, 10**15 - 1, 10**15, 2**63, 10**27 - 3])
roots = (f"tree{number}" for number in itertools.count())


class Booked(NamedTuple):
    budget: str
    slot: Slot
    model: str
    tally: Tally
    call: str
    is_listed: bool = True


class Machine(RuleBasedStateMachine):
    """The model is a list of what was booked. Every total is worked out from it afresh."""

    def __init__(self, books):
        super().__init__()
        self.books, self.root = books, next(roots)
        # Redis drops a tree that a forget leaves with no budget, as it does a forgotten root.
        books.write(Write(self.root, None, labels={self.root: Label(None, None, "UTC")}))
        self.booked = []
        self.offered, self.open, self.lapsed, self.ended = {}, {}, set(), set()
        self.marks, self.overrides, self.receipts = {}, {}, set()
        self.settled = {}  # By call: its budget and its latest entry.
        self.counted_in = {}  # By call: the innermost budget that it was last booked in.
        self.credits = []  # Each is a budget, a slot and an amount.
        self.now = SLOTS[0]  # That of the latest credit or reset. Calls may be from any time.

    def book(self, call, entry):
        self.counted_in[call] = max(entry.tallies, default="")
        for key, tally in entry.tallies.items():
            self.booked.append(Booked(key, entry.slot, entry.charge.model, tally, call))

    def lapse(self, call):
        self.book(call, self.open.pop(call).lapsed())
        self.lapsed.add(call)

    def balance(self, budget, period):
        total = Tally()
        for each in self.booked:
            if each.budget == budget and period in each.slot.periods:
                total = total.plus(each.tally)
        holds = [hold for hold in self.open.values() if period in hold.slot.periods]
        reserved = sum(hold.amounts.get(budget, 0) for hold in holds)
        credits = sum(
            amount for key, slot, amount in self.credits if key == budget and period in slot.periods
        )
        credits = 0 if self.has_ended(period) else credits
        return Balance(total, reserved, self.overrides.get(budget), credits)

    def has_ended(self, period):
        return not any(period in slot.periods for slot in SLOTS if slot >= self.now)

    def with_live_credits(self, balances, accounts):
        """Nothing reads the credits of a period that has ended, so a reset may leave them."""
        return [
            balance._replace(credits=0) if self.has_ended(period) else balance
            for balance, (_, period) in zip(balances, accounts, strict=True)
        ]

    def assert_same_money(self, found, accounts):
        found = self.with_live_credits(found, accounts)

        def money(balance):
            return balance.spent, balance.reserved, balance.override, balance.credits

        assert [money(each) for each in found] == [money(self.balance(*each)) for each in accounts]

    @rule(
        call=calls,
        path=paths,
        slot=slots,
        amount=amounts,
        share=st.sampled_from([None, 0.5, 1]),
        period=st.sampled_from(PERIODS),
        max_cost=st.none() | amounts,
        is_ceiling=st.booleans(),
        room=st.sampled_from([0, -1, 10**27]),
        lease=st.sampled_from([ALIVE, ENDED]),
    )
    def reserve(self, call, path, slot, amount, share, period, max_cost, is_ceiling, room, lease):
        budget = self.root + path
        period = "all" if self.has_ended(period) else period
        expected = share and amount // int(1 / share)
        hold = hold_for(call, budget, amount, expected=expected, slot=slot, hourly=True)
        before = self.balance(budget, period)
        cap = max_cost
        if not is_ceiling:
            cap = self.overrides.get(budget, max_cost)
            if cap is not None and before.override != 0:
                cap += before.credits
        need = (cap or 0) - before.spent - before.reserved - room
        fits = cap is None or room >= 0
        known = call in {*self.open, *self.lapsed, *self.ended}

        limit = Limit(budget, period, max_cost, need, is_ceiling)
        verdict, found = self.books.write(Write(self.root, hold, [limit], lease))
        assert (verdict == "done") == (known or fits)
        self.assert_same_money(found, [(budget, period)])
        if not known:
            self.offered[call] = budget, hold
        if fits and not known:
            self.open[call] = hold
            if lease == ENDED:
                self.lapse(call)

    @rule(call=calls, path=paths, slot=slots, model=models, cost=st.none() | amounts)
    def settle(self, call, path, slot, model, cost):
        """If the call has lapsed, this is the late correction of an outcome that nobody saw."""
        budget, hold = self.offered.get(call, (self.root + path, None))
        tally = None if cost is None else Tally(cost, cost // 3, *range(1, 10))
        slot = hold.slot if hold else slot
        entry = entry_for(call, budget, tally, hold=hold, slot=slot, model=model, hourly=True)
        if call not in self.ended:
            self.ended.add(call)
            self.open.pop(call, None)
            self.booked = [each for each in self.booked if each.call != call]
            self.book(call, entry)
            if tally:
                self.settled[call] = budget, entry
        watch = [(budget, slot.day), (self.root, "all")]
        write = Write(self.root, entry, [Limit(*each, None, None) for each in watch])
        self.assert_same_money(self.books.write(write).balances, watch)

    @rule(call=calls, cost=amounts)
    def correct(self, call, cost):
        """It changes the shares that are left, and brings back none that was erased."""
        if call not in self.settled:
            return
        budget, earlier = self.settled[call]
        tally, model = Tally(cost, 0, *range(2, 11)), earlier.charge.model
        entry = earlier.corrected(
            charge(budget, tally, slot=earlier.slot, model=model, hourly=True)
        )
        self.books.rewrite([entry, earlier, entry])
        self.settled[call] = budget, entry
        self.booked = [
            each._replace(tally=tally) if each.call == call else each for each in self.booked
        ]

    @rule(call=calls, lease=st.sampled_from([ALIVE, ENDED]))
    def renew(self, call, lease):
        self.books.renew(self.root, [id_of(call, self.root)], lease)
        if call in self.open and lease == ENDED:
            self.lapse(call)

    @rule(path=paths, period=st.sampled_from(SLOTS[0].periods[::3]), token=calls)
    def mark_alert(self, path, period, token):
        account = (self.root + path, period)
        first = self.marks.setdefault(account, token)
        assert self.books.mark_alert(self.root, account, "alert", token) == (first == token)

    @rule(path=paths, cap=st.none() | amounts)
    def override_cap(self, path, cap):
        self.books.override_cap(self.root, self.root + path, cap)
        self.overrides.pop(self.root + path, None)
        if cap is not None:
            self.overrides[self.root + path] = cap

    @rule(path=paths, slot=slots, amount=amounts, receipt=st.sampled_from([None, "x", "y"]))
    def credit(self, path, slot, amount, receipt):
        budget = self.root + path
        slot = self.now = max(slot, self.now)
        counts = receipt is None or (budget, receipt) not in self.receipts
        assert self.books.credit(self.root, budget, slot, amount, receipt) == counts
        self.receipts.add((budget, receipt))
        self.credits.append((budget, slot, amount * counts))

    @rule(path=paths, slot=slots, per=pers)
    def reset(self, path, slot, per):
        budget = self.root + path
        slot = self.now = max(slot, self.now)
        self.books.reset(self.root, budget, slot, per)
        self.clear(budget, slot, per)

    # Forgetting a root also forgets which calls have ended, so it has a test of its own.
    @rule(path=st.sampled_from(PATHS[1:]))
    def forget(self, path):
        budget = self.root + path
        self.books.forget(self.root, budget)
        gone = {call for call, key in self.counted_in.items() if is_within(key, budget)}
        self.booked = [
            each._replace(is_listed=False) if each.call in gone else each for each in self.booked
        ]
        self.clear(budget, SLOTS[0], None)
        self.overrides = {k: cap for k, cap in self.overrides.items() if not is_within(k, budget)}
        self.receipts = {each for each in self.receipts if not is_within(each[0], budget)}
        assert not self.books.exists(budget)

    def clear(self, top, slot, per):
        period = slot.periods[KINDS.index(per)]
        self.booked = [
            each
            for each in self.booked
            if not (is_within(each.budget, top) and period in each.slot.periods)
        ]
        self.marks = {key: who for key, who in self.marks.items() if not is_within(key[0], top)}
        self.credits = [
            (budget, credited, amount)
            for budget, credited, amount in self.credits
            if not (is_within(budget, top) and period in credited.periods)
        ]

    @rule(
        path=paths,
        slot=slots,
        per=pers,
        by=st.sets(st.sampled_from(EVERY_FIELD)),
        depth=st.sampled_from([0, 1, None]),
    )
    def sum_some_rows(self, path, slot, per, by, depth):
        top, period = self.root + path, slot.periods[KINDS.index(per)]
        hour = slot.hour if per == "hour" else None
        wanted = [
            each
            for each in self.booked
            if period in each.slot.periods
            and is_within(each.budget, top)
            and (depth is None or each.budget.removeprefix(top).count("/") <= depth)
        ]
        found = rows(self.books, top, *days_of(slot, per), hour=hour, by=by, depth=depth)
        assert found == summed(wanted, by)

    @invariant()
    def the_books_agree(self):
        accounts = [(self.root + path, period) for path in PATHS for period in PERIODS]
        found = self.with_live_credits(self.books.read(self.root, accounts), accounts)
        assert found == [self.balance(*each) for each in accounts]
        assert rows(self.books, self.root, depth=None) == summed(self.booked, EVERY_FIELD)
        assert sorted(self.books.holds(self.root, self.root)) == sorted(
            OpenHold(*(("m", "s") if hold.estimate else ("", "")), hold.amounts[self.root])
            for hold in self.open.values()
        )

    @rule(path=paths)
    def read_the_journal(self, path):
        """It has all that counts in the budget, but for what `forget` has taken out."""
        if self.books.store.identity.startswith("redis"):
            return
        budget = self.root + path
        self.books.write(Write(self.root, None))  # This lapses what is overdue.
        found = [(entry.id, entry.tallies[budget]) for entry in self.books.journal(budget)]
        listed = [each for each in self.booked if each.budget == budget and each.is_listed]
        listed.sort(key=lambda each: (each.slot.hour, each.call))
        assert found == [(id_of(each.call, budget), each.tally) for each in listed]


def summed(booked, by):
    sums = defaultdict(Tally)
    for each in booked:
        fields = {"day": each.slot.day, "model": each.model, "step": "s"}
        group = (each.budget, *(fields[name] if name in by else "" for name in EVERY_FIELD))
        sums[group] = sums[group].plus(each.tally)
    return sorted(Row(*group, tally) for group, tally in sums.items())


@pytest.mark.parametrize("histories", [4, pytest.param(40, marks=pytest.mark.matrix)])
def test_the_books_follow_the_model(store_url, books, histories):
    # Shrinking a failure would outlast the test's time limit, and so hide it.
    run_state_machine_as_test(
        lambda: Machine(books if store_url else books_at(None)),
        settings=settings(max_examples=histories, stateful_step_count=50, phases=[Phase.generate]),
    )
