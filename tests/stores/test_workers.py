"""The package's own threads."""

import threading
import weakref
from contextvars import ContextVar

from executionkit_integrations._tracker import threads
from executionkit_integrations._tracker.threads import Daemon, Pool
from tests.stores.helpers import wait_until


def test_slow_jobs_grow_the_pool_to_its_limit_and_their_caller_starts_no_thread(
    monkeypatch,
):
    monkeypatch.setattr(threads, "_MOST_THREADS", 8)
    pool, starters, running, may_end = Pool(), [], [], threading.Event()
    pool.submit(lambda: None).result()
    start_daemon = threads.start_daemon

    def start_and_note(name, work):
        starters.append(threading.current_thread())
        return start_daemon(name, work)

    monkeypatch.setattr(threads, "start_daemon", start_and_note)
    jobs = [pool.submit(lambda: (running.append(1), may_end.wait(60))) for _ in range(20)]
    wait_until(lambda: len(running) >= 8)
    pool.wait_until_idle(0.05)
    assert len(running) == 8
    may_end.set()
    assert all(job.result(60) for job in jobs)
    assert threading.current_thread() not in starters


def test_no_job_is_left_behind_by_a_thread_that_ends(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
    pool = Pool()
    used = [pool.submit(threading.current_thread).result(60) for _ in range(30)]
    wait_until(lambda: not any(thread.is_alive() for thread in used))


def test_no_wake_is_lost_as_a_daemon_ends(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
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
    assert Pool().submit(who.get).result(30) == "nobody"
    assert set(seen) == {"nobody"}


def test_jobs_are_done_where_no_thread_can_start(monkeypatch):
    monkeypatch.setattr(threads, "start_daemon", lambda *_: False)
    pool = Pool()
    for _ in range(6):
        assert pool.submit(threading.current_thread).result(0) is threading.current_thread()


def test_an_idle_thread_does_not_keep_its_last_job_alive(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 30)
    pool = Pool()
    job = weakref.ref(pool.submit(lambda: None))
    wait_until(lambda: job() is None, seconds=20)
