"""Threads and processes on one store."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from executionkit_integrations._tracker.shared_client import client_for
from executionkit_integrations.stores._memory import MemoryStore
from tests.stores.books import ENDED, balance, books_at, reserve, settle
from tests.stores.helpers import forking, in_processes


def in_threads(count, work):
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_of_100_threads_exactly_5_get_a_hold(books):
    assert sum(in_threads(100, lambda index: reserve(books, str(index), "a", 10, most=49))) == 5
    assert balance(books, "a") == (0, 50)


def test_threads_that_repeat_one_settle_and_one_mark_count_once(books):
    reserve(books, "call", "a", 10, lease=ENDED)
    assert set(in_threads(16, lambda _: settle(books, "call", "a", 7))) == {7}
    assert (
        sum(in_threads(16, lambda index: books.mark_alert("a", ("a", "all"), "x", str(index)))) == 1
    )


def test_threads_that_open_a_store_together_get_one_client():
    class Yielding(MemoryStore):
        def __hash__(self):
            time.sleep(0.002)  # The other threads run in the middle of each lookup.
            return 0

    store = Yielding()
    assert len(set(in_threads(8, lambda _: client_for(store, 1)))) == 1


def test_4_processes_open_a_new_store_and_their_32_threads_share_it(shared_url):
    def process(number):
        books = books_at(shared_url)

        def thread(index):
            taken = 0
            for attempt in range(4):
                call = f"{number} {index} {attempt}"
                if reserve(books, call, f"a/{number}", 10, most=999):
                    settle(books, call, f"a/{number}", 10)
                    taken += 1
            return taken

        return sum(in_threads(8, thread))

    assert sum(in_processes(4, process)) == 100
    assert balance(books_at(shared_url), "a") == (1000, 0)


def test_a_fork_in_the_middle_of_other_threads_writes_is_safe(shared_url):
    books, stop = books_at(shared_url), threading.Event()

    def write(name):
        count = 0
        while not stop.is_set():
            count += 1
            settle(books, f"{name} {count}", "a/parent", 1)
        return count

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, name) for name in "xy"]
        try:
            in_processes(4, lambda n: [settle(books, f"{n} {i}", "a/child", 1) for i in range(10)])
        finally:
            stop.set()
    assert balance(books, "a") == (40 + sum(writer.result() for writer in writers), 0)


def test_a_child_keeps_writing_after_its_parent_closes_the_store(shared_url):
    books = books_at(shared_url)
    settle(books, "parent", "a", 1)
    opened, closed = forking.Event(), forking.Event()

    def child():
        settle(books, "before", "a", 10)
        opened.set()
        closed.wait(60)
        settle(books, "after", "a", 100)
        os._exit(0)

    process = forking.Process(target=child)
    process.start()
    assert opened.wait(60)
    books.store.close()
    closed.set()
    process.join()
    assert balance(books, "a") == (111, 0)
