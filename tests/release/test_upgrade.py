"""During an upgrade, a released worker and a current one share one budget."""

import sqlite3
from contextlib import closing, contextmanager

import pytest

from tests.loopback import Reply
from tests.release import programs

COST = 0.1
ANN = ("ann",)


@pytest.fixture(autouse=True)
def priced_reply(provider):
    provider.reply = Reply(input_tokens=1000, output_tokens=90)


@contextmanager
def open_call(worker, store, provider, *options):
    with provider.hold():
        worker.run(programs.start_asking, store, provider.url, ANN, *options)
        provider.wait_for_held(1)
        yield
    assert worker.run(programs.finish_asking) is None


def end_leases(store):
    """Age each lease as a minute's silence would, and count them. This follows format 1."""
    if store.startswith("sqlite"):
        with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as db, db:
            return db.execute("UPDATE holds SET lease_end = 1").rowcount
    import redis

    key = "executionkit:{acme}:leases"
    with redis.Redis.from_url(store) as client:
        holds = client.zrange(key, 0, -1)
        for hold in holds:
            client.zadd(key, {hold: 1}, xx=True)
        return len(holds)


def lapse(worker, store):
    """Have this worker lapse the open call. A write does it, if a read has not."""
    assert end_leases(store) == 1
    assert worker.run(programs.status, store)["reserved"] == 0
    worker.run(programs.charge, store, ("bob",), 0)
    assert end_leases(store) == 0


def money(worker, store, names=()):
    status = worker.run(programs.status, store, names)
    return status["total_cost"], status["estimated_part"], status["reserved"]


def assert_agree(workers, store):
    first, second = workers
    assert first.run(programs.reports, store) == second.run(programs.reports, store)


def test_they_share_one_cap(workers, store, provider):
    outcomes = [worker.run(programs.ask, store, provider.url, ANN, 0.25) for worker in workers * 3]
    assert outcomes == [None] * 3 + ["BudgetExceededError"] * 3
    assert len(provider.bill) == 3
    assert money(workers[0], store) == (0.3, 0, 0)
    assert_agree(workers, store)


def test_each_sees_the_others_reservation(workers, store, provider):
    holder, other = workers
    room_for_one = (0.15, "before_limit")
    with open_call(holder, store, provider, *room_for_one):
        assert money(other, store, ANN) == money(holder, store, ANN)
        assert money(other, store)[2] >= 0.09
        assert other.run(programs.ask, store, provider.url, ANN, *room_for_one) == "BudgetBusyError"
    assert money(other, store) == (COST, 0, 0)


def test_each_lapses_the_others_call_and_a_late_settle_corrects_it(workers, store, provider):
    holder, other = workers
    with open_call(holder, store, provider):
        lapse(other, store)
        total, estimated, reserved = money(other, store, ANN)
        assert total == estimated > 0 == reserved
        assert_agree(workers, store)
    assert money(other, store) == money(other, store, ANN) == (COST, 0, 0)
    assert other.run(programs.status, store)["usage"]["llm_calls"] == 1
    assert_agree(workers, store)


def test_a_late_settle_does_not_take_back_an_estimate_that_was_reset(workers, store, provider):
    holder, other = workers
    with open_call(holder, store, provider):
        lapse(other, store)
        other.run(programs.reset, store, ANN)
    assert money(other, store) == money(other, store, ANN) == (COST, 0, 0)
    assert_agree(workers, store)


def test_each_resets_what_the_other_spent(workers, store):
    spender, other = workers
    spender.run(programs.charge, store, ("ann", "drafts"), 1)
    other.run(programs.reset, store, ANN)
    assert money(spender, store, ("ann", "drafts")) == money(spender, store, ANN) == (0, 0, 0)
    assert money(spender, store) == (1, 0, 0)
    assert_agree(workers, store)


def test_an_alert_fires_in_only_one_of_them(workers, store):
    first, second = workers
    assert first.run(programs.alerts_fired_by_a_charge, store, 250) == 1
    assert second.run(programs.alerts_fired_by_a_charge, store, 1) == 0
