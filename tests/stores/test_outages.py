"""Real calls while the store is down, locked, full or hanging."""

import asyncio
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from executionkit_integrations import BudgetExceededError, CostTracker, StoreUnavailableError
from executionkit_integrations._tracker import shared_client, writer
from tests.stores.books import balance, books_at
from tests.stores.calls import CALLERS, COST, REPLY, LangChainCaller, billed
from tests.stores.helpers import eventually, forking, in_processes, wait_until
from tests.stores.outages import OUTAGES, owe_a_charge, place_of, server_hanging, sqlite_locked
from tests.stores.proxy import Proxy

TIMEOUT = 0.3


class TimeLimitError(Exception):
    pass


@pytest.fixture
def outage(request, provider):
    provider.reply = REPLY
    url, place = place_of(request.param.split()[0], request)

    def tracker(**options):
        made = CostTracker(name="acme", store=url, store_timeout=TIMEOUT, **options)
        eventually(lambda: made.total_cost)
        return made

    return SimpleNamespace(url=url, tracker=tracker, lasting=partial(OUTAGES[request.param], place))


def in_outages(names, callers):
    """The frameworks alternate, as neither has code of its own for any one outage."""
    pairs = zip(names, itertools.cycle(callers))
    return pytest.mark.parametrize(("outage", "caller"), list(pairs), indirect=["outage"])


@in_outages(OUTAGES, CALLERS)
def test_calls_are_refused_unsent_and_resume_afterwards(provider, outage, caller):
    tracker = outage.tracker(max_cost=10)
    client = caller(provider, tracker)
    eventually(client.ask)
    with outage.lasting():
        with pytest.raises(StoreUnavailableError):
            client.ask()
        with pytest.raises(StoreUnavailableError):
            asyncio.run(client.aask())
    assert len(provider.requests) == 1

    eventually(client.ask)
    status = eventually(tracker.status)
    assert (status.total_cost, status.reserved) == (billed(provider), 0) == (2 * COST, 0)


@in_outages(["sqlite locked", "redis hanging", "postgres down"], CALLERS[::-1])
def test_an_option_lets_calls_through_and_they_count_afterwards(provider, outage, caller, caplog):
    tracker = outage.tracker(max_cost=0.25, on_store_error="allow")
    client = caller(provider, tracker)
    client.ask()
    with outage.lasting():
        assert [client.ask(), asyncio.run(client.aask()), client.ask()] == [REPLY.text] * 3
        assert "cannot be used" in caplog.text

    status = eventually(tracker.status)
    assert (status.total_cost, status.reserved) == (billed(provider), 0) == (0.4, 0)
    with pytest.raises(BudgetExceededError):  # A call that misses our short timeout gets through.
        wait_until(lambda: not client.ask(), seconds=10)


@in_outages(OUTAGES, CALLERS[::-1])
def test_a_failed_settle_keeps_the_reply_and_lands_once_by_itself(provider, outage, caller):
    client = caller(provider, outage.tracker(max_cost=10))
    with ThreadPoolExecutor(2) as pool, provider.hold():
        replies = [
            pool.submit(eventually, client.ask),
            pool.submit(eventually, lambda: asyncio.run(client.aask())),
        ]
        provider.wait_for_held(2)
        with outage.lasting():
            provider.release()
            assert [reply.result() for reply in replies] == [REPLY.text] * 2

    wait_until(lambda: balance(books_at(outage.url), "acme") == (2 * 10**11, 0))
    assert eventually(client.handler.tracker.status).total_cost == billed(provider)


@pytest.mark.parametrize("outage", ["redis down"], indirect=True)
def test_what_is_owed_counts_against_the_very_next_call(provider, outage):
    tracker = outage.tracker(max_cost=1)
    client = LangChainCaller(provider, tracker)
    with outage.lasting():
        tracker.charge(1)
    with pytest.raises(BudgetExceededError):
        eventually(client.ask)
    assert not provider.requests


async def test_a_crowd_is_refused_together_not_one_timeout_after_another(server):
    tracker = CostTracker(store=server.url, store_timeout=0.05)
    with server_hanging(server):
        crowd = asyncio.gather(*[tracker.astatus() for _ in range(1000)], return_exceptions=True)
        errors = await asyncio.wait_for(crowd, 10)
    assert [type(error) for error in errors] == [StoreUnavailableError] * 1000


async def test_the_last_of_a_crowd_is_not_refused_by_a_store_that_keeps_answering(
    sqlite_url, monkeypatch
):
    tracker = CostTracker(store=sqlite_url, store_timeout=0.5)
    eventually(tracker.status)
    books = tracker._budget.client.books
    read = books.read
    monkeypatch.setattr(writer, "_MOST_AT_ONCE", 1)
    monkeypatch.setattr(books, "read", lambda *where: (time.sleep(0.02), read(*where))[1])
    await asyncio.gather(*[tracker.astatus() for _ in range(35)])


def test_past_a_bound_of_unwritten_costs_calls_and_charges_are_refused(
    provider, tmp_path, sqlite_url, monkeypatch
):
    monkeypatch.setattr(shared_client, "MOST_OWED", 4)
    provider.reply = REPLY
    tracker = CostTracker(store=sqlite_url, store_timeout=0.1, on_store_error="allow")
    client = LangChainCaller(provider, tracker)
    eventually(tracker.status)
    with sqlite_locked(tmp_path / "spend.db"):
        tracker.charge(1)
        assert [client.ask() for _ in range(3)] == [REPLY.text] * 3
        for refused in (client.ask, client.ask, lambda: tracker.charge(1)):
            with pytest.raises(StoreUnavailableError, match="4 costs are waiting"):
                refused()
        assert len(tracker._budget.client._writer.jobs) == 4
    assert eventually(tracker.status).total_cost == 1 + billed(provider) == 1.3


def test_a_settle_that_a_signal_interrupts_still_lands(tmp_path, sqlite_url):
    tracker = CostTracker(store=sqlite_url, store_timeout=3600)
    tracker.charge(1)

    def interrupt():
        wait_until(lambda: tracker._budget.client._writer.jobs)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def time_limit(*_):
        raise TimeLimitError

    def work(_):
        signal.signal(signal.SIGUSR1, time_limit)
        with sqlite_locked(tmp_path / "spend.db"):
            threading.Thread(target=interrupt).start()
            with pytest.raises(TimeLimitError):
                tracker.charge(2)
        return tracker.total_cost

    assert in_processes(1, work) == [3]


def test_a_refused_tree_does_not_hold_up_the_others(provider, shared_redis, redis_url):
    provider.reply = REPLY
    shared_redis.command("SET", "executionkit:{newer}:format", "3")
    newer, fine = (
        CostTracker(name=name, store=redis_url, max_cost=COST, on_store_error="allow")
        for name in ("newer", "fine")
    )
    LangChainCaller(provider, newer).ask()
    client = LangChainCaller(provider, fine, stop="next_call")
    client.ask()
    LangChainCaller(provider, newer).ask()
    with pytest.raises(BudgetExceededError):
        client.ask()
    assert fine.total_cost == COST

    shared_redis.command("DEL", "executionkit:{newer}:format")
    assert newer.total_cost == 2 * COST


def test_a_wrong_password_does_not_spoil_the_right_one(server):
    server.command("CONFIG", "SET", "requirepass", "right")
    wrong, right = (
        CostTracker(store=server.url.replace("//", f"//:{word}@")) for word in ("wrong", "right")
    )
    assert right.total_cost == 0
    with pytest.raises(StoreUnavailableError):
        wrong.status()


@pytest.mark.parametrize("caller", CALLERS)
def test_lost_replies_and_a_restart_count_nothing_twice(provider, server, caller):
    provider.reply = REPLY
    with Proxy(server.port) as proxy:
        tracker = CostTracker(name="acme", store=proxy.url, max_cost=10)
        client = caller(provider, tracker)
        for marker in (b":leases", b":labels"):  # Only a settle names the labels.
            proxy.lose_reply_to = marker
            client.ask()
            assert proxy.lose_reply_to is None

    client = caller(provider, tracker := CostTracker(name="acme", store=server.url))
    with ThreadPoolExecutor(1) as pool, provider.hold():
        reply = pool.submit(client.ask)
        provider.wait_for_held(1)
        server.kill()
        server.start()
    assert reply.result() == REPLY.text
    assert (tracker.total_cost, tracker.reserved) == (billed(provider), 0) == (0.3, 0)


def test_what_is_owed_is_stored_when_a_worker_process_ends(tmp_path, sqlite_url):
    worker = forking.Process(target=owe_a_charge, args=(tmp_path / "spend.db",))
    worker.start()
    worker.join()
    assert CostTracker(store=sqlite_url).total_cost == 3


def test_what_is_owed_is_stored_when_python_exits(tmp_path, sqlite_url, pytestconfig):
    script = "import sys, tests.stores.outages as o; o.owe_a_charge(sys.argv[1])"
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "spend.db"], check=True, cwd=pytestconfig.rootpath
    )
    assert CostTracker(store=sqlite_url).total_cost == 3


def test_a_call_that_ends_as_python_shuts_down_is_stored(shared_url, pytestconfig):
    script = "import sys, tests.stores.outages as o; stream = o.leave_a_call_open(sys.argv[1])"
    command = [sys.executable, "-c", script, shared_url]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, timeout=60)
    assert CostTracker(store=shared_url).total_cost == 3
