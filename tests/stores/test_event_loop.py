"""Waiting for a store never stalls an event loop.

In each test it is the loop that ends the wait, so a stalled loop could not pass.
"""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.tools import tool

from executionkit_integrations import BudgetExceededError, CallUsage, CostTracker
from executionkit_integrations._tracker import shared_client, threads, writer
from executionkit_integrations._values.usage import Reply
from tests.core.calls import metered, new_call
from tests.stores.books import balance, books_at
from tests.stores.calls import CALLERS, COST, REPLY, LangChainCaller, billed
from tests.stores.helpers import forking, wait_until
from tests.stores.outages import place_of, server_hanging, sqlite_locked


@pytest.fixture(params=["sqlite"])
def stuck(request, provider):
    """A tracker with more patience than a test has, and a block in which its store is stuck."""
    provider.reply = REPLY
    url, place = place_of(request.param, request)
    block = sqlite_locked(place) if request.param == "sqlite" else server_hanging(place)
    tracker = CostTracker(store=url, store_timeout=3600, max_cost=10)
    tracker.charge(0)
    return tracker, block


async def run_the_loop():
    for _ in range(20):
        await asyncio.sleep(0.005)


@pytest.mark.parametrize(
    ("stuck", "caller"), [("redis", CALLERS[0]), ("postgres", CALLERS[1])], indirect=["stuck"]
)
async def test_calls_charges_and_reads_wait_off_the_loop_and_its_executor(provider, stuck, caller):
    tracker, block = stuck
    client = caller(provider, tracker)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    with block:
        calls = [client.aask() for _ in range(6)]
        work = asyncio.gather(*calls, tracker.acharge(1), tracker.astatus())
        await run_the_loop()
        await asyncio.to_thread(lambda: None)
        assert not work.done()
        assert not provider.requests
    await work
    assert (await tracker.astatus()).total_cost == 1.6


@pytest.mark.parametrize("caller", CALLERS)
async def test_a_call_that_ends_while_the_store_is_stuck_leaves_the_loop_free(
    provider, stuck, caller
):
    tracker, block = stuck
    client = caller(provider, tracker)
    with provider.hold():
        calls = asyncio.gather(*[client.aask() for _ in range(6)])
        await asyncio.to_thread(provider.wait_for_held, 6)
        with block:
            provider.release()
            await asyncio.to_thread(provider.wait_idle)
            await run_the_loop()
    assert await calls == [REPLY.text] * 6
    status = await tracker.astatus()
    assert (status.total_cost, status.reserved) == (billed(provider), 0)


async def test_only_the_first_sync_charge_on_a_loop_waits_for_a_stuck_store(stuck, monkeypatch):
    tracker, block = stuck
    with block:
        tracker.charge(1)
        monkeypatch.setattr(shared_client, "LOOP_SECONDS", 3600)
        for _ in range(9):
            tracker.charge(1)
    assert tracker.total_cost == 10


@pytest.mark.parametrize("stuck", ["redis"], indirect=True)
async def test_work_that_a_loop_gave_up_on_does_not_pile_up(stuck, monkeypatch):
    tracker, block = stuck
    monkeypatch.setattr(shared_client, "LOOP_SECONDS", 0)
    client, reads = tracker._budget.client, []
    with block:
        for _ in range(200):
            client.briefly(lambda: reads.append(tracker.total_cost))
    threads.pool().wait_until_idle(60)
    assert len(reads) <= 128


async def test_a_settle_that_a_loop_did_not_wait_for_lands_at_once(sqlite_url, monkeypatch):
    monkeypatch.setattr(shared_client, "LOOP_SECONDS", 0)
    monkeypatch.setattr(writer, "RETRY_SECONDS", 3600)
    CostTracker(name="acme", store=sqlite_url).charge(1)
    wait_until(lambda: balance(books_at(sqlite_url), "acme") == (10**12, 0))


async def test_settles_hold_up_one_pass_of_the_loop_for_only_so_long(
    stuck, loop_waits, monkeypatch
):
    tracker, block = stuck
    with block:
        tracker.charge(1)
    assert tracker.total_cost == 1
    loop_waits.clear()
    tracker.charge(1)
    assert loop_waits == [0]

    assert tracker.total_cost == 2
    await asyncio.sleep(0)  # A new pass.
    monkeypatch.setattr(shared_client, "LOOP_SECONDS", 3600)
    with pytest.raises(BudgetExceededError):  # Only a charge that waits can know.
        tracker.charge(8)


@pytest.mark.parametrize("stuck", ["redis"], indirect=True)
async def test_a_tools_check_of_the_cap_leaves_the_loop_free(provider, stuck):
    @tool
    async def search() -> str:
        """Search."""
        return "found"

    tracker, block = stuck
    config = {"callbacks": [LangChainCaller(provider, tracker).handler]}
    with block:
        found = asyncio.ensure_future(search.ainvoke({}, config))
        await run_the_loop()
        assert not found.done()
    assert await found == "found"


async def test_charges_count_though_their_callers_are_cancelled(stuck):
    tracker, block = stuck
    with block:
        charges = [asyncio.ensure_future(tracker.acharge(1)) for _ in range(9)]
        await run_the_loop()
        for charge in charges:
            charge.cancel()
        await asyncio.wait(charges)
    await asyncio.to_thread(wait_until, lambda: tracker.total_cost == 9)


async def test_a_cancelled_call_leaves_no_reservation(provider, stuck):
    tracker, block = stuck
    with block:
        call = asyncio.ensure_future(LangChainCaller(provider, tracker).aask())
        await run_the_loop()
        call.cancel()
        await asyncio.wait([call])
    assert (tracker.total_cost, tracker.reserved, provider.requests) == (0, 0, [])


@pytest.mark.parametrize("caller", CALLERS)
async def test_waiting_for_another_processs_reservation_leaves_the_loop_free(
    provider, sqlite_url, caller
):
    provider.reply = REPLY
    tracker = CostTracker(store=sqlite_url, max_cost=COST + 1e-6)  # Less than one reservation.
    client = caller(provider, tracker, stop="next_call")
    other = forking.Process(target=client.ask)
    with provider.hold():
        other.start()
        await asyncio.to_thread(provider.wait_for_held, 1)
        waiting = asyncio.ensure_future(client.aask())
        await run_the_loop()
        assert (waiting.done(), len(provider.requests)) == (False, 1)
    assert await waiting == REPLY.text
    other.join()
    assert (await tracker.astatus()).total_cost == billed(provider) == 2 * COST


@pytest.mark.parametrize("work", ["charges", "calls"])
async def test_300_at_once_with_a_subscriber_start_only_a_few_threads(redis_url, monkeypatch, work):
    tracker, heard, started = CostTracker(store=redis_url), [], []
    tracker.subscribe(heard.append)

    async def spend_1():
        if work == "charges":
            await tracker.acharge(1)
        else:
            call = new_call(metered(tracker))
            await call.astart()
            await call.aend(Reply(CallUsage(1, 1000)))

    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda it: (started.append(it), start(it)))
    await asyncio.gather(*[spend_1() for _ in range(300)])
    assert len(heard) == tracker.total_cost == 300
    assert len(started) <= 12


@pytest.mark.matrix
def test_async_code_makes_no_blocking_call(
    provider, sqlite_url, redis_url, postgres_url, tmp_path, pytestconfig
):
    provider.reply = REPLY
    urls = ["sqlite:///spend.db", redis_url, postgres_url]
    command = [sys.executable, "-m", "tests.stores.unblocked", provider.url, tmp_path, *urls]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, timeout=100)
    for url in (sqlite_url, redis_url, postgres_url):
        assert CostTracker(name="acme", store=url).total_cost == 1 + 2 * COST
