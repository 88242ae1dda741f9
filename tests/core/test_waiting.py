"""A line of waiters moves on, whatever becomes of the threads and event loops in it."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from executionkit_integrations import BudgetBusyError
from executionkit_integrations._tracker import queues
from tests.core.calls import metered, new_call, started, waiters


@pytest.fixture
def elsewhere():
    """Runs a function on another thread, and waits for it."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda work: pool.submit(work).result()


@pytest.fixture
def handler():
    return metered(max_cost=0.1, max_wait=5)


async def wait_in_line(handler):
    call = new_call(handler)
    task = asyncio.create_task(call.astart())
    await asyncio.sleep(0)
    assert waiters(handler)
    return call, task


def test_a_waiter_whose_loop_has_stopped_holds_up_nobody_and_goes_on_later(handler, elsewhere):
    holder = elsewhere(lambda: started(handler))
    with asyncio.Runner() as runner:
        call, task = runner.run(wait_in_line(handler))
        holder.release()
        started(handler).release()
        assert not waiters(handler)
        runner.run(asyncio.wait_for(task, 10))
    assert call.held
    assert not waiters(handler)


async def test_a_loop_that_waits_for_a_thread_does_not_keep_that_thread_in_line(
    handler, elsewhere, monkeypatch
):
    monkeypatch.setattr(queues, "ABSENT_SECONDS", 0.01)
    holder = elsewhere(lambda: started(handler))
    waiting = [await wait_in_line(handler) for _ in range(3)]
    holder.release()
    elsewhere(lambda: started(handler).release())
    for call, task in waiting:
        await task
        call.release()
    assert not waiters(handler)


def test_a_wait_runs_out_though_a_signals_handler_outlasts_it(elsewhere):
    handler = metered(max_cost=0.1, max_wait=0.15)
    holder = elsewhere(lambda: started(handler))
    previous = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.2))
    sender = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    sender.start()
    try:
        with pytest.raises(BudgetBusyError):
            started(handler)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)
    holder.release()
