"""Many users' budgets in a shared store, and what it keeps of them."""

import gc
import sys
from datetime import UTC, datetime

import pytest

from executionkit_integrations import BudgetExceededError, CostTracker
from tests.stores.calls import CALLERS, REPLY
from tests.stores.helpers import on_stores


@on_stores("sqlite", "redis")
def test_the_process_keeps_nothing_of_its_children(shared_url):
    company, children = CostTracker(name="acme", store=shared_url), 10_000

    def blocks_after(users):
        for number in users:
            user = company.child(f"user {number}", max_cost=2, per="day")
            if number % (children // 500) == 0:
                user.charge(1)
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(range(-children // 50, 0))
    assert blocks_after(range(children)) - before < 400
    assert (company.total_cost, company.child("user 9800").total_cost) == (510, 1)


def test_a_stored_period_turns_stays_readable_and_expires(shared_url, monkeypatch):
    def user_at(moment):
        now = datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()
        monkeypatch.setattr("time.time", lambda: now)
        company = CostTracker(store=shared_url, timezone="Europe/Paris", retention_days=30)
        return company.child("ann", max_cost=2, per="day")

    def days(user):
        return [str(row["day"]) for row in user.report("day", since="2001-01-01").to_dicts()]

    with pytest.raises(BudgetExceededError) as caught:
        user_at("2001-03-25T21:59").charge(2)  # The clocks went forward that morning.
    assert caught.value.resets_at == datetime(2001, 3, 25, 22, tzinfo=UTC)
    user_at("2001-03-25T22:00").charge(1)
    assert user_at("2001-03-26T12:00").total_cost == 1
    assert sorted(days(user_at("2001-03-26T12:00"))) == ["2001-03-25", "2001-03-26"]

    (later := user_at("2001-05-01T12:00")).charge(1)
    assert days(later) == ["2001-05-01"]


@pytest.mark.parametrize("caller", CALLERS)
def test_no_prompt_or_reply_reaches_the_store(provider, sqlite_url, tmp_path, caller):
    provider.reply = REPLY
    caller(provider, CostTracker(store=sqlite_url)).ask()
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"gpt-4o" in stored
    assert b"secret" not in stored
    assert REPLY.text.encode() not in stored


@pytest.mark.parametrize("own_cost", [0, 2.5, 9])
def test_the_dearest_users_are_the_first_rows_of_the_whole_report(store_url, own_cost):
    company = CostTracker(name="acme", store=store_url, per="month")
    for name, cost in [("ann", 3), ("bob", 1), ("cy", 3), ("di", 2)]:
        company.child(name).charge(cost)
    if own_cost:
        company.charge(own_cost)

    def check(depth):
        whole = company.report("budget", depth=depth).to_dicts()
        *dearest, rest = company.report("budget", depth=depth, top=3).to_dicts()
        assert dearest == whole[:3]
        assert rest["budget"] == f"({len(whole) - 3} more)"
        assert rest["cost"] == sum(row["cost"] for row in whole[3:])

    check(depth=None)
    company.child("bob").child("diary").charge(5)
    check(depth=None)
    check(depth=1)
