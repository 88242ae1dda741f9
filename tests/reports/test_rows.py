from datetime import date, datetime
from decimal import Decimal
from itertools import permutations, product

import pytest

from executionkit_integrations import CostTracker, CostWarning
from executionkit_integrations._books.books import Books
from executionkit_integrations.langchain import MeteredEmbeddings
from tests.loopback import Reply, langchain_models
from tests.reports.calls import handler_for, spend

MAX_STEPS_PER_DAY = 200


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


def test_months_come_in_order(store_url, make_company):
    report = make_company(store_url).report(["month", "model"], since="2031-01-01")
    assert costs(report, "month", "model")[:2] == [
        ("2031-02", "old", "0.7"),
        ("2031-03", "big", "0.6"),
    ]


def test_an_hourly_budget_reports_this_hour(store_url, set_clock):
    tracker = CostTracker(name="t", per="hour", store=store_url)
    tracker.child("early").charge(1)
    set_clock("2031-03-12T11:00Z")
    tracker.child("late").charge(2)
    assert costs(tracker.report("budget"), "budget") == [("t/late", "2")]
    assert tracker.report(since="2031-03-12").total == 3


def test_rows_past_retention_leave_one_row_that_keeps_the_sum(store_url, set_clock):
    tracker = CostTracker(name="t", retention_days=1, store=store_url)
    set_clock("2020-03-12T10:30Z")  # A store drops rows by its own clock, which we cannot set.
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
    sums = Books.sums

    # No public name can put a write between a report's read of the total and of the rows.
    def sums_after_a_write(*arguments, **options):
        meanwhile(tracker)
        return sums(*arguments, **options)

    monkeypatch.setattr(Books, "sums", sums_after_a_write)
    assert costs(tracker.report(), "model") == expected


def test_a_call_in_two_sibling_budgets_counts_once_in_their_parent(store_url, provider):
    company = CostTracker(name="acme", store=store_url)
    spend(provider, handler_for(company.child("team")), handler_for(company.child("user")))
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


def test_estimated_and_unpriced_parts_are_shown(store_url, provider):
    tracker = CostTracker(store=store_url)
    handler = handler_for(tracker, tokenizer=str.split)
    spend(provider, handler)
    with pytest.warns(CostWarning, match="is an estimate"):
        spend(provider, handler, output=30, usage="never")
    provider.script(Reply(input_tokens=70))
    with pytest.warns(CostWarning, match="has no rate"):
        MeteredEmbeddings(langchain_models.openai_embeddings(provider), handler).embed_query("Hi")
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


@pytest.mark.parametrize(
    ("depth", "expected"),
    [
        (0, [("acme", "15")]),
        (1, [("acme/red", "7"), ("acme/blue", "5"), ("acme", "3")]),
        (
            2,
            [
                ("acme/blue/cy", "5"),
                ("acme/red/bob", "4"),
                ("acme", "3"),
                ("acme/red/ann", "2"),
                ("acme/red", "1"),
            ],
        ),
    ],
)
def test_depth_rolls_deeper_budgets_up(store_url, make_teams, depth, expected):
    company = make_teams(store_url)
    assert costs(company.report("budget", depth=depth), "budget") == expected
    assert costs(company.report("budget", depth=depth, since="2031-03-01"), "budget") == expected


def test_depth_counts_from_the_budget_that_is_asked(store_url, make_teams):
    report = make_teams(store_url).child("red").report(["step", "budget"], depth=1)
    assert costs(report, "step", "budget") == [
        ("act", "acme/red/bob", "4"),
        ("plan", "acme/red/ann", "2"),
        ("plan", "acme/red", "1"),
    ]


def test_top_keeps_the_dearest_rows_and_one_for_the_rest(store_url, make_teams):
    report = make_teams(store_url).report("budget", top=2)
    assert costs(report, "budget") == [
        ("acme/blue/cy", "5"),
        ("acme/red/bob", "4"),
        ("(3 more)", "6"),
    ]
    assert [row["calls"] for row in report.to_dicts()] == [1, 1, 3]
    assert report.total == 15


def test_every_figure_still_sums_to_the_total_under_any_depth_and_top(make_company):
    company = make_company(None)
    [whole] = company.report("budget", depth=0).to_dicts()
    for by in permutations(["model", "step", "budget", "day"], 2):
        for top, depth in product(range(1, 6), [None, 0, 1] if "budget" in by else [None]):
            rows = company.report(by, depth=depth, top=top).to_dicts()
            every_row = company.report(by, depth=depth).to_dicts()
            assert len(rows) == min(top + 1, len(every_row))
            dearest = sorted(row["cost"] for row in every_row)[-top:]
            assert sorted(row["cost"] for row in rows[:top]) == dearest
            for figure in whole.keys() - {"budget"}:
                assert sum(row[figure] for row in rows) == whole[figure]


def test_the_dearest_days_stay_in_order(set_clock):
    tracker = CostTracker()
    for day, amount in [(1, 5), (2, 1), (3, 9)]:
        set_clock(f"2031-03-0{day}T10:30Z")
        tracker.charge(amount)
    expected = [("2031-03-01", "5"), ("2031-03-03", "9"), ("(1 more)", "1")]
    assert costs(tracker.report("day", top=2), "day") == expected


def test_what_is_not_itemized_is_part_of_the_rest(set_clock):
    tracker = CostTracker(retention_days=1)
    tracker.charge(9, step="old")
    set_clock("2031-04-12T10:30Z")
    tracker.charge(2, step="new")
    assert costs(tracker.report("step", top=1), "step") == [("new", "2"), ("(1 more)", "9")]
    assert costs(tracker.report("step", top=2), "step") == [("new", "2"), ("(not itemized)", "9")]


def test_the_largest_and_smallest_amounts_stay_exact(store_url):
    tracker = CostTracker(store=store_url)
    tracker.charge(10**12, step="large")
    tracker.charge("1e-12", step="small")
    assert tracker.report("step").total == Decimal("1000000000000.000000000001")


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"by": "user"}, ValueError, "by must be 'model', 'step', 'budget', 'day'"),
        ({"by": []}, ValueError, "by must be"),
        ({"by": None}, TypeError, "by must be a name or a list"),
        ({"since": "01/02/2031"}, ValueError, "since must be a date written as YYYY-MM-DD"),
        ({"until": datetime(2031, 1, 1)}, TypeError, "until must be a date"),
        ({"since": "2031-02-02", "until": "2031-02-01"}, ValueError, "is after until"),
        ({"depth": 1}, ValueError, "by must include 'budget'"),
        ({"by": "budget", "depth": -1}, ValueError, "depth must be at least 0"),
        ({"by": "budget", "depth": 1.0}, TypeError, "depth must be a whole number"),
        ({"top": 0}, ValueError, "top must be at least 1"),
        ({"top": "20"}, TypeError, "top must be a whole number"),
        ({"top": True}, TypeError, "top must be a whole number"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        CostTracker().report(**arguments)
