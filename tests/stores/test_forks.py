"""A fork must not copy a lock that a store's thread holds, as nothing would ever release it.

OpenSSL holds its locks only for microseconds. Here the lookup of the host's name holds one longer.
"""

import ctypes
import socket
import sys
import threading
import time
from contextlib import closing

import pytest

from executionkit_integrations import CostTracker
from executionkit_integrations._tracker import threads
from executionkit_integrations.stores import _forks
from tests.stores.helpers import in_processes, on_stores, wait_until

pytestmark = on_stores("redis", "postgres")


@pytest.fixture
def url(shared_url):
    return shared_url.replace("127.0.0.1", "localhost")


@pytest.fixture
def tracker(url):
    with closing(CostTracker(store=url, store_timeout=30)) as tracker:
        yield tracker


@pytest.fixture
def at_first_lookup(monkeypatch):
    """Runs an action on the thread that next connects. Gives the threads that have connected."""
    monkeypatch.setattr(_forks, "_PATIENCE_SECONDS", 30)  # So that a slow machine does no harm.
    getaddrinfo, connecting = socket.getaddrinfo, []

    def arrange(action):
        def look_up(_host, *args, **kwargs):
            connecting.append(threading.current_thread())
            if len(connecting) == 1:
                action()
            return getaddrinfo("127.0.0.1", *args, **kwargs)

        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        return connecting

    return arrange


def charging(tracker):
    thread = threading.Thread(target=tracker.charge, args=[1])
    thread.start()
    return thread


def test_a_fork_waits_for_a_connection_that_is_being_made(tracker, at_first_lookup):
    lock = threading.Lock()

    def hold_the_lock():
        with lock:
            time.sleep(0.2)

    connecting = at_first_lookup(hold_the_lock)
    charge = charging(tracker)
    wait_until(lambda: connecting)
    assert in_processes(1, lambda _: lock.locked()) == [False]
    charge.join()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows when a thread has gone.")
def test_a_fork_waits_for_a_thread_that_is_ending(tracker, at_first_lookup, monkeypatch):
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 1)
    keys = [ctypes.c_uint(), ctypes.c_uint()]
    # Like OpenSSL's, these destructors run once Python has done with the thread.
    for key, destructor in zip(keys, (libc.usleep, libc.sem_post), strict=True):
        libc.pthread_key_create(ctypes.byref(key), destructor)

    def hold_until_the_thread_has_gone():
        libc.sem_wait(semaphore)
        libc.pthread_setspecific(keys[0], ctypes.c_void_p(200_000))
        libc.pthread_setspecific(keys[1], semaphore)

    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0.01)
    connecting = at_first_lookup(hold_until_the_thread_has_gone)
    tracker.charge(1)
    wait_until(lambda: connecting[0] not in threading.enumerate())
    [is_free] = in_processes(1, lambda _: libc.sem_trywait(semaphore) == 0)
    libc.sem_wait(semaphore)  # Its memory must outlive the destructor.
    assert is_free


def test_work_that_comes_during_a_fork_is_done_after_it(url, tracker, at_first_lookup):
    other = CostTracker(store=url, store_timeout=31)  # So it has a connection of its own.
    charges = []

    def start_more_work():
        wait_until(lambda: _forks._forking)
        charges.append(charging(other))
        time.sleep(0.2)

    connecting = at_first_lookup(start_more_work)
    charges.append(charging(tracker))
    wait_until(lambda: connecting)
    assert in_processes(1, lambda _: len(set(connecting))) == [1]
    for charge in charges:
        charge.join()
    other.close()
    assert tracker.total_cost == 2


def test_a_store_that_is_silent_does_not_stop_a_fork(tracker, at_first_lookup, monkeypatch):
    answered, waits = threading.Event(), []
    # Not left to the test's timeout, as Python ignores an error that is raised in a fork's hook.
    connecting = at_first_lookup(lambda: waits.append(answered.wait(30)))
    monkeypatch.setattr(_forks, "_PATIENCE_SECONDS", 0.05)
    charge = charging(tracker)
    wait_until(lambda: connecting)
    try:
        assert in_processes(1, lambda _: (tracker.charge(2), tracker.total_cost)) == [(None, 2)]
    finally:
        answered.set()
    charge.join()
    assert (waits, tracker.total_cost) == ([True], 3)
