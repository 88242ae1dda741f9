"""The package's own threads."""

import threading
import weakref
from contextvars import ContextVar
from functools import partial

from executionkit_integrations.stores import _threads
from executionkit_integrations.stores._threads import Daemon, Workers
from tests.stores.helpers import wait_until


def threads_named(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


async def test_slow_jobs_grow_the_pool_to_its_limit_without_a_loop_starting_the_threads(
    monkeypatch,
):
    monkeypatch.setattr(_threads, "_IDLE_SECONDS", 30)
    workers, starters, running, may_end = Workers("growing", 8, 0.001), [], [], threading.Event()
    workers.submit(lambda: None).result()
    start_daemon = _threads.start_daemon

    def start_and_note(name, work):
        starters.append(threading.current_thread())
        return start_daemon(name, work)

    monkeypatch.setattr(_threads, "start_daemon", start_and_note)
    jobs = [workers.submit(lambda: (running.append(1), may_end.wait(60))) for _ in range(20)]
    wait_until(lambda: len(running) == 8)
    wait_until(lambda: len(threads_named("growing")) == 8)
    may_end.set()
    assert all(job.result(60) for job in jobs)
    assert threading.current_thread() not in starters


async def test_no_job_is_left_behind_by_a_thread_that_ends(monkeypatch):
    monkeypatch.setattr(_threads, "_IDLE_SECONDS", 0)
    workers = Workers("fleeting", 2, 1)
    for number in range(30):
        assert workers.submit(partial(str, number)).result(60) == str(number)
    wait_until(lambda: not threads_named("fleeting"))


def test_no_wake_is_lost_as_a_daemon_ends(monkeypatch):
    monkeypatch.setattr(_threads, "_IDLE_SECONDS", 0)
    has_stepped = threading.Event()
    daemon = Daemon("fleeting daemon", has_stepped.set)
    for _ in range(200):
        has_stepped.clear()
        daemon.wake()
        assert has_stepped.wait(30)


def test_a_thread_is_started_outside_its_callers_context(monkeypatch):
    who, seen, start = ContextVar("who", default="nobody"), [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda it: (seen.append(who.get()), start(it)))
    who.set("ann")
    assert Workers("apart", 1, 1).submit(who.get).result(30) == "nobody"
    assert set(seen) == {"nobody"}


def test_jobs_are_done_where_no_thread_can_start(monkeypatch):
    monkeypatch.setattr(_threads, "start_daemon", lambda *_: False)
    workers = Workers("none", 4, 1)
    for _ in range(6):
        assert workers.submit(threading.current_thread).result(0) is threading.current_thread()


def test_an_idle_thread_does_not_keep_its_last_job_alive(monkeypatch):
    monkeypatch.setattr(_threads, "_IDLE_SECONDS", 30)
    workers = Workers("idle", 1, 1)
    job = weakref.ref(workers.submit(lambda: None))
    wait_until(lambda: job() is None, seconds=20)
