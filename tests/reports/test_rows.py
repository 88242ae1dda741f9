from datetime import date, datetime
from decimal import Decimal
from itertools import permutations

import pytest

from executionkit_integrations import CallUsage, CostTracker, CostWarning
from executionkit_integrations._values.usage import Reply
from executionkit_integrations.stores._base import MAX_STEPS_PER_DAY
from tests.core.calls import metered, spend, started


def costs(report, *by):
    return [(*(row[name] for name in by), str(row["cost"])) for row in report.to_dicts()]


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("model", [("big", "0.6"), ("", "0.5"), ("small", "0.2")]),
        ("step", [("plan", "0.6"), ("search", "0.5"), ("act", "0.2")]),
        ("budget", [("acme/alice", "0.6"), ("acme", "0.5"), ("acme/bob", "0.2")]),
        ("day", [("2031-03-11", "0.4"), ("2031-03-12", "0.9")]),
    ],
)
def test_a_report_covers_the_current_period(store_url, make_company, by, expected):
    assert costs(make_company(store_url).report(by), by) == expected


def test_any_two_dimensions_sum_to_the_total(store_url, make_company):
    company = make_company(store_url)
    for by in permutations(["model", "step", "budget", "day"], 2):
        report = company.report(by)
        rows = report.to_dicts()
        assert sum(row["cost"] for row in rows) == report.total == Decimal("1.3")
        assert sum(row["output_tokens"] for row in rows) == company.usage.output_tokens == 800
        assert sum(row["calls"] for row in rows) == 4


def test_rows_are_grouped_by_the_first_dimension(make_company):
    assert costs(make_company(None).report(["model", "step"]), "model", "step") == [
        ("big", "plan", "0.4"),
        ("big", "act", "0.2"),
        ("", "search", "0.5"),
        ("small", "plan", "0.2"),
    ]


def test_a_row_has_its_names_its_amounts_and_every_count(store_url, make_company):
    alice = make_company(store_url).child("alice", per="day")
    assert alice.report(["budget", "model"]).to_dicts() == [
        {
            "budget": "acme/alice",
            "model": "small",
            "cost": Decimal("0.2"),
            "estimated": Decimal(0),
            "input_tokens": 1500,
            "output_tokens": 200,
            "cache_read_tokens": 1200,
            "cache_write_tokens": 0,
            "reasoning_tokens": 50,
            "embedding_tokens": 0,
            "llm_calls": 1,
            "calls": 1,
            "unpriced_tokens": 0,
        }
    ]


def test_dates_are_inclusive_and_reach_past_periods(store_url, make_company):
    company = make_company(store_url)
    assert company.report(since="2031-02-28").total == Decimal("2.0")
    assert company.report(until=date(2031, 3, 11)).total == Decimal("1.1")
    assert company.report(since="2031-03-11", until="2031-03-11").total == Decimal("0.4")
    assert company.report(since="2031-03-13").to_dicts() == []


def test_an_hourly_budget_reports_this_hour(store_url, set_clock):
    tracker = CostTracker(name="t", per="hour", store=store_url)
    tracker.child("early").charge(1)
    set_clock("2031-03-12T11:00Z")
    tracker.child("late").charge(2)
    assert costs(tracker.report("budget"), "budget") == [("t/late", "2")]
    assert tracker.report(since="2031-03-12").total == 3


def test_rows_past_retention_leave_one_row_that_keeps_the_sum(store_url, set_clock):
    tracker = CostTracker(name="t", retention_days=1, store=store_url)
    tracker.child("a").charge(1, step="old")
    set_clock("2031-04-12T10:30Z")
    tracker.child("a").charge(2, step="new")
    report = tracker.report(["step", "budget"])
    assert costs(report, "step", "budget") == [
        ("new", "t/a", "2"),
        ("(not itemized)", "(not itemized)", "1"),
    ]
    assert report.total == tracker.total_cost == 3
    assert "its details are no longer kept" in str(report)


@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [(lambda tracker: tracker.charge(2), [("", "3")]), (CostTracker.reset, [])],
    ids=["settle", "reset"],
)
def test_a_write_during_a_report_makes_no_remainder(monkeypatch, meanwhile, expected):
    tracker = CostTracker()
    tracker.charge(1)
    kind = type(tracker._budget.ledger.store)
    rows = kind.rows
    monkeypatch.setattr(kind, "rows", lambda *a, **k: (meanwhile(tracker), rows(*a, **k))[1])
    assert costs(tracker.report(), "model") == expected


def test_a_call_in_two_sibling_budgets_counts_once_in_their_parent(store_url):
    company = CostTracker(name="acme", store=store_url)
    spend(metered(company.child("team")), metered(company.child("user")))
    report = company.report("budget")
    assert costs(report, "budget") == [("acme/team", "0.1"), ("acme/user", "0.1"), ("acme", "-0.1")]
    assert report.total == Decimal("0.1")
    assert "A negative row takes back" in str(report)


def test_a_slash_in_a_name_is_not_a_path(store_url):
    root = CostTracker(name="r", store=store_url)
    root.child("a/b").charge(3)
    root.child("a").child("b").charge(2)
    root.child('"a').child('b"').charge(1)
    assert costs(root.report("budget"), "budget") == [
        ('r/"a/b"', "3"),
        ("r/a/b", "2"),
        ('r/"""a"/"b"""', "1"),
    ]


def test_estimated_and_unpriced_parts_are_shown(store_url):
    tracker = CostTracker(store=store_url)
    handler = metered(tracker)
    spend(handler)
    with pytest.warns(CostWarning, match="is an estimate"):
        started(handler).end(Reply(CallUsage(10, 30), doubt="it was cut."))
    with pytest.warns(CostWarning, match="has no rate"):
        spend(handler, model="embed", embedding=True, usage=CallUsage(embedding_tokens=70))
    chat, embed = tracker.report().to_dicts()
    assert (chat["cost"], chat["estimated"]) == (Decimal("0.13"), Decimal("0.03"))
    assert (embed["cost"], embed["embedding_tokens"], embed["unpriced_tokens"]) == (0, 70, 70)
    heading = str(tracker.report()).splitlines()[0].split()
    assert {"estimated", "embedding", "unpriced"} <= set(heading)


def test_steps_past_the_limit_fold_into_one_row(store_url):
    tracker = CostTracker(store=store_url)
    for number in range(MAX_STEPS_PER_DAY + 7):
        tracker.charge(1, step=f"step {number}")
    rows = costs(tracker.report("step"), "step")
    assert (rows[0], len(rows)) == (("(other)", "7"), MAX_STEPS_PER_DAY + 1)


def test_the_largest_and_smallest_amounts_stay_exact(store_url):
    tracker = CostTracker(store=store_url)
    tracker.charge(10**12, step="large")
    tracker.charge("1e-12", step="small")
    assert tracker.report("step").total == Decimal("1000000000000.000000000001")


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"by": "user"}, ValueError, "by must be 'model', 'step', 'budget' or 'day'"),
        ({"by": []}, ValueError, "by must be"),
        ({"by": None}, TypeError, "by must be a name or a list"),
        ({"since": "01/02/2031"}, ValueError, "since must be a date written as YYYY-MM-DD"),
        ({"until": datetime(2031, 1, 1)}, TypeError, "until must be a date"),
        ({"since": "2031-02-02", "until": "2031-02-01"}, ValueError, "is after until"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        CostTracker().report(**arguments)
