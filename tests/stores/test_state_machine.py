"""Each store beside a plain model, through random histories."""

import itertools
from collections import defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from executionkit_integrations._values.names import is_within
from executionkit_integrations._values.periods import KINDS, days_of, slot_of
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._base import Hold, OpenHold, Row
from tests.stores.helpers import ALIVE, ENDED, all_rows, entry, lineage, slot_at, store_at

# Two hours of a Friday, then a new month in the same week, then a new week.
SLOTS = [slot_at(f"2031-{when}:00") for when in ("02-28T09", "02-28T10", "03-01T00", "03-03T00")]
PERIODS = sorted({period for slot in SLOTS for period in slot.periods})
PATHS = ["", "/b", "/b/c", "/b-"]

calls = st.sampled_from("pqrstu")
paths = st.sampled_from(PATHS)
slots = st.sampled_from(SLOTS)
models = st.sampled_from(["m", "n"])
amounts = st.sampled_from([0, 1, 7, 10**15 - 1, 10**15, 2**63, 10**27 - 3])
roots = (f"tree{number}" for number in itertools.count())


class Machine(RuleBasedStateMachine):
    """The model is a list of what was booked. Every total is worked out from it afresh."""

    def __init__(self, store):
        super().__init__()
        self.store, self.root = store, next(roots)
        self.booked = []  # Of (row, the call whose estimate it is or None).
        self.open, self.lapsed, self.ended, self.claims = {}, set(), set(), {}

    def book(self, booking, estimate_of=None):
        slot = booking.slot
        for key, tally in booking.tallies:
            self.booked.append((Row(key, *slot[:2], booking.model, "s", tally), estimate_of))

    def lapse(self, call):
        self.book(self.open.pop(call).estimate(), call)
        self.lapsed.add(call)

    def account(self, budget, period):
        total = Tally()
        for row, _ in self.booked:
            if row.budget == budget and period in slot_of(row.day, row.hour).periods:
                total = total.plus(row.tally)
        holds = [hold for hold in self.open.values() if period in hold.slot.periods]
        return total, sum(dict(hold.amounts).get(budget, 0) for hold in holds)

    @rule(
        call=calls,
        path=paths,
        slot=slots,
        amount=amounts,
        period=st.sampled_from(PERIODS),
        room=st.sampled_from([0, -1, 10**27]),
        lease=st.sampled_from([ALIVE, ENDED]),
    )
    def reserve(self, call, path, slot, amount, period, room, lease):
        budget = self.root + path
        estimate = entry(budget, Tally(amount // 2, amount // 2, calls=1), slot=slot, hourly=True)
        hold = Hold(call, slot, [(key, amount) for key in lineage(budget)], lambda: estimate)
        total, reserved = self.account(budget, period)
        limit = (budget, period, total.cost + reserved + room)
        known = call in {*self.open, *self.lapsed, *self.ended}

        answer = self.store.reserve(self.root, hold, [limit], lease)
        assert answer == (known or room >= 0, [(total.cost, reserved)])
        if room >= 0 and not known:
            self.open[call] = hold
            if lease == ENDED:
                self.lapse(call)

    @rule(call=calls, path=paths, slot=slots, model=models, cost=st.none() | amounts)
    def settle(self, call, path, slot, model, cost):
        budget, booking = self.root + path, None
        if cost is not None:
            tally = Tally(cost, cost // 3, *range(1, 10))
            booking = entry(budget, tally, slot=slot, model=model, hourly=True)
        if call not in self.ended:
            self.ended.add(call)
            self.open.pop(call, None)
            self.booked = [(row, source) for row, source in self.booked if source != call]
            if booking:
                self.book(booking)
        watch = [(budget, slot.day), (self.root, "all")]
        spent = [self.account(*account)[0].cost for account in watch]
        assert self.store.settle(self.root, call, booking, watch) == spent

    @rule(call=calls, lease=st.sampled_from([ALIVE, ENDED]))
    def renew(self, call, lease):
        self.store.renew(self.root, [call], lease)
        if call in self.open and lease == ENDED:
            self.lapse(call)

    @rule(path=paths, period=st.sampled_from(SLOTS[0].periods[::3]), token=calls)
    def claim(self, path, period, token):
        account = (self.root + path, period)
        first = self.claims.setdefault(account, token)
        assert self.store.claim(self.root, account, "alert", token) == (first == token)

    @rule(path=paths, slot=slots, per=st.sampled_from(KINDS))
    def reset(self, path, slot, per):
        budget, period = self.root + path, slot.periods[KINDS.index(per)]
        self.store.reset(self.root, budget, slot, per)
        self.booked = [
            (row, source)
            for row, source in self.booked
            if not (is_within(row.budget, budget) and period in slot_of(row.day, row.hour).periods)
        ]
        self.claims = {
            key: who for key, who in self.claims.items() if not is_within(key[0], budget)
        }

    @rule(path=paths, slot=slots, per=st.sampled_from(KINDS), descendants=st.booleans())
    def list_some_rows(self, path, slot, per, descendants):
        budget, (first, last) = self.root + path, days_of(slot, per)
        assert sorted(self.store.rows(self.root, budget, first, last, descendants=descendants)) == [
            row
            for row in self.rows()
            if first <= row.day <= last
            and (is_within(row.budget, budget) if descendants else row.budget == budget)
        ]

    def rows(self):
        sums = defaultdict(Tally)
        for row, _ in self.booked:
            sums[row[:5]] = sums[row[:5]].plus(row.tally)
        return sorted(Row(*name, tally) for name, tally in sums.items())

    @invariant()
    def the_store_agrees(self):
        accounts = [(self.root + path, period) for path in PATHS for period in PERIODS]
        assert self.store.read(self.root, accounts) == [self.account(*each) for each in accounts]
        assert all_rows(self.store, self.root, True) == self.rows()
        assert sorted(self.store.holds(self.root, self.root)) == sorted(
            OpenHold("m", "s", hold.amounts[0][1]) for hold in self.open.values()
        )


def test_the_store_follows_the_model(store_url):
    run_state_machine_as_test(
        lambda: Machine(store_at(store_url)),
        settings=settings(max_examples=20, stateful_step_count=40),
    )
