from datetime import datetime

import pytest

from executionkit_integrations import CallUsage, CostTracker
from executionkit_integrations._values import periods as _periods
from tests.core.calls import metered, spend


@pytest.fixture(autouse=True)
def set_clock(monkeypatch):
    """Holds the clock still, so that no period turns during a test."""

    def set_to(moment):
        seconds = datetime.fromisoformat(moment).timestamp()
        monkeypatch.setattr(_periods, "wall_clock", lambda: seconds)

    set_to("2031-03-12T10:30Z")
    return set_to


@pytest.fixture
def make_company(set_clock):
    """1.30 in March 2031: 0.60 by alice on two days, 0.20 by bob and 0.50 by the company."""

    def make(store):
        company = CostTracker(name="acme", max_cost=10, per="month", store=store)
        alice = metered(company.child("alice", max_cost=0.8, per="day"))
        set_clock("2031-02-28T10:30Z")
        spend(alice, model="old", output=700)
        set_clock("2031-03-11T10:30Z")
        spend(alice, model="big", step="plan", output=400)
        set_clock("2031-03-12T10:30Z")
        spend(alice, model="small", step="plan", usage=CallUsage(1500, 200, 1200, 0, 50))
        spend(metered(company.child("bob").child(max_cost=1)), model="big", step="act", output=200)
        company.charge(0.5, step="search")
        return company

    return make
