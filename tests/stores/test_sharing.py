"""Several users of one store in one process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from executionkit_integrations import CostTracker
from executionkit_integrations._tracker import shared_client
from executionkit_integrations.stores._types import below
from tests.core.calls import waiters
from tests.stores.books import books_at
from tests.stores.calls import COST, REPLY, LangChainCaller
from tests.stores.helpers import on_stores, wait_until
from tests.stores.test_tools import search


@pytest.fixture
def two_trackers(provider, shared_url, request):
    """One budget, through clients that differ in their timeout."""
    provider.reply = REPLY
    options = {"name": request.node.originalname, "store": shared_url, "max_cost": 1}
    return [CostTracker(**options, store_timeout=timeout) for timeout in (20, 30)]


@on_stores("sqlite")
def test_trackers_with_different_timeouts_hear_each_others_costs(two_trackers):
    listening, spending = two_trackers
    records, alerts = [], []
    listening.subscribe(records.append)
    listening.alert(0.5, alerts.append)
    spending.charge(0.75)
    assert [record.cost for record in records] == [status.total_cost for status in alerts] == [0.75]


@on_stores("redis")
async def test_one_trackers_settle_wakes_the_others_waiter(provider, two_trackers, monkeypatch):
    monkeypatch.setattr(shared_client.SharedClient, "poll_seconds", 3600)
    for tracker in two_trackers:
        tracker.max_cost = COST + 1e-6  # Less than one reservation.
    first, second = (
        LangChainCaller(provider, tracker, stop="next_call", max_wait=3600)
        for tracker in two_trackers
    )
    with provider.hold():
        running = asyncio.ensure_future(first.aask())
        await asyncio.to_thread(provider.wait_for_held, 1)
        waiting = asyncio.ensure_future(second.aask())
        await asyncio.to_thread(wait_until, lambda: waiters(second.handler))
        await asyncio.sleep(0.1)
    assert await asyncio.wait_for(asyncio.gather(running, waiting), 30) == [REPLY.text] * 2


def test_a_listing_that_is_half_read_holds_up_no_call_or_tool(provider, shared_url):
    provider.reply = REPLY
    company = CostTracker(name="acme", max_cost=10, store=shared_url, store_timeout=30)
    for name in ("ann", "bob", "cy"):
        company.child(name).charge(1)
    books = books_at(shared_url)  # Its store is the one that the tracker has.
    sums = books.sums("acme", "acme", "2000-01-01", "2999-01-01", hour=None, by=["day"], depth=1)
    listings = [sums, books.store.budgets("acme", below("acme"))]
    for listing in (sums, *listings):  # The first sum is the root's own.
        next(listing)

    client = LangChainCaller(provider, company)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(client.ask).result() == REPLY.text
        assert pool.submit(search.invoke, {}, {"callbacks": [client.handler]}).result() == "found"
    assert [len(list(listing)) for listing in listings] == [2, 2]
