"""What every store promises."""

import pytest

from executionkit_integrations._values.names import budget_key
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._base import (
    MAX_STEPS_PER_DAY,
    OTHER_STEPS,
    Hold,
    Label,
    OpenHold,
    Row,
)
from tests.stores.helpers import (
    ALIVE,
    ENDED,
    NOW,
    all_rows,
    balance,
    entry,
    reserve,
    settle,
    slot_at,
    wait_until,
)


def test_a_call_is_reserved_then_spent_in_every_period_and_ancestor(store):
    accounts = [(budget, period) for budget in ("a", "a/b") for period in NOW.periods]
    reserve(store, "call", "a/b", 70)
    assert store.read("a", accounts) == [(Tally(), 70)] * 10
    assert store.holds("a", "a/b") == [OpenHold("m", "s", 70)]

    tally = Tally(*range(101, 112))
    assert store.settle("a", "call", entry("a/b", tally), accounts) == [101] * 10
    assert store.read("a", accounts) == [(tally, 0)] * 10
    assert store.holds("a", "a") == []


@pytest.mark.parametrize(("ceiling", "taken"), [(30, True), (29, False), (-1, False)])
def test_one_broken_limit_refuses_the_whole_hold(store, ceiling, taken):
    settle(store, "spent", "a/b", 10)
    reserve(store, "open", "a/b", 20)
    hold = Hold("new", NOW, [("a", 5), ("a/b", 5)], lambda: entry("a/b", 1))
    limits = [("a", "all", 1000), ("a/b", NOW.day, ceiling)]

    assert store.reserve("a", hold, limits, ALIVE) == (taken, [(10, 20), (10, 20)])
    assert balance(store, "a") == balance(store, "a/b") == (10, 20 + 5 * taken)


def test_repeating_a_write_changes_nothing(store):
    assert reserve(store, "call", "a", 9, most=0)
    assert reserve(store, "call", "a", 9, most=0)
    assert balance(store, "a") == (0, 9)
    assert [settle(store, "call", "a", 4) for _ in range(2)] == [4, 4]
    assert reserve(store, "call", "a", 9)
    assert balance(store, "a") == (4, 0)


def test_a_lapsed_hold_is_estimated_spend_until_its_late_settle(store):
    reserve(store, "call", "a/b", 90, expected=7, lease=ENDED)
    store.renew("a", ["call"], ALIVE)
    assert store.read("a", [("a", "all")]) == [(Tally(7, 7, calls=1), 0)]
    assert store.holds("a", "a") == []
    assert not reserve(store, "next", "a", 1, most=6)

    assert settle(store, "call", "a/b", 30, model="real") == 30
    assert all_rows(store, "a") == [Row("a", NOW.day, 0, "real", "s", Tally(30, calls=1))]


def test_a_lease_ends_by_itself_and_a_renewed_one_lasts(store):
    reserve(store, "renewed", "a", 100)
    reserve(store, "left", "a", 10, expected=3)
    store.renew("a", ["left", "renewed", "unknown"], ALIVE)
    store.renew("a", ["left"], 0.02)
    wait_until(lambda: balance(store, "a") == (3, 100))


def test_hundreds_of_holds_lapse_at_once(store):
    calls = [f"call-{number}" for number in range(250)]
    for call in calls:
        reserve(store, call, "a", 10)
    store.renew("a", calls, ENDED)
    assert settle(store, "other", "a", 1000) == 1250
    assert balance(store, "a") == (1250, 0)


@pytest.mark.parametrize("amount", [2**53 + 1, 10**15 - 1, 2**63 + 1, 10**27 - 1])
def test_large_amounts_are_exact(store, amount):
    for call in range(20):
        settle(store, str(call), "a", Tally(amount, amount - 1))
    reserve(store, "open", "a", amount)
    assert store.read("a", [("a", "all")]) == [(Tally(20 * amount, 20 * amount - 20), amount)]
    assert not reserve(store, "over", "a", 1, most=21 * amount - 1)
    assert reserve(store, "within", "a", 1, most=21 * amount, expected=amount, lease=ENDED)
    assert settle(store, "within", "a", 1) == 20 * amount + 1
    assert settle(store, "open", "a", None) == 20 * amount + 1
    assert balance(store, "a") == (20 * amount + 1, 0)


def test_any_text_is_a_safe_name(store):
    texts = ["a b", "a/b", "a%2Fb", "{x}", "*", "'; --", '"\\', "\0", "\n", "日本", "1", "1.0", "~"]
    root = budget_key(None, "}{ *")
    for text in texts:
        budget = budget_key(root, text)
        reserve(store, text, budget, 1, model=text, step=text, lease=ENDED)
        settle(store, text, budget, 2, model=text, step=text)
        assert all_rows(store, budget, True) == [
            Row(budget, NOW.day, 0, text, text, Tally(2, calls=1))
        ]
        assert store.claim(root, (root, "all"), text, text)
    assert len(store.budgets()) == len(texts) + 1


def test_steps_past_the_daily_limit_share_one_row(store):
    for number in range(MAX_STEPS_PER_DAY + 3):
        settle(store, str(number), "a", 1, step=f"step {number}")
    reserve(store, "late", "a", 1, step="one more", expected=50, lease=ENDED)
    settle(store, "again", "a/b", 1, step="step 0")
    settle(store, "late", "a", 1, step="one more")

    costs = {row.step: row.tally.cost for row in all_rows(store, "a")}
    assert len(costs) == MAX_STEPS_PER_DAY + 1
    assert (costs["step 0"], costs[OTHER_STEPS]) == (2, 4)


def test_long_listings_and_resets_miss_nothing(store):
    slots = [slot_at("2031-03-11T09:00"), NOW]
    children = [f"a/{number}" for number in range(1100)]
    for slot in slots:
        for first in range(0, 1100, 100):
            tallies = [(key, Tally(1)) for key in children[first : first + 100]]
            booked = entry("a", 0, slot=slot)._replace(tallies=tallies)
            store.settle("a", f"{slot.day} {first}", booked, [])

    expected = sorted((key, slot.day) for key in children for slot in slots)
    assert [row[:2] for row in all_rows(store, "a", True)] == expected
    assert sorted(dict(store.budgets())) == sorted(children)
    store.reset("a", "a", NOW, "day")
    assert [row[:2] for row in all_rows(store, "a", True)] == expected[::2]


def test_the_last_label_stays(store):
    first, last = Label(10**27 + 1, "day", "Europe/Paris"), Label(None, None, "UTC")
    settle(store, "1", "a/b", 1, labels=[("a/b", first)])
    assert dict(store.budgets()) == {"a": None, "a/b": first}
    settle(store, "2", "a/b", 1, labels=[("a/b", last)])
    settle(store, "3", "a/b", 1)
    assert dict(store.budgets()) == {"a": None, "a/b": last}


def test_a_reset_leaves_ancestors_neighbours_and_open_holds(store):
    for budget in ("a/b", "a/b/c", "a/b-", "a/b0"):
        settle(store, budget, budget, 10)
    settle(store, "yesterday", "a/b", 100, slot=slot_at("2031-03-11T09:00"))
    reserve(store, "open", "a/b", 5)
    reserve(store, "lapsed", "a/b", 5, expected=3, lease=ENDED)

    store.reset("a", "a/b", NOW, "day")
    assert balance(store, "a/b", NOW.day) == (0, 5)
    assert settle(store, "lapsed", "a/b", 1) == 101
    budgets = ("a", "a/b/c", "a/b-", "a/b0")
    assert [balance(store, budget)[0] for budget in budgets] == [141, 0, 10, 10]


def test_retention_drops_old_rows_totals_and_claims_of_idle_budgets_too(store):
    settle(store, "brief", "a/idle", 5, keep_days=30)
    settle(store, "kept", "a/idle", 2, keep_days=90, slot=slot_at("2031-03-13T09:00"))
    store.claim("a", ("a/idle", NOW.day), "alert", "first")

    settle(store, "soon", "a/busy", 1, slot=slot_at("2031-03-19T09:00"))
    assert [balance(store, "a/idle", period)[0] for period in NOW.periods] == [7, 7, 7, 5, 5]

    settle(store, "later", "a/busy", 1, slot=slot_at("2031-05-01T09:00"))
    assert [row.day for row in all_rows(store, "a/idle")] == ["2031-03-13"]
    assert [balance(store, "a/idle", period)[0] for period in NOW.periods] == [7, 0, 0, 0, 0]
    assert store.claim("a", ("a/idle", NOW.day), "alert", "second")


def test_a_settle_later_than_the_retention_still_corrects_its_estimate(store):
    reserve(store, "late", "a", 9, expected=5, lease=ENDED, keep_days=1)
    settle(store, "now", "a", 10, keep_days=1)
    settle(store, "later", "a", 100, slot=slot_at("2031-05-01T09:00"))
    assert settle(store, "late", "a", None) == 110
    assert [row.tally.cost for row in all_rows(store, "a")] == [100]


def test_a_closed_store_opens_again(store):
    settle(store, "1", "a", 1)
    store.close()
    assert settle(store, "2", "a", 1) == 2
