"""Short ways to talk to a store, and to run work in other processes."""

import multiprocessing
import time
import traceback
from datetime import UTC, datetime

from executionkit_integrations._values.errors import StoreUnavailableError
from executionkit_integrations._values.periods import FIRST_DAY, LAST_DAY, slot_of
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._base import Entry, Hold
from executionkit_integrations.stores._memory import MemoryStore
from executionkit_integrations.stores._open import open_store

DAY = 86400
ALIVE, ENDED = 600.0, -1.0  # Leases. A negative one has ended as soon as it is given.
PASSWORD = "s3cret-Word"


def slot_at(moment):
    when = datetime.fromisoformat(moment).replace(tzinfo=UTC)
    return slot_of(when.date().isoformat(), int(when.timestamp()))


NOW = slot_at("2031-03-12T09:00")


def store_at(url, timeout=30, **options):
    return MemoryStore() if url is None else open_store(url, timeout=timeout, **options)


def lineage(budget):
    names = budget.split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names) + 1)]


def root_of(budget):
    return budget.partition("/")[0]


def entry(budget, cost, *, slot=NOW, model="m", step="s", hourly=False, keep_days=400, labels=()):
    tally = cost if isinstance(cost, Tally) else Tally(cost, calls=1)
    tallies = [(key, tally) for key in lineage(budget)]
    return Entry(slot, hourly, slot.hour + keep_days * DAY, model, step, tallies, labels)


def reserve(store, call, budget, amount, *, most=None, lease=ALIVE, expected=1, **details):
    """Whether the hold was taken. `most` is a ceiling on the root's all-time balance."""
    estimate = entry(budget, Tally(expected, expected, calls=1), **details)
    hold = Hold(call, estimate.slot, [(key, amount) for key in lineage(budget)], lambda: estimate)
    limits = [] if most is None else [(root_of(budget), "all", most)]
    return store.reserve(root_of(budget), hold, limits, lease)[0]


def settle(store, call, budget, cost, **details):
    """What the budget has spent afterwards. A cost of None only releases."""
    booked = None if cost is None else entry(budget, cost, **details)
    return store.settle(root_of(budget), call, booked, [(budget, "all")])[0]


def balance(store, budget, period="all"):
    [(total, reserved)] = store.read(root_of(budget), [(budget, period)])
    return total.cost, reserved


def all_rows(store, budget, descendants=False):
    return sorted(store.rows(root_of(budget), budget, FIRST_DAY, LAST_DAY, descendants=descendants))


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
