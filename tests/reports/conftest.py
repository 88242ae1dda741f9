import time
from datetime import datetime

import pytest

from executionkit_integrations import CostTracker
from tests.reports.calls import handler_for, spend
from tests.reports.command_line import main


@pytest.fixture(autouse=True)
def set_clock(monkeypatch):
    """Holds the clock still, so that no period turns during a test."""

    def set_to(moment):
        seconds = datetime.fromisoformat(moment).timestamp()
        monkeypatch.setattr(time, "time", lambda: seconds)

    set_to("2031-03-12T10:30Z")
    return set_to


@pytest.fixture
def make_company(set_clock, provider):
    """1.30 in March 2031: 0.60 by alice on two days, 0.20 by bob and 0.50 by the company."""

    def make(store):
        company = CostTracker(name="acme", max_cost=10, per="month", store=store)
        alice = handler_for(company.child("alice", max_cost=0.8, per="day"))
        bobs_run = handler_for(company.child("bob").child(max_cost=1))
        set_clock("2031-02-28T10:30Z")
        spend(provider, alice, model="old", output=700)
        set_clock("2031-03-11T10:30Z")
        spend(provider, alice, model="big", step="plan", output=400)
        set_clock("2031-03-12T10:30Z")
        details = {"input_tokens": 1500, "cache_read_tokens": 1200, "reasoning_tokens": 50}
        spend(provider, alice, model="small", step="plan", output=200, **details)
        spend(provider, bobs_run, model="big", step="act", output=200)
        company.charge(0.5, step="search")
        return company

    return make


@pytest.fixture
def make_teams():
    """15 in all: red has 1 of its own, ann 2 and bob 4; blue has cy's 5; the company has 3."""

    def make(store):
        company = CostTracker(name="acme", store=store)
        company.charge(3, step="rent")
        company.child("red").charge(1, step="plan")
        company.child("red").child("ann").charge(2, step="plan")
        company.child("red").child("bob").charge(4, step="act")
        company.child("blue").child("cy").charge(5, step="act")
        return company

    return make


@pytest.fixture(params=["sqlite", "postgres"])
def journal_url(request):
    """A store that keeps a journal."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty directory. Returns its output, with single spaces."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        code = main(list(arguments))
        text = "".join(capsys.readouterr())
        assert code == status, text
        return "\n".join(" ".join(line.split()) for line in text.splitlines()) + "\n"

    return run_command
