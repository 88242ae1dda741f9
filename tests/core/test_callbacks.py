"""Where users' callbacks run: in their caller's context, and in nobody else's way."""

import asyncio
import threading
from contextvars import ContextVar

import pytest

from executionkit_integrations import BudgetExceededError, CostTracker
from tests.core.clients import RATES, frameworks
from tests.loopback import Reply
from tests.stores.helpers import wait_until
from tests.stores.outages import sqlite_locked

WHO = ContextVar("who", default="nobody")


@pytest.fixture(autouse=True)
def replies_of_100_tokens(provider):
    provider.reply = Reply(output_tokens=100)


@frameworks
async def test_slow_alerts_hold_up_no_other_users_call(provider, framework, shared_url):
    company, client = CostTracker(name="acme", store=shared_url), framework(provider)
    may_finish, alerted = threading.Event(), []

    def slow_alert(status):
        alerted.append((status.name, WHO.get()))
        may_finish.wait(100)

    async def ask(name, has_alert):
        WHO.set(name)
        user = company.child(name, max_cost=1)
        if has_alert:
            user.alert(0.1, slow_alert)
        with framework.Handler(user, **RATES):
            await client.aask()

    names = [f"user-{number}" for number in range(12)]
    slow = asyncio.gather(*(ask(name, has_alert=True) for name in names))
    try:
        await asyncio.to_thread(wait_until, lambda: len(alerted) == len(names))
        await ask("another", has_alert=False)
    finally:
        may_finish.set()
    await slow
    assert sorted(alerted) == sorted((name, name) for name in names)
    assert (await company.astatus()).total_cost == 1.3


def listen_to_everything(tracker):
    heard = []

    async def note(event):
        await asyncio.sleep(0.01)
        heard.append((type(event).__name__, WHO.get(), asyncio.get_running_loop()))

    tracker.alert(0.5, note)
    tracker.subscribe(note)
    tracker.on_refusal(note)
    return heard


@frameworks
async def test_async_callbacks_are_awaited_on_the_callers_loop(
    provider, framework, store_url, monkeypatch
):
    # On a loaded machine, a settle that cannot await would otherwise land after the block.
    monkeypatch.setattr("executionkit_integrations._tracker.shared_client.LOOP_SECONDS", 30)
    monkeypatch.setattr("executionkit_integrations._tracker.notices._LOOP_SECONDS", 30)
    tracker = CostTracker(max_cost=0.1, store=store_url)
    heard = listen_to_everything(tracker)
    WHO.set("ann")
    async with framework.Handler(tracker, **RATES, stop="next_call"):
        await framework(provider).aask()
        with pytest.raises(BudgetExceededError):
            await framework(provider).aask()
    loop = asyncio.get_running_loop()
    kinds = ["BudgetExceededError", "CallRecord", "Status"]
    assert sorted(heard, key=lambda each: each[0]) == [(kind, "ann", loop) for kind in kinds]


def test_async_callbacks_are_awaited_in_sync_code_too(store_url):
    tracker = CostTracker(max_cost=1, store=store_url)
    heard = listen_to_everything(tracker)
    with pytest.raises(BudgetExceededError):
        tracker.charge(1)
    assert [kind for kind, _, _ in heard] == ["Status", "CallRecord", "BudgetExceededError"]


async def test_an_async_callback_that_fails_is_logged(store_url, caplog):
    async def fail(_):
        raise ZeroDivisionError

    tracker = CostTracker(store=store_url)
    tracker.subscribe(fail)
    await tracker.acharge(1)
    assert [entry.exc_info[0] for entry in caplog.records] == [ZeroDivisionError]


def test_an_alert_fires_in_its_callers_context_when_a_cost_lands_late(tmp_path):
    tracker = CostTracker(max_cost=2, store=f"sqlite:///{tmp_path}/spend.db", store_timeout=0.3)
    tracker.charge(0)
    fired = []
    tracker.alert(0.5, lambda _: fired.append((WHO.get(), threading.current_thread().name)))
    token = WHO.set("ann")
    with sqlite_locked(tmp_path / "spend.db"):
        tracker.charge(1)
    WHO.reset(token)
    wait_until(lambda: fired)
    [(who, thread)] = fired
    assert (who, thread.startswith("cost-callback")) == ("ann", True)


async def test_subscribers_hear_a_charge_whose_caller_was_cancelled(tmp_path):
    tracker = CostTracker(store=f"sqlite:///{tmp_path}/spend.db", store_timeout=100)
    await tracker.acharge(0)
    records = []
    tracker.subscribe(records.append)
    with sqlite_locked(tmp_path / "spend.db"):
        charge = asyncio.ensure_future(tracker.acharge(1))
        await asyncio.sleep(0)
        charge.cancel()
        await asyncio.wait([charge])
    await asyncio.to_thread(wait_until, lambda: records)
    assert [record.cost for record in records] == [1]


@frameworks
async def test_an_async_callback_may_open_a_block_of_its_own(framework):
    tracker, finished = CostTracker(), []

    async def summarize(_):
        async with framework.Handler(**RATES):
            pass
        finished.append(True)

    tracker.subscribe(summarize)
    async with asyncio.timeout(10), framework.Handler(tracker, **RATES):
        tracker.charge(1)
    assert finished
