"""The journal of calls: what it keeps, for how long, and pricing its entries again."""

import time
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest

from executionkit_integrations import CallUsage, CostTracker
from executionkit_integrations._values.usage import Reply, Tally
from executionkit_integrations.stores import _memory
from tests.stores.books import DAY, NOW, balance, books_at, entry_for, rows, settle
from tests.stores.calls import COST, REPLY, LangChainCaller
from tests.stores.helpers import wait_until


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def url(request):
    return None if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")


def costs(tracker, **options):
    return [call.cost for call in tracker.calls(**options)]


def test_it_has_the_records_that_subscribers_heard(provider, url):
    provider.reply = REPLY
    company, heard, run_id = CostTracker(name="acme", store=url), [], uuid4()
    company.subscribe(heard.append)
    run = company.child("ann").child()
    model = LangChainCaller(provider, run).model
    model.invoke("a secret question", {"run_id": run_id, "tags": ["a tag"]})
    labels = {"feature": "search", "'; --\0": "日本 \ud800"}
    company.child("bob").charge(2, step="tool", labels=labels)

    call, charge = company.calls()
    assert [repr(call), repr(charge)] == [repr(record) for record in heard]
    assert (float(call.cost), call.budget, call.tags) == (COST, "acme/ann", ("a tag",))
    assert (charge.cost, charge.budget, charge.labels) == (2, "acme/bob", labels)
    assert [repr(each) for each in run.calls()] == [repr(call)]
    assert list(company.calls(run_id=run_id)) == list(company.child("ann").calls()) == [call]
    assert list(company.child("bob").calls(run_id=run_id)) == []


def test_days_are_those_of_the_budgets_time_zone(url, monkeypatch):
    tracker = CostTracker(store=url, timezone="Pacific/Auckland", call_retention_days=36500)
    for cost, hour in [(1, 10), (2, 11)]:  # There, midnight is at 11:00 UTC.
        moment = datetime(2099, 1, 5, hour, tzinfo=UTC).timestamp()
        monkeypatch.setattr(time, "time", lambda moment=moment: moment)
        tracker.charge(cost)
    assert costs(tracker, until="2099-01-05") == [1]
    assert costs(tracker, since=date(2099, 1, 6), until=date.max) == [2]
    assert costs(tracker, since=date.min) == [1, 2]


def test_a_reset_keeps_calls_for_ancestors_and_a_forget_does_not(url):
    company = CostTracker(name="acme", store=url)
    ann = company.child("ann")
    ann.charge(1)
    ann.credit(5)
    company.charge(2)
    ann.reset()
    ann.charge(4)
    assert (costs(company), costs(ann)) == ([1, 2, 4], [4])
    ann.forget()
    assert (costs(company), costs(ann), company.total_cost) == ([2], [], 7)


def test_calls_expire_before_the_sums_do(url, monkeypatch):
    tracker, now = CostTracker(store=url, call_retention_days=3), time.time()
    for days_ago in (5, 2, 0):
        monkeypatch.setattr(time, "time", lambda days_ago=days_ago: now - days_ago * DAY)
        tracker.charge(days_ago)
    wait_until(lambda: costs(tracker) == [2, 0], seconds=10)
    assert tracker.report(since=date.today() - timedelta(9)).total == 7


def test_memory_keeps_each_trackers_latest_calls(monkeypatch):
    monkeypatch.setattr(_memory, "JOURNAL_LENGTH", 3)
    company = CostTracker()
    company.child("ann").charge(9)
    for cost in range(4):
        company.charge(cost)
    assert (costs(company), costs(company.child("ann"))) == ([1, 2, 3], [9])


def test_an_entry_has_all_that_prices_it(url):
    usage = CallUsage(*range(1, 12), service_tiers=("flex",), stated_cost=0, image_input_tokens=2)
    parts = (Reply(CallUsage(), "advisor"), Reply(CallUsage(5, stated_cost="0.25")))
    reply = Reply(usage, "served", "id", parts, "a doubt.", ("x",), is_deployment=True)
    entry = entry_for("call", "a", 1, asked="asked", after=("search",), replies=(reply, Reply()))
    books = books_at(url)
    books.rewrite([entry])
    assert [each.charge for each in books.journal("a")] == [entry.charge]


def test_a_new_price_counts_once_and_only_where_the_call_still_counts(url):
    books = books_at(url)
    for name in ("kept", "reset", "forgotten"):
        settle(books, name, f"a/{name}", 10)
    repriced = [
        entry.repriced(
            replace(entry.charge, tallies=dict.fromkeys(entry.tallies, Tally(3, calls=1)))
        )
        for entry in books.journal("a")
    ]
    books.reset("a", "a/reset", NOW, "day")
    settle(books, "later", "a/reset", 100)
    books.forget("a", "a/forgotten")

    books.rewrite(repriced * 2)
    assert {balance(books, "a", period) for period in NOW.periods} == {(109, 0)}
    spent = [(row.budget, row.tally.cost) for row in rows(books, "a", depth=None)]
    assert spent == [("a", 109), ("a/kept", 3), ("a/reset", 100)]
    assert [entry.tallies["a"].cost for entry in books.journal("a")] == [3, 100, 3]
    assert len(list(books.journal("a/reset"))) == 1
    books.forget("a", "a/reset")
    assert [entry.budgets for entry in books.journal("a")] == [["a", "a/kept"]]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["search"], "must be a dict"),
        ({str(n): "" for n in range(17)}, "at most 16"),
        ({1: "x"}, "name must be a str"),
        ({"": "x"}, "1 to 256 characters"),
        ({"user": 17}, "'user' must be a str"),
        ({"note": "x" * 257}, "at most 256 characters"),
    ],
)
def test_bad_labels_are_refused_and_nothing_is_charged(labels, cause):
    tracker = CostTracker()
    with pytest.raises((TypeError, ValueError), match=cause):
        tracker.charge(1, labels=labels)
    assert tracker.total_cost == Decimal(0)
