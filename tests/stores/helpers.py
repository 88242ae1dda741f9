"""Short ways to wait for a condition, and to run work in other processes."""

import multiprocessing
import time
import traceback

import pytest

from executionkit_integrations import StoreUnavailableError

PASSWORD = "s3cret-Word"


def on_stores(*kinds, fixture="shared_url", in_matrix=()):
    """Run a test on only these kinds of store, for what no other kind does in its own way."""
    slow = [pytest.param(kind, marks=pytest.mark.matrix) for kind in in_matrix]
    return pytest.mark.parametrize(fixture, [*kinds, *slow], indirect=True)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never became true."
        time.sleep(0.005)


def eventually(read):
    """On a loaded machine, even a healthy store can miss our short timeout."""
    for _ in range(100):
        try:
            return read()
        except StoreUnavailableError:
            continue
    return read()


forking = multiprocessing.get_context("fork")


def in_processes(count, work):
    """Run work(index) in forked processes that start together, and give the results."""
    start, results = forking.Barrier(count), forking.Queue()

    def run(index):
        start.wait()
        try:
            results.put((index, work(index)))
        except Exception as error:
            error.add_note(traceback.format_exc())  # Pickling drops the traceback.
            results.put((index, error))

    processes = [forking.Process(target=run, args=(index,), daemon=True) for index in range(count)]
    for process in processes:
        process.start()
    try:
        outcomes = dict(results.get(timeout=100) for _ in processes)
    finally:
        for process in processes:
            process.join(10)
            process.kill()
    for outcome in outcomes.values():
        if isinstance(outcome, Exception):
            raise outcome
    return [outcomes[index] for index in range(count)]


def texts_of(error):
    """The text of an error and of every error behind it, shown or not."""
    if error is None:
        return ""
    return f"{error} {error!r} {texts_of(error.__cause__)} {texts_of(error.__context__)}"
