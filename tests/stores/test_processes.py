"""Real calls from other processes: many at once, killed, forked and pickled."""

import asyncio
import itertools
import multiprocessing
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing

import pytest

from executionkit_integrations import (
    BudgetExceededError,
    CostTracker,
    StoreUnavailableError,
)
from executionkit_integrations._tracker import writer
from tests.loopback import langchain_models
from tests.stores.calls import CALLERS, COST, RATES, REPLY, LangChainCaller, billed
from tests.stores.helpers import forking, in_processes, on_stores, wait_until


@pytest.fixture(autouse=True)
def _one_price(provider):
    provider.reply = REPLY


@on_stores("redis", in_matrix=["sqlite", "postgres"])
def test_4_processes_with_32_calls_each_end_within_one_call_of_the_cap(provider, shared_url):
    cap = 10.05
    tracker = CostTracker(
        name="acme", max_cost=cap, per="month", store=shared_url, store_timeout=60
    )
    clients = [caller(provider, tracker.child(caller.__name__)) for caller in CALLERS]

    def until_refused(client):
        with pytest.raises(BudgetExceededError):  # noqa: PT012
            while True:
                client.ask()

    async def auntil_refused(client):
        with pytest.raises(BudgetExceededError):  # noqa: PT012
            while True:
                await client.aask()

    async def in_tasks(client):
        await asyncio.gather(*[auntil_refused(client) for _ in range(32)])

    def work(number):
        client = clients[number % 2]
        if number < 2:
            asyncio.run(in_tasks(client))
        else:
            with ThreadPoolExecutor(32) as pool:
                list(pool.map(until_refused, [client] * 32))

    provider.reply = lambda _: (provider.wait_for_requests(64), REPLY)[1]
    in_processes(4, work)
    assert provider.peak_in_flight >= 64
    assert cap <= billed(provider) < cap + COST
    assert (tracker.total_cost, tracker.reserved, tracker.estimated_part) == (
        billed(provider),
        0,
        0,
    )


@on_stores("sqlite", in_matrix=["postgres", "redis"])
def test_a_killed_calls_reservation_becomes_estimated_spend(provider, shared_url, monkeypatch):
    monkeypatch.setattr(writer, "LEASE_SECONDS", 0.5)
    tracker = CostTracker(name="acme", max_cost=10, store=shared_url)
    client = LangChainCaller(provider, tracker)
    provider.script(REPLY, lambda _: (os.kill(worker.pid, signal.SIGKILL), REPLY)[1])
    worker = forking.Process(target=lambda: (client.ask(), client.ask()))
    worker.start()
    worker.join()
    assert worker.exitcode == -signal.SIGKILL

    wait_until(lambda: tracker.reserved == 0)
    status = tracker.status()
    assert status.estimated_part == pytest.approx(90 * RATES["output_rate"], rel=0.05)
    assert round(status.total_cost - status.estimated_part, 12) == COST


def test_a_living_call_keeps_its_reservation_past_the_lease(provider, shared_url, monkeypatch):
    monkeypatch.setattr(writer, "LEASE_SECONDS", 30.0)
    monkeypatch.setattr(writer, "RENEW_SECONDS", 0.0)
    # A timeout that no other test has gives it a writer whose first renewal is not yet timed.
    tracker = CostTracker(name="acme", store=shared_url, store_timeout=31)
    with ThreadPoolExecutor(1) as pool, provider.hold():
        pool.submit(LangChainCaller(provider, tracker).ask)
        provider.wait_for_held(1)
        assert tracker.reserved > 0
        # Only a renewal can bring the new length to the store.
        monkeypatch.setattr(writer, "LEASE_SECONDS", 0.0)
        wait_until(lambda: tracker.reserved == 0, seconds=20)
    assert (tracker.total_cost, tracker.estimated_part) == (COST, 0)


@pytest.mark.matrix
def test_kills_in_the_middle_of_writes_lose_no_settled_cost(shared_url):
    tracker = CostTracker(name="acme", store=shared_url)
    users = [tracker.child(f"user {number}") for number in range(8)]
    acknowledged = forking.RawArray("i", len(users))

    def write(number):
        for count in itertools.count(1):
            users[number].charge(1, step=f"step {count % 7}")
            acknowledged[number] = count

    for number in range(len(users)):
        writer = forking.Process(target=write, args=(number,))
        writer.start()
        wait_until(lambda number=number: acknowledged[number] > 20)
        writer.kill()
        writer.join()

    totals = [user.total_cost for user in users]
    assert all(total - seen in (0, 1) for total, seen in zip(totals, acknowledged, strict=True))
    rows = tracker.report(by="step").to_dicts()
    assert tracker.total_cost == sum(totals) == sum(row["cost"] for row in rows)
    if shared_url.startswith("sqlite"):
        with closing(sqlite3.connect(shared_url.removeprefix("sqlite:///"))) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.filterwarnings("ignore:.*ended early")
@on_stores("sqlite")
def test_a_fork_that_drops_its_copy_of_a_stream_leaves_the_cost_to_its_parent(provider, shared_url):
    tracker = CostTracker(store=shared_url)
    stream = LangChainCaller(provider, tracker).model.stream("hi", stream_usage=True)
    next(stream)
    in_processes(1, lambda _: stream.close())
    assert tracker.total_cost == 0
    list(stream)
    assert (tracker.total_cost, tracker.estimated_part) == (billed(provider), 0)


def ask_under(handler, url):
    return langchain_models.openai_chat(url).invoke("hi", {"callbacks": [handler]}).content


@on_stores("postgres")
def test_a_handler_counts_and_caps_in_a_process_pool(provider, shared_url):
    tracker = CostTracker(name="acme", store=shared_url)
    user = tracker.child("ann", max_cost=0.25, per="day")
    client = LangChainCaller(provider, user, stop="next_call")
    client.ask()
    with ProcessPoolExecutor(2, mp_context=forking) as pool:
        jobs = [pool.submit(ask_under, client.handler, provider.url) for _ in range(5)]
    errors = [job.exception() for job in jobs if job.exception()]
    assert [(type(error), error.budget) for error in errors] == [(BudgetExceededError, "ann")] * 3
    assert tracker.total_cost == billed(provider) == 0.3


@pytest.fixture(scope="module")
def spawned():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        yield pool


def test_a_tracker_counts_in_a_fresh_interpreter(shared_url, spawned):
    tracker = CostTracker(name="acme", store=shared_url, timezone="Europe/Paris", per="day")
    spawned.submit(tracker.child("ann").charge, 2).result()
    assert tracker.total_cost == 2


@pytest.mark.parametrize("caller", CALLERS)
def test_a_memory_tracker_in_a_fork_says_that_it_cannot_count(provider, caller):
    client = caller(provider, CostTracker(max_cost=1))
    with pytest.raises(StoreUnavailableError, match="memory of another process"):
        in_processes(1, lambda _: client.ask())
    assert not provider.requests


def test_a_pickled_memory_tracker_works_only_at_home(spawned):
    tracker = CostTracker()
    pickle.loads(pickle.dumps(tracker)).charge(1)
    with pytest.raises(StoreUnavailableError, match="memory of another process"):
        spawned.submit(tracker.charge, 1).result()
    assert tracker.total_cost == 1


def test_a_worker_whose_clock_is_45_days_fast_spoils_nothing(provider, shared_url):
    def company():
        return CostTracker(name="acme", max_cost=9, per="month", store=shared_url, retention_days=7)

    def run_fast(_):
        real_time = time.time
        time.time = lambda: real_time() + 45 * 86400
        company().child("fast").charge(1)

    tracker = company()
    tracker.charge(2)
    tracker.credit(1)
    with ThreadPoolExecutor(1) as pool, provider.hold():
        pool.submit(LangChainCaller(provider, tracker).ask)
        provider.wait_for_held(1)
        before = tracker.status()
        in_processes(1, run_fast)
        assert tracker.status() == before
    assert (before.total_cost, before.max_cost, before.reserved > 0) == (2, 10, True)
    assert [float(row["cost"]) for row in tracker.report(by="day").to_dicts()] == [2 + COST]


@pytest.mark.parametrize(
    ("shared_url", "before_the_patch"),
    [("sqlite", "import"), ("postgres", "tracker"), ("redis", "call and fork")],
    indirect=["shared_url"],
)
@pytest.mark.matrix
def test_gevent_can_patch_after_the_import(shared_url, pytestconfig, before_the_patch):
    command = [sys.executable, "-m", "tests.stores.green", shared_url, before_the_patch]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, timeout=60)
    status = CostTracker(name="acme", store=shared_url).child("ann").status()
    assert (status.total_cost, status.reserved) == (1, 0)
