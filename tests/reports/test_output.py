import csv
import io
import json
from contextlib import redirect_stdout
from decimal import Decimal
from xml.etree import ElementTree

import pytest

from executionkit_integrations import CostTracker, CostWarning
from tests.reports.calls import handler_for, running_call, spend

MOST_ROWS = 500


def report_of(amounts, by="step"):
    tracker = CostTracker()
    for name, amount in amounts.items():
        (tracker.child(name) if by == "budget" else tracker).charge(amount, step=name)
    return tracker.report(by)


def printed(report, encoding="utf-8"):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding, newline="\n")) as stream:
        print(report, flush=True)
    return stream.buffer.getvalue().decode(encoding).splitlines()


def test_the_table_has_a_bar_for_each_row_and_only_the_columns_in_use(make_company):
    expected = """\
2031-03-01 to 2031-03-31
model   cost  share                    calls  tokens in  tokens out  cache read  reasoning
──────────────────────────────────────────────────────────────────────────────────────────
big     0.60    46%  ███████░░░░░░░░░      2         20         600
(none)  0.50    38%  ██████░░░░░░░░░░      1
small   0.20    15%  ██░░░░░░░░░░░░░░      1      1,500         200       1,200         50
──────────────────────────────────────────────────────────────────────────────────────────
total   1.30                               4      1,520         800       1,200         50
"""
    assert printed(make_company(None).report()) == expected.splitlines()


def test_an_empty_report_prints_and_exports():
    report = CostTracker().report()
    assert printed(report)[-1].split() == ["total", "0.00", "0"]
    assert json.loads(report.to_json()) == []
    assert report.to_csv().splitlines()[0].startswith("model,cost,estimated,input_tokens,")


def test_tiny_costs_never_print_as_zero():
    report = report_of({"a": 1234.5, "b": "3e-12"})
    assert [line.split()[:3] for line in printed(report)[2:4]] == [
        ["a", "1,234.500000000000", "99%"],
        ["b", "0.000000000003", "<1%"],
    ]
    assert "\nb,0.000000000003," in report.to_csv()
    assert json.loads(report.to_json())[1]["cost"] == "0.000000000003"


def test_exports_hold_the_same_rows(make_company):
    report = make_company(None).report(["day", "budget"])
    expected = [{key: str(value) for key, value in row.items()} for row in report.to_dicts()]
    assert list(csv.DictReader(io.StringIO(report.to_csv()))) == expected
    amounts = ("cost", "estimated")
    parsed = [row | {k: Decimal(row[k]) for k in amounts} for row in json.loads(report.to_json())]
    assert parsed == report.to_dicts()


@pytest.mark.parametrize(
    ("name", "shown", "width"),
    [
        ("a\nb\tc\r", r"a\nb\tc\r", 9),
        ("\x1b[2J\x9b\x7f", r"\x1b[2J\x9b\x7f", 15),
        ("\u202eevil\u2028", r"\u202eevil\u2028", 16),
        ("検索ツール", "検索ツール", 10),
        ("cafe\u0301 🙂", "cafe\u0301 🙂", 7),
        ("שלום", "שלום\u200e", 4),
        ("a" * 100 + "z" * 100, "a" * 30 + "..." + "z" * 30, 63),
    ],
)
def test_names_stay_text_and_aligned_in_a_terminal(name, shown, width):
    lines = printed(report_of({name: 2, "x" * 20: 1}))
    assert lines[2].startswith(shown + " " * max(20 - width, 0) + "  2.00")
    assert lines[3].startswith("x" * 20 + " " * max(width - 20, 0) + "  1.00")


@pytest.mark.parametrize(("encoding", "shown"), [("ascii", r"\xe9\u691c"), ("cp1252", r"é\u691c")])
def test_a_report_prints_on_a_stream_that_is_not_utf_8(encoding, shown):
    lines = printed(report_of({"é検": 3, "b": 1}), encoding)
    assert lines[2].startswith(f"{shown}  3.00    75%  ############....")
    assert len(set(map(len, lines))) == 1


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\uff1d1+1"])
def test_a_name_is_no_formula_in_csv(name):
    [row] = csv.DictReader(io.StringIO(report_of({name: 1}).to_csv()))
    assert row["step"] == f"'{name}"


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " ", ":", "~", "^", "\uff1b"])
@pytest.mark.parametrize("formula", ["=1+1", "-1+1", "+A1", "@SUM(A1)", " =1", '"=1"', "\uff1d1"])
def test_a_name_is_no_formula_whatever_the_readers_separator(separator, formula):
    tracker = CostTracker()
    for name in (f"y{separator}{formula}{separator}", separator + formula, formula):
        tracker.child(name).charge(1, step=name)
    for by in ("step", ["step", "budget"], ["budget", "model"]):
        rows = csv.reader(io.StringIO(tracker.report(by).to_csv()), delimiter=separator)
        starts = {cell.lstrip()[:1] for row in rows for cell in row}
        assert not starts & set("=+-@\uff1d")


@pytest.mark.parametrize("name", ["gpt-4o", "ann@example.com", "c++", "chat/-100", "a=b", " 'x"])
def test_ordinary_names_are_exported_as_they_are(name):
    [row] = csv.DictReader(io.StringIO(report_of({name: 1}).to_csv()))
    assert row["step"] == name


def test_csv_spells_out_control_characters_and_json_keeps_them():
    name = '\t=1,"x"\r\n\x1b\ud800'
    report = report_of({name: 1}, "budget")
    [row] = csv.DictReader(io.StringIO(report.to_csv()))
    assert row["budget"] == r'default/"\t=1,""x""\r\n\x1b\ud800"'
    assert report.to_json().isascii()
    assert json.loads(report.to_json())[0]["budget"] == report.to_dicts()[0]["budget"]


def test_names_stay_text_in_html():
    name = '</td><script>alert("x")</script>&amp;'
    page = ElementTree.fromstring(report_of({name: 3, "b": 1})._repr_html_())
    rows = [[cell.text for cell in row][:3] for row in page.iter("tr")]
    assert rows == [
        ["step", "cost", "share"],
        [name, "3.00", "75%"],
        ["b", "1.00", "25%"],
        ["total", "4.00", None],
    ]
    bars = [bar.get("style").partition(";")[0] for bar in page.findall(".//td/div/div")]
    assert bars == ["width:75.0%", "width:25.0%"]


def test_a_long_table_is_folded_and_exports_are_not():
    report = report_of({f"user {n}": 1 for n in range(MOST_ROWS + 30)}, "budget")
    assert printed(report)[-3].split()[:3] == ["(30", "more)", "30.00"]
    assert "(30 more)" in report._repr_html_()
    assert len(report.to_dicts()) == MOST_ROWS + 30


def test_a_table_names_the_rest_once_and_is_not_folded_again():
    tracker = CostTracker()
    for number in range(MOST_ROWS + 30):
        tracker.child(f"user {number}").charge(1)
    lines = printed(tracker.report(["budget", "step"], top=MOST_ROWS + 20))
    assert lines[-3].split()[:3] == ["(10", "more)", "10.00"]


def test_a_tracker_prints_as_one_line(store_url, make_company, provider):
    company = make_company(store_url)
    with pytest.warns(CostWarning):
        spend(provider, handler_for(company, tokenizer=str.split), output=200, usage="never")
    with running_call(provider, company):
        line, usage = str(company), company.usage
    money, tokens, period = line.split("; ")
    assert money == (
        "Budget 'acme': spent 1.50 of 10.00 (15%) in 5 calls, 0.20 of it estimated, "
        "with 0.10 reserved"
    )
    assert tokens == f"{usage.input_tokens:,} tokens in, 1,000 out"
    assert period == "renews 2031-04-01 00:00+00:00"


def test_a_tracker_prints_tiny_costs_and_odd_names(provider):
    tracker = CostTracker(name="a\nb", max_cost=1)
    spend(provider, handler_for(tracker, input_rate=3e-9, output_rate=0))
    assert str(tracker) == (
        r"Budget 'a\nb': spent 0.00000003 of 1.00 (<1%) in 1 call; 10 tokens in, 100 out"
    )
