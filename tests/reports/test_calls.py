"""Reports by call and by label, which come from the journal."""

import csv
import io
import json
import pickle
from decimal import Decimal
from xml.etree import ElementTree

import pytest

from executionkit_integrations import CostTracker, Rates
from executionkit_integrations.langchain import LangChainCostHandler
from tests.reports.calls import spend


def costs(report, *by):
    return [(*(row[name] for name in by), str(row["cost"])) for row in report.to_dicts()]


def test_a_run_shows_how_its_context_grew_and_where_the_cache_missed(provider, set_clock):
    rates = Rates.per_million(input=10, cache_read=1, output=100)
    handler = LangChainCostHandler(rates=rates)
    for second, (size, cached) in enumerate([(2000, 0), (4000, 2000), (8000, 0)]):
        set_clock(f"2031-03-12T10:30:0{second}Z")
        spend(provider, handler, step="plan", input_tokens=size, cache_read_tokens=cached)
    report = handler.tracker.report(by="call")
    expected = """\
2031-03-12
call   time (UTC)  step  model  tokens in                    cached  tokens out   cost  share
─────────────────────────────────────────────────────────────────────────────────────────────
1      10:30:00    plan  m          2,000  ████                  0%         100  0.030    20%
2      10:30:01    plan  m          4,000  ▒▒▒▒████             50%         100  0.032    21%
3      10:30:02    plan  m          8,000  ████████████████      0%         100  0.090    59%
─────────────────────────────────────────────────────────────────────────────────────────────
total                              14,000                       14%         300  0.152
The paler part of a bar was read from the cache."""
    assert str(report) == expected
    second = report.to_dicts()[1]
    assert (second["time"], second["cached_share"]) == ("2031-03-12T10:30:01.000000+00:00", 0.5)
    assert second["call"] == list(handler.tracker.calls())[1].id
    assert len(list(ElementTree.fromstring(report._repr_html_()).iter("tr"))) == 5
    assert [row["cost"] for row in csv.DictReader(io.StringIO(report.to_csv()))] == [
        row["cost"] for row in json.loads(report.to_json())
    ]
    assert pickle.loads(pickle.dumps(report)).to_dicts() == report.to_dicts()


def test_calls_come_in_order_of_time_and_top_keeps_the_dearest(journal_url, make_company, run):
    company = make_company(journal_url)
    report = company.report("call", since="2031-02-01", top=3)
    assert costs(report, "step") == [("", "0.7"), ("plan", "0.4"), ("search", "0.5"), ("", "0.4")]
    assert report.to_dicts()[-1]["call"] == "(2 more)"
    assert [line.split()[0] for line in str(report).splitlines()[3:6]] == ["1", "2", "5"]
    assert costs(company.child("alice", per="day").report("call"), "budget", "model") == [
        ("acme/alice", "small", "0.2")
    ]
    assert "2031-03-12 10:30:00" in str(company.child("bob", per="month").report("call"))
    rows = json.loads(run("report", journal_url, "--by", "call", "--format", "json"))
    assert [row["call"] for row in rows] == [
        row["call"] for row in company.report("call").to_dicts()
    ]


def test_a_label_sums_alone_or_with_other_names(journal_url):
    company = CostTracker(name="acme", store=journal_url)
    company.child("ann").charge(1, labels={"feature": "search"})
    company.child("bob").charge(2, labels={"feature": "search", "plan": "free"})
    company.charge(4)
    assert costs(company.report("label:feature"), "label:feature") == [("", "4"), ("search", "3")]
    assert costs(company.report(["label:feature", "budget"]), "label:feature", "budget") == [
        ("", "acme", "4"),
        ("search", "acme/bob", "2"),
        ("search", "acme/ann", "1"),
    ]


@pytest.mark.parametrize("by", ["call", "label:feature"])
@pytest.mark.parametrize("since", [None, "2031-03-01"])
def test_what_the_journal_no_longer_has_is_one_row(by, since):
    tracker = CostTracker()
    for _ in range(1003):
        tracker.charge(1, labels={"feature": "search"})
    report = tracker.report(by, since=since)
    assert costs(report, by)[-1] == ("(not itemized)", "3")
    assert sum(row["cost"] for row in report.to_dicts()) == report.total == Decimal(1003)
    assert "its details are no longer kept" in str(report)


def test_an_hourly_budget_lists_this_hours_calls(set_clock):
    tracker = CostTracker(per="hour")
    tracker.charge(1)
    set_clock("2031-03-12T11:00Z")
    tracker.charge(2)
    assert costs(tracker.report("call")) == [("2",)]


def test_a_labels_name_and_value_stay_text(journal_url):
    text = "=1');<b>\x1b[2J"
    tracker = CostTracker(store=journal_url)
    tracker.charge(1, labels={text: text})
    report, shown = tracker.report(f"label:{text}"), text.replace("\x1b", r"\x1b")
    assert costs(report, f"label:{text}") == [(text, "1")]
    assert str(report).count(shown) == 2
    cells = [row[0].text for row in ElementTree.fromstring(report._repr_html_()).iter("tr")]
    assert cells == [f"label:{shown}", shown, "total"]
    cells = [row[0] for row in csv.reader(io.StringIO(report.to_csv()))]
    assert cells == [f"label:'{shown}", f"'{shown}"]
