"""The projection, the HTML page, and progress on a terminal."""

import os
import pty
import re
import sys
from html.parser import HTMLParser

import pytest

from executionkit_integrations import CostTracker
from executionkit_integrations._books.books import Books
from tests.reports.command_line import main


class Page(HTMLParser):
    """`text` has the page's pieces of text, each between bars."""

    def __init__(self, source):
        super().__init__()
        self.source, self.text, self.tags = source, "|", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        if data.strip() and self.lasttag != "style":
            self.text += f"{data}|"


@pytest.fixture
def page(capsys):
    def make(*arguments):
        assert main(["report", *arguments, "--format", "html"]) == 0
        return Page(capsys.readouterr().out)

    return make


@pytest.mark.parametrize(
    ("per", "zone", "moment", "projected"),
    [
        (None, "UTC", "2031-03-12T10:30Z", None),
        ("hour", "Asia/Kolkata", "2031-03-12T10:45Z", 24),
        ("day", "Asia/Tokyo", "2031-03-12T03:00Z", 12),
        ("day", "Europe/Paris", "2031-03-30T00:00Z", 6 * 23),  # The clocks skip an hour.
        ("week", "UTC", "2031-03-12T00:00Z", 21),
        ("month", "UTC", "2031-04-11T00:00Z", 18),
        ("hour", "UTC", "2031-04-11T00:00Z", 6 * 3600),
    ],
)
def test_the_projection_keeps_the_pace_so_far(set_clock, per, zone, moment, projected):
    set_clock(moment)
    tracker = CostTracker(per=per, timezone=zone)
    tracker.charge(6)
    assert tracker.status().projected == projected


def test_the_page_shows_spend_against_the_cap_and_what_was_dearest(shared_url, make_company, page):
    make_company(shared_url)
    shown = page(shared_url)
    for part in [
        "|acme|2031-03-01 to 2031-03-31|Spent this month|1.30|13% of the cap|Cap|10.00|8.70 left|",
        "|Projected at this pace|3.52|35% of the cap|Calls|4|",
        "|cap 10.00|",
        "|2031-03-11: 0.40|2031-03-12: 0.90|",
        "|Dearest budgets|alice|0.60|46%|acme|0.50|38%|bob|0.20|15%|",
        "|Dearest models|big|0.60|46%|(no model)|0.50|38%|small|0.20|15%|",
        "|Dearest steps|plan|0.60|46%|search|0.50|38%|act|0.20|15%|",
    ]:
        assert part in shown.text
    assert not re.search(r"\b(src|href)=|url\(|@import|<script", shown.source)


def test_the_page_for_a_daily_budget_and_for_chosen_days(sqlite_url, make_company, page):
    make_company(sqlite_url)
    alice = page(sqlite_url, "--budget", "acme", "alice").text
    assert "|2031-02-11 to 2031-03-12|Spent today|0.20|25% of the cap|" in alice
    assert "|cap 0.80|2031-02-28: 0.70|2031-03-11: 0.40|2031-03-12: 0.20|" in alice
    february = page(sqlite_url, "--until", "2031-02-28").text
    assert "|Until 2031-02-28|Spent in these days|0.70|" in february
    assert "cap" not in february
    for days in ("--since=2032-01-01", "--since=9999-12-31", "--until=0001-01-01"):
        assert "|Nothing was spent.|" in page(sqlite_url, days).text


def test_many_top_budgets_share_one_section(sqlite_url, page):
    for number in range(1, 11):
        CostTracker(name=f"user{number}", store=sqlite_url).charge(number)
    text = page(sqlite_url, "--top", "2").text
    assert "|10 budgets|" in text
    assert "|user10|10.00|18%|user9|9.00|16%|(8 more)|36.00|65%|" in text


@pytest.mark.parametrize(("options", "times"), [((), 3), (("--by", "budget", "step"), 2)])
def test_names_stay_text_on_the_page(sqlite_url, page, options, times):
    name = "<img src=x onerror=alert(1)>&amp;$body検"
    CostTracker(name=name, store=sqlite_url).charge(1, step=name)
    shown = page(sqlite_url, *options)
    assert shown.text.count(f"|{name}") == times
    assert "img" not in shown.tags
    assert shown.source.isascii()


def test_a_long_command_shows_progress_on_a_terminal_and_wipes_it(sqlite_url, monkeypatch):
    CostTracker(store=sqlite_url).charge(1)
    screen, terminal = pty.openpty()
    drawn, read = [], Books.read

    def read_once_progress_shows(*arguments):
        if not drawn:
            drawn.append(os.read(screen, 100))
        return read(*arguments)

    monkeypatch.setattr(Books, "read", read_once_progress_shows)
    with open(terminal, "w") as stream, open(screen, "rb"):
        monkeypatch.setattr(sys, "stderr", stream)
        assert main(["report", sqlite_url]) == 0
        drawn.append(os.read(screen, 1000))
    assert drawn[0].startswith(b"\rReading the store: ")
    assert drawn[1].endswith(b"  \r")
