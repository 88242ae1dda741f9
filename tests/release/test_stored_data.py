"""What a released version stored opens whole, before this one's first write and after it."""

import pytest

from tests.loopback import Reply
from tests.release import programs
from tests.release.conftest import LATEST, on_every_store, on_latest_stores

REPLY = Reply(input_tokens=1000, output_tokens=90, cache_read_tokens=200, reasoning_tokens=30)
# The current period's table has gained the projection, so its figures are compared as CSV and JSON.
FLAGS = [
    ("--format", "csv"),
    ("--format", "json"),
    ("--format", "table", "--budget", "acme", "ann", "--all", "--since", "2000-01-01"),
    ("--since", "2000-01-01", "--until", "2999-01-01"),
    ("--by", "model", "step"),
    ("--by", "budget,day", "--since", "2000-01-01", "--format", "csv"),
    ("--by", "step", "--by", "budget", "--budget", "acme", "--format", "json"),
]


def before_and_after_a_write(store):
    yield
    programs.override_cap(store, ("bob",), None)
    yield


@on_every_store
def test_reports_are_the_same(released, store, provider):
    provider.reply = REPLY
    released.run(programs.write_history, store, provider.url)
    expected = released.run(programs.reports, store)
    assert float(expected[(), "month", "day", "2000-01-01"][0]) == 4.450000000005
    for _ in before_and_after_a_write(store):
        assert programs.reports(store) == expected


@on_latest_stores
def test_the_command_line_takes_the_same_flags_and_prints_the_same(released, store, provider):
    provider.reply = REPLY
    released.run(programs.write_history, store, provider.url)
    expected = [released.run(programs.command_line, "report", store, *flags) for flags in FLAGS]
    assert {status for status, _ in expected} == {0}
    for _ in before_and_after_a_write(store):
        for flags, output in zip(FLAGS, expected, strict=True):
            assert programs.command_line("report", store, *flags) == output, flags


@pytest.mark.parametrize("released", [LATEST], indirect=True)
def test_the_command_line_fails_with_the_same_statuses(released, sqlite_url):
    released.run(programs.charge, sqlite_url, (), 1)
    for flags, status in [(("--by", "colour"), 2), (("--budget", "nobody"), 1)]:
        assert released.run(programs.command_line, "report", sqlite_url, *flags) == (status, "")
        assert programs.command_line("report", sqlite_url, *flags) == (status, "")


@on_latest_stores
def test_overrides_and_credits_hold_and_an_id_still_counts_once(released, store, provider):
    released.run(programs.override_cap, store, ("ann",), 3)
    released.run(programs.credit, store, ("ann",), 5, programs.ODD_NAME)
    released.run(programs.credit, store, ("ann",), 1, None)
    released.run(programs.override_cap, store, ("bob",), 0)
    assert programs.status(store, ("ann",))["max_cost"] == 9

    programs.credit(store, ("ann",), 5, programs.ODD_NAME)
    assert programs.status(store, ("ann",))["max_cost"] == 9
    programs.credit(store, ("ann",), 2, "another")
    assert programs.status(store, ("ann",))["max_cost"] == 11
    assert programs.ask(store, provider.url, ("bob",)).startswith("BudgetExceededError")
    assert not provider.requests


@on_every_store
def test_an_alert_that_has_fired_does_not_fire_again(released, store):
    assert released.run(programs.alerts_fired_by_a_charge, store, 300) == [0.5]
    assert programs.alerts_fired_by_a_charge(store, 1) == []
    assert programs.alerts_fired_by_a_charge(store, 100) == [0.8]


@on_every_store
def test_a_reset_erases_what_a_release_stored(released, store):
    released.run(programs.charge, store, ("ann", "drafts"), 2)
    programs.reset(store, ("ann",))
    assert programs.status(store, ("ann", "drafts"))["total_cost"] == 0
    assert programs.budget(store, ("ann",)).report(since="2000-01-01").total == 0
    assert programs.status(store)["total_cost"] == 2


@on_every_store
def test_the_reservations_that_a_killed_worker_left_still_count(released, store, provider):
    """Ann's has lapsed, Bob's is overdue but nobody has lapsed it yet, and the third is open."""
    with provider.hold():
        for number, (name, lease) in enumerate([("ann", 0), ("cy", 60), ("bob", 0)], start=1):
            released.run(programs.set_released_lease, lease)
            released.run(programs.start_asking, store, provider.url, (name,))
            provider.wait_for_held(number)
        released.kill()
    budgets = [(), ("ann",), ("bob",), ("cy",)]
    expected = [released.run(programs.status, store, names) for names in budgets]
    root, ann, bob, cy = expected
    assert root["reserved"] == cy["reserved"] > 0
    assert root["estimated_part"] / 2 == ann["estimated_part"] == bob["estimated_part"] > 0
    for _ in before_and_after_a_write(store):
        assert [programs.status(store, names) for names in budgets] == expected

    programs.charge(store, ("dee",), 1)
    assert programs.status(store)["reserved"] == root["reserved"]
    assert programs.status(store)["total_cost"] == pytest.approx(root["total_cost"] + 1)
    assert float(programs.budget(store).report().total) == pytest.approx(root["total_cost"] + 1)
