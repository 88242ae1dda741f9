# ruff: noqa: E501 (a table reads best with one case on each line)
from datetime import datetime

import pytest

from executionkit_integrations import BudgetExceededError, CostTracker
from tests.reports.calls import handler_for, running_call, spend


@pytest.fixture
def set_clock(monkeypatch):
    def set_to(moment):
        seconds = datetime.fromisoformat(moment).timestamp()
        monkeypatch.setattr("time.time", lambda: seconds)

    return set_to


@pytest.mark.parametrize(
    ("per", "zone", "first", "last", "turns"),
    [
        ("day", "Europe/Paris", "2027-03-28T00:00+01", "2027-03-28T23:59+02", "2027-03-29T00:00+02"),
        ("day", "Europe/Paris", "2027-10-31T00:00+02", "2027-10-31T23:59+01", "2027-11-01T00:00+01"),
        # The hour that comes twice, and a midnight that never comes.
        ("hour", "Europe/Paris", "2027-10-31T02:00+02", "2027-10-31T02:59+02", "2027-10-31T02:00+01"),
        ("day", "America/Havana", "2027-03-13T00:00-05", "2027-03-13T23:59-05", "2027-03-14T01:00-04"),
        ("hour", "Asia/Kathmandu", "2027-01-01T04:15Z", "2027-01-01T05:14Z", "2027-01-01T05:15Z"),
        ("week", "UTC", "2026-12-28T00:00Z", "2027-01-03T23:59Z", "2027-01-04T00:00Z"),
        ("month", "Asia/Tokyo", "2028-02-01T00:00+09", "2028-02-29T23:59+09", "2028-03-01T00:00+09"),
    ],
)  # fmt: skip
def test_a_period_runs_from_its_first_minute_to_its_last(
    provider, store_url, set_clock, per, zone, first, last, turns
):
    tracker = CostTracker(max_cost=0.2, per=per, timezone=zone, store=store_url)
    handler = handler_for(tracker, stop="next_call")
    for moment in (first, last):
        set_clock(moment)
        spend(provider, handler)
    with pytest.raises(BudgetExceededError, match="It renews at") as caught:
        spend(provider, handler)
    assert caught.value.resets_at.timestamp() == datetime.fromisoformat(turns).timestamp()

    set_clock(turns)
    spend(provider, handler)
    assert tracker.total_cost == 0.1
    assert sum(row["calls"] for row in tracker.report(since="2026-01-01").to_dicts()) == 3


def test_a_call_belongs_to_the_period_in_which_it_started(provider, store_url, set_clock):
    company = CostTracker(per="month", store=store_url)
    user = company.child("ann", max_cost=0.1, per="day")
    set_clock("2027-05-10T23:59Z")
    # The block would raise at its end if the call's cost counted against the new day's cap.
    with running_call(provider, user):
        set_clock("2027-05-11T00:01Z")
        assert (user.reserved, company.reserved) == (0, 0.1)
    assert (user.total_cost, company.total_cost, company.reserved) == (0, 0.1, 0)


def test_totals_do_not_depend_on_the_period_that_the_writer_used(store_url):
    company = CostTracker(store=store_url)
    company.child("ann", per="day").charge(1)
    totals = [company.child("ann", per=per).total_cost for per in (None, "month", "week", "hour")]
    assert totals == [1] * 4
