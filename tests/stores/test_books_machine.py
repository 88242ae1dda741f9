"""The books of each store beside a plain model, through random histories."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from executionkit_integrations._values.names import is_within
from executionkit_integrations._values.periods import KINDS, Slot, days_of
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._types import Balance, Limit, OpenHold, Row
from tests.stores.books import ALIVE, ENDED, EVERY_FIELD, books_at, charge, hold_for, rows, slot_at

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
    estimate_of: str | None  # The call whose hold lapsed.


class Machine(RuleBasedStateMachine):
    """The model is a list of what was booked. Every total is worked out from it afresh."""

    def __init__(self, books):
        super().__init__()
        self.books, self.root = books, next(roots)
        self.booked = []
        self.offered, self.open, self.lapsed, self.ended = {}, {}, set(), set()
        self.marks, self.overrides, self.receipts = {}, {}, set()
        self.credits = defaultdict(int)

    def book(self, booking, estimate_of=None):
        for key, tally in booking.tallies.items():
            self.booked.append(Booked(key, booking.slot, booking.model, tally, estimate_of))

    def lapse(self, call):
        self.book(self.open.pop(call).estimate(), call)
        self.lapsed.add(call)

    def balance(self, budget, period):
        total = Tally()
        for each in self.booked:
            if each.budget == budget and period in each.slot.periods:
                total = total.plus(each.tally)
        holds = [hold for hold in self.open.values() if period in hold.slot.periods]
        reserved = sum(hold.amounts.get(budget, 0) for hold in holds)
        credits = self.credits.get((budget, period), 0)
        return Balance(total, reserved, self.overrides.get(budget), credits)

    def assert_same_money(self, found, accounts):
        def money(balance):
            return balance.spent, balance.reserved, balance.override, balance.credits

        assert [money(each) for each in found] == [money(self.balance(*each)) for each in accounts]

    @rule(
        call=calls,
        path=paths,
        slot=slots,
        amount=amounts,
        at_worst=st.booleans(),
        period=st.sampled_from(PERIODS),
        max_cost=st.none() | amounts,
        is_ceiling=st.booleans(),
        room=st.sampled_from([0, -1, 10**27]),
        lease=st.sampled_from([ALIVE, ENDED]),
    )
    def reserve(
        self, call, path, slot, amount, at_worst, period, max_cost, is_ceiling, room, lease
    ):
        budget = self.root + path
        expected = amount if at_worst else amount // 2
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
        taken, found = self.books.reserve(hold, [limit], lease)
        assert taken == (known or fits)
        self.assert_same_money(found, [(budget, period)])
        if not known:
            self.offered[call] = hold
        if fits and not known:
            self.open[call] = hold
            if lease == ENDED:
                self.lapse(call)

    @rule(call=calls, path=paths, slot=slots, model=models, cost=st.none() | amounts)
    def settle(self, call, path, slot, model, cost):
        """If the call has lapsed, this is the late correction of an outcome that nobody saw."""
        budget, booking = self.root + path, None
        if cost is not None:
            tally = Tally(cost, cost // 3, *range(1, 10))
            booking = charge(budget, tally, slot=slot, model=model, hourly=True)
        if call not in self.ended:
            self.ended.add(call)
            self.open.pop(call, None)
            self.booked = [each for each in self.booked if each.estimate_of != call]
            if booking:
                self.book(booking)
        watch = [(budget, slot.day), (self.root, "all")]
        found = self.books.settle(self.root, call, self.offered.get(call), booking, watch)
        self.assert_same_money(found, watch)

    @rule(call=calls, lease=st.sampled_from([ALIVE, ENDED]))
    def renew(self, call, lease):
        self.books.renew(self.root, [call], lease)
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
        counts = receipt is None or (budget, receipt) not in self.receipts
        assert self.books.credit(self.root, budget, slot, amount, receipt) == counts
        self.receipts.add((budget, receipt))
        for period in slot.periods:
            self.credits[budget, period] += amount * counts

    @rule(path=paths, slot=slots, per=pers)
    def reset(self, path, slot, per):
        budget = self.root + path
        self.books.reset(self.root, budget, slot, per)
        self.clear(budget, slot, per)

    # Forgetting a root also forgets which calls have ended, so it has a test of its own.
    @rule(path=st.sampled_from(PATHS[1:]))
    def forget(self, path):
        budget = self.root + path
        self.books.forget(self.root, budget)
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
        # No week of these slots lies wholly in the slot's month but the last one's.
        month, week, day, hour = slot.periods[1:]
        cleared = {
            None: PERIODS,
            "month": [month, day, hour] + [week] * (slot == SLOTS[-1]),
            "week": [week, day, hour],
            "day": [day, hour],
            "hour": [hour],
        }
        for budget, credited in list(self.credits):
            if is_within(budget, top) and credited in cleared[per]:
                del self.credits[budget, credited]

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
        assert self.books.read(self.root, accounts) == [self.balance(*each) for each in accounts]
        assert rows(self.books, self.root, depth=None) == summed(self.booked, EVERY_FIELD)
        assert sorted(self.books.holds(self.root, self.root)) == sorted(
            OpenHold("m", "s", hold.amounts[self.root]) for hold in self.open.values()
        )


def summed(booked, by):
    sums = defaultdict(Tally)
    for each in booked:
        fields = {"day": each.slot.day, "model": each.model, "step": "s"}
        group = (each.budget, *(fields[name] if name in by else "" for name in EVERY_FIELD))
        sums[group] = sums[group].plus(each.tally)
    return sorted(Row(*group, tally) for group, tally in sums.items())


def test_the_books_follow_the_model(store_url, books):
    run_state_machine_as_test(
        lambda: Machine(books if store_url else books_at(None)),
        settings=settings(max_examples=25, stateful_step_count=50),
    )
