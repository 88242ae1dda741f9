"""What the books promise, on every store."""

from datetime import date, timedelta

import pytest

from executionkit_integrations._values.names import budget_key
from executionkit_integrations._values.periods import calendar_for, slot_of
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._format import MAX_STEPS_PER_DAY, OTHER_STEPS
from executionkit_integrations.stores._types import (
    Balance,
    Label,
    Limit,
    OpenHold,
    Ranking,
    Row,
    Write,
)
from tests.stores.books import (
    ALIVE,
    DAY,
    ENDED,
    NOW,
    balance,
    entry_for,
    expire,
    hold_for,
    read,
    renew,
    reserve,
    rows,
    settle,
    settle_many,
    slot_at,
)
from tests.stores.helpers import on_stores, wait_until


def test_a_call_is_reserved_then_spent_in_every_period_and_ancestor(books):
    accounts = [(budget, period) for budget in ("a", "a/b") for period in NOW.periods]
    reserve(books, "call", "a/b", 70)
    assert books.read("a", accounts) == [Balance(reserved=70)] * 10
    assert books.holds("a", "a/b") == [OpenHold("m", "s", 70)]

    tally = Tally(*range(101, 112))
    entry = entry_for("call", "a/b", tally, hold=hold_for("call", "a/b", 70))
    after = books.write(Write("a", entry, [Limit(*each, None, None) for each in accounts]))
    assert after.balances == [Balance(tally)] * 10
    assert books.read("a", accounts) == [Balance(tally)] * 10
    assert books.holds("a", "a") == []


@pytest.mark.parametrize(("ceiling", "taken"), [(30, True), (29, False), (-1, False)])
def test_one_broken_limit_refuses_the_whole_hold(books, ceiling, taken):
    settle(books, "spent", "a/b", 10)
    reserve(books, "open", "a/b", 20)
    limits = [Limit("a", "all", 1000, 0), Limit("a/b", NOW.day, 40, 40 - ceiling)]

    verdict, before = books.write(Write("a", hold_for("new", "a/b", 5), limits, ALIVE))
    assert verdict == ("done" if taken else "refused")
    assert [(each.spent, each.reserved) for each in before] == [(10, 20), (10, 20)]
    assert balance(books, "a") == balance(books, "a/b") == (10, 20 + 5 * taken)


def test_repeating_a_write_changes_nothing(books):
    assert reserve(books, "call", "a", 9, most=0)
    assert reserve(books, "call", "a", 9, most=0)
    assert balance(books, "a") == (0, 9)
    assert [settle(books, "call", "a", 4) for _ in range(2)] == [4, 4]
    assert reserve(books, "call", "a", 9)
    assert balance(books, "a") == (4, 0)


def test_a_lapsed_hold_is_estimated_spend_until_its_late_settle(books):
    reserve(books, "call", "a/b", 90, expected=7, lease=ENDED)
    renew(books, ["call"], ALIVE)
    assert read(books, "a") == Balance(Tally(7, 7, calls=1))
    assert books.holds("a", "a") == []
    assert not reserve(books, "next", "a", 1, most=6)

    assert settle(books, "call", "a/b", 30, model="real") == 30
    assert rows(books, "a") == [Row("a", NOW.day, "real", "s", Tally(30, calls=1))]


def test_a_hold_with_no_estimate_lapses_at_no_cost(books):
    reserve(books, "kept back", "a/b", 90, expected=None)
    assert books.holds("a", "a/b") == [OpenHold("", "", 90)]
    renew(books, ["kept back"], ENDED)
    assert read(books, "a") == Balance()
    assert reserve(books, "next", "a", 1, most=0)
    assert (read(books, "a"), rows(books, "a")) == (Balance(reserved=1), [])
    assert settle(books, "kept back", "a/b", 4) == 4


def test_a_lease_ends_by_itself_and_a_renewed_one_lasts(books):
    reserve(books, "renewed", "a", 100)
    reserve(books, "left", "a", 10, expected=3)
    renew(books, ["left", "renewed", "unknown"], ALIVE)
    renew(books, ["left"], 0.02)
    wait_until(lambda: balance(books, "a") == (3, 100))


def test_hundreds_of_holds_lapse_at_once(books):
    calls = [f"call-{number}" for number in range(250)]
    books.write_all([Write("a", hold_for(call, "a", 10), lease=ALIVE) for call in calls])
    renew(books, calls, ENDED)
    assert settle(books, "other", "a", 1000) == 1250
    assert balance(books, "a") == (1250, 0)


@pytest.mark.parametrize("amount", [10**15 - 1, 10**27 - 1])
def test_large_amounts_are_exact(books, amount):
    books.rewrite([entry_for(str(call), "a", Tally(amount, amount - 1)) for call in range(20)])
    reserve(books, "open", "a", amount)
    assert read(books, "a") == Balance(Tally(20 * amount, 20 * amount - 20), amount)
    assert not reserve(books, "over", "a", 1, most=21 * amount - 1)
    assert reserve(books, "within", "a", 1, most=21 * amount, expected=amount, lease=ENDED)
    assert settle(books, "within", "a", 1) == 20 * amount + 1
    assert settle(books, "open", "a", None) == 20 * amount + 1
    assert balance(books, "a") == (20 * amount + 1, 0)


def test_any_text_is_a_safe_name(books):
    texts = ["a b", "a/b", "a%2Fb", "{x}", "*", "'; --", '"\\', "\0", "\n", "日本", "1", "1.0", "~"]
    root = budget_key(None, "}{ *")
    for text in texts:
        budget = budget_key(root, text)
        reserve(books, text, budget, 1, model=text, step=text, lease=ENDED)
        settle(books, text, budget, 2, model=text, step=text)
        assert rows(books, budget, depth=None) == [
            Row(budget, NOW.day, text, text, Tally(2, calls=1))
        ]
        assert books.mark_alert(root, (root, "all"), text, text)
        assert [books.credit(root, root, NOW, 1, text) for _ in range(2)] == [True, False]
    assert len(list(books.budgets())) == len(texts) + 1


def test_steps_past_the_daily_limit_share_one_row(books):
    steps = [f"step {number}" for number in range(MAX_STEPS_PER_DAY + 3)]
    books.rewrite([entry_for(step, "a", 1, step=step) for step in steps])
    reserve(books, "late", "a", 1, step="one more", expected=50, lease=ENDED)
    settle(books, "again", "a/b", 1, step="step 0")
    settle(books, "late", "a", 1, step="one more")

    costs = {row.step: row.tally.cost for row in rows(books, "a")}
    assert len(costs) == MAX_STEPS_PER_DAY + 1
    assert (costs["step 0"], costs[OTHER_STEPS]) == (2, 4)


def test_long_listings_and_resets_miss_nothing(books):
    slots = [slot_at("2025-03-11T09:00"), NOW]
    children = [f"a/{number}" for number in range(600)]
    for slot in slots:
        for first in range(0, 600, 100):
            settle_many(books, f"{slot.day} {first}", children[first : first + 100], slot=slot)

    expected = sorted((key, slot.day) for key in children for slot in slots)
    assert [row[:2] for row in rows(books, "a", depth=None)] == expected
    assert sorted(dict(books.budgets())) == sorted(children)
    books.reset("a", "a", NOW, "day")
    assert [row[:2] for row in rows(books, "a", depth=None)] == expected[::2]


@on_stores("sqlite", "postgres", "redis", fixture="store_url")
def test_the_last_label_stays(books):
    first, last = Label(10**27 + 1, "day", "Europe/Paris"), Label(None, None, "UTC")
    settle(books, "1", "a/b", 1, labels=[("a/b", first)])
    assert dict(books.budgets()) == {"a": None, "a/b": first}
    settle(books, "2", "a/b", 1, labels=[("a/b", last)])
    settle(books, "3", "a/b", 1, default_labels=[("a", first), ("a/b", first)])
    assert dict(books.budgets()) == {"a": first, "a/b": last}


def test_the_dearest_children_are_ranked_in_the_store(books):
    for name, cost in [("b", 5), ("c", 10**15), ("d", 5), ("e", 1)]:
        settle(books, name, f"a/{name}", cost)
    settle(books, "earlier", "a/e/deep", 2**70, slot=slot_at("2025-03-11T09:00"))
    reserve(books, "open", "a/only-reserved", 1)
    dearest = [("a/c", Tally(10**15, calls=1)), ("a/b", Tally(5, calls=1))]
    assert books.ranking("a", NOW.day, 2) == Ranking(dearest, 4, Tally(10**15 + 11, calls=4), True)
    all_time = books.ranking("a", "all", 1)
    assert (all_time.dearest[0][0], all_time.children, all_time.is_flat) == ("a/e", 4, False)
    assert books.ranking("a/b", "all", 1) == Ranking([], 0, Tally(), True)


def test_totals_stand_in_for_sums_only_where_they_cover_the_same_calls(books):
    for day, budget, cost in [("02-28", "a/b", 1), ("03-01", "a/b", 2), ("03-12", "a/c", 4)]:
        settle(books, day, budget, cost, slot=slot_at(f"2099-{day}T09:00"))

    def costs(first, last):
        found = rows(books, "a", f"2099-{first}", f"2099-{last}", by=(), depth=1)
        return [row.tally.cost for row in found]

    assert costs("01-01", "12-31") == [7, 3, 4]
    assert costs("03-01", "03-31") == [6, 2, 4]
    assert costs("03-02", "03-31") == [4, 4]
    assert costs("02-01", "03-01") == [3, 3]
    # This month's total has calls outside these days, and its days are in different weeks.
    settle(books, "later", "a/b", 8, slot=slot_at("2099-03-20T09:00"))
    assert costs("03-01", "03-12") == [6, 2, 4]


def test_a_reset_leaves_ancestors_neighbours_and_open_holds(books):
    for budget in ("a/b", "a/b/c", "a/b-", "a/b0"):
        settle(books, budget, budget, 10)
    settle(books, "yesterday", "a/b", 100, slot=slot_at("2025-03-11T09:00"))
    reserve(books, "open", "a/b", 5)
    reserve(books, "lapsed", "a/b", 5, expected=3, lease=ENDED)

    books.reset("a", "a/b", NOW, "day")
    assert balance(books, "a/b", NOW.day) == (0, 5)
    assert settle(books, "lapsed", "a/b", 1) == 101
    budgets = ("a", "a/b/c", "a/b-", "a/b0")
    assert [balance(books, budget)[0] for budget in budgets] == [141, 0, 10, 10]


def test_retention_drops_old_rows_totals_and_marks_of_idle_budgets_too(books):
    settle(books, "brief", "a/idle", 5, keep_days=30)
    settle(books, "kept", "a/idle", 2, keep_days=90, slot=slot_at("2025-03-13T09:00"))
    books.mark_alert("a", ("a/idle", NOW.day), "alert", "first")

    expire(books, "2025-03-19T09:00")
    assert [balance(books, "a/idle", period)[0] for period in NOW.periods] == [7, 7, 7, 5, 5]

    expire(books, "2025-05-01T09:00")
    assert [row.day for row in rows(books, "a/idle")] == ["2025-03-13"]
    assert [balance(books, "a/idle", period)[0] for period in NOW.periods] == [7, 0, 0, 0, 0]
    assert books.mark_alert("a", ("a/idle", NOW.day), "alert", "second")


def test_a_settle_that_comes_after_its_periods_have_expired_corrects_the_rest(books):
    reserve(books, "late", "a", 9, expected=5, lease=ENDED)
    settle(books, "now", "a", 10)
    expire(books, "2025-05-01T09:00")
    assert settle(books, "late", "a", None) == 10
    assert [balance(books, "a", period)[0] for period in NOW.periods] == [10, 0, 0, 0, 0]


def test_a_closed_store_opens_again(books):
    settle(books, "1", "a", 1)
    books.store.close()
    assert settle(books, "2", "a", 1) == 2


def test_a_clock_that_runs_fast_drops_nothing_that_is_live(books):
    today = calendar_for("UTC").now()
    ahead = slot_of(str(date.fromisoformat(today.day) + timedelta(45)), today.hour + 45 * DAY)
    settle(books, "right", "a/b", 5, slot=today, keep_days=30)
    books.credit("a", "a/b", today, 3, None)
    books.mark_alert("a", ("a/b", today.day), "alert", "first")

    settle(books, "fast", "a/c", 1, slot=ahead, keep_days=30)
    books.store.drop_expired(["a"], ahead.hour)
    live = [read(books, "a/b", period) for period in today.periods]
    assert live == [Balance(Tally(5, calls=1), credits=3)] * 5
    assert [row.day for row in rows(books, "a/b")] == [today.day]
    assert not books.mark_alert("a", ("a/b", today.day), "alert", "second")


def test_what_is_reserved_does_not_expire(books):
    reserve(books, "long", "a/b", 9)
    expire(books, "2025-05-01T09:00")
    assert balance(books, "a/b", NOW.day) == (0, 9)
    settle(books, "long", "a/b", None)
    assert balance(books, "a/b", NOW.day) == balance(books, "a/b") == (0, 0)


def test_a_hold_that_never_reached_the_store_releases_nothing(books):
    reserve(books, "other", "a", 20)
    books.rewrite([entry_for("lost", "a", 3, hold=hold_for("lost", "a", 9))])
    assert reserve(books, "lost", "a", 9)
    assert balance(books, "a") == (3, 20)


def test_a_reset_takes_its_periods_credits_out_of_the_longer_ones(books):
    # The week of this Saturday began in February.
    february, now = slot_at("2025-02-28T09:00"), slot_at("2025-03-01T09:00")

    def credits_after(per):
        books.reset("a", "a", now, None)
        for slot, amount in [(february, 100), (slot_at("2025-03-01T08:00"), 10), (now, 1)]:
            books.credit("a", "a/b", slot, amount, None)
        books.reset("a", "a", now, per)
        return [read(books, "a/b", period).credits for period in now.periods]

    assert credits_after("hour") == [110, 10, 110, 10, 0]
    assert credits_after("day") == credits_after("month") == [100, 0, 100, 0, 0]
    assert credits_after("week") == [0, 0, 0, 0, 0]
