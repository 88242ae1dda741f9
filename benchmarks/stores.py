"""What a shared store adds to a call. No framework and no model is timed.

Ours and the baseline take turns, by the wall clock. A round is long enough that SQLite's
checkpoints count on both sides.

Reserve plus settle
    Ours: the store's two operations for one call in one capped budget. They write the hold, the
    totals of five periods, the day's row and the call's id. Pricing is not timed.
    Baseline on SQLite: twice `BEGIN IMMEDIATE`, an `UPDATE` of one counter and `COMMIT`, in a file
    beside ours, with our journal, page size and `synchronous`.
    Baseline on Redis: twice `redis.Redis.ping()`, on the same server on loopback, which persists
    nothing. Round trips are the server's own count of reads from its clients.

100,000 children against 10
    A whole call: make a user's budget, price, reserve and settle. Every child has stored spending
    today, and each call picks one at random. "The same" is taken to mean at most 1.25x.

The event loop's lag
    How late a 1 ms timer fires while 64 tasks make calls that last about 50 ms, and another
    process makes calls in the same budget as fast as it can. Calls start with `await` and end in
    a callback that cannot await, which is the worse case. The baseline is the same load on the
    memory store, with the other process still running. The target is the longest that one callback
    may wait.
"""

import asyncio
import multiprocessing.synchronize
import random
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.core_calls import USAGE, make_call, new_call
from benchmarks.timing import Result, Work, compare, repeated, wall_seconds
from executionkit_integrations import CostTracker
from executionkit_integrations._tracker.client import new_id
from executionkit_integrations._tracker.shared_client import LEASE_SECONDS, LOOP_SECONDS
from executionkit_integrations._values.periods import calendar_for
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._base import Entry, Hold, Label
from executionkit_integrations.stores._open import open_store
from executionkit_integrations.stores._sqlite_file import PRAGMAS
from tests.redis_server import RedisServer

CALLS_PER_ROUND = 1000
TASKS, LOAD_SECONDS = 64, 1.0
CAP = 10**6
TALLY = Tally(cost=45 * 10**8, input_tokens=1000, output_tokens=100, llm_calls=1, calls=1)


def measure() -> list[Result]:
    """Rows of work, target, result, and whether the target was met."""
    with tempfile.TemporaryDirectory() as name, RedisServer(Path(name) / "redis") as server:
        folder = Path(name)
        urls = {"SQLite": f"sqlite:///{folder / 'spend.db'}", "Redis": server.url}
        return [
            _on_sqlite(urls["SQLite"], folder / "bare.db"),
            *_on_redis(server),
            _with_children("SQLite", urls["SQLite"], f"sqlite:///{folder / 'many.db'}"),
            _with_children("Redis", server.url, f"{server.url}/1"),
            *(_loop_lag(store, url) for store, url in urls.items()),
        ]


def _on_sqlite(url: str, bare_path: Path) -> Result:
    with closing(sqlite3.connect(bare_path, isolation_level=None)) as bare:
        for pragma in PRAGMAS:
            bare.execute(pragma)
        bare.execute("PRAGMA wal_autocheckpoint = 1000")  # The store does its own.
        bare.execute("CREATE TABLE totals (budget TEXT PRIMARY KEY, spent INTEGER) WITHOUT ROWID")
        bare.execute("INSERT INTO totals VALUES ('acme', 0)")

        def two_transactions() -> None:
            for _ in range(2):
                bare.execute("BEGIN IMMEDIATE")
                bare.execute("UPDATE totals SET spent = spent + ? WHERE budget = ?", (1, "acme"))
                bare.execute("COMMIT")

        work = "Reserve plus settle on SQLite, against two bare transactions"
        return _compare(work, 2, _reserve_and_settle(url), two_transactions)


def _on_redis(server: RedisServer) -> list[Result]:
    ours = _reserve_and_settle(server.url)
    with server.client() as client:
        work = "Reserve plus settle on Redis, against two PINGs"
        timed = _compare(work, 2.5, ours, lambda: (client.ping(), client.ping()))
        before = client.info("stats")["total_reads_processed"]
        repeated(ours, CALLS_PER_ROUND)()
        reads = client.info("stats")["total_reads_processed"] - before - 1  # One is INFO's.
    trips = reads / CALLS_PER_ROUND
    return [("Round trips to Redis for one call", "2", f"{trips:g}", trips == 2), timed]


def _reserve_and_settle(url: str) -> Work:
    store = open_store(url, timeout=5)
    entry = _entry(["acme"])
    limits, watch = [("acme", "all", CAP * 10**12)], [("acme", "all")]

    def work() -> None:
        hold = Hold(new_id(), entry.slot, [("acme", 4 * TALLY.cost)], lambda: entry)
        if not store.reserve("acme", hold, limits, LEASE_SECONDS)[0]:
            raise RuntimeError("The hold was refused.")
        store.settle("acme", hold.id, entry, watch)

    return work


def _with_children(store: str, few_url: str, many_url: str) -> Result:
    work = f"A call on {store} with 100,000 children, against 10"
    return _compare(work, 1.25, _call_among(100_000, many_url), _call_among(10, few_url))


def _call_among(children: int, url: str) -> Work:
    _store_children(children, url)
    company = CostTracker(name="acme", max_cost=CAP, store=url)
    return lambda: make_call(company.child(str(random.randrange(children)), max_cost=CAP))


def _store_children(children: int, url: str) -> None:
    store = open_store(url, timeout=60)
    keys = [f"acme/{number}" for number in range(children)]
    if url.startswith("redis"):
        for first in range(0, children, 1000):
            store.settle("acme", new_id(), _entry(keys[first : first + 1000]), [])
        return
    # Copying one child's rows is much quicker than booking each child.
    store.settle("acme", new_id(), _entry(keys[:1]), [])
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        db.execute("CREATE TEMP TABLE children (key TEXT PRIMARY KEY) WITHOUT ROWID")
        db.executemany("INSERT INTO children VALUES (?)", zip(keys[1:]))
        for table in ("totals", "spending", "labels"):
            columns = ", ".join(row[1] for row in db.execute(f"PRAGMA table_info({table})"))
            db.execute(
                f"INSERT INTO {table} SELECT {columns.replace('budget', 'key')}"
                f" FROM children CROSS JOIN {table} WHERE budget = 'acme/0'"
            )
        db.commit()


def _loop_lag(store: str, url: str) -> Result:
    ours, baseline = [], []
    with _another_process_calling(url):
        for _ in range(2):
            ours += asyncio.run(_lags_under_load(url))
            baseline += asyncio.run(_lags_under_load(None))
    p99, memory_p99 = (statistics.quantiles(lags, n=100)[98] for lags in (ours, baseline))
    return (
        f"The event loop's lag under load on {store}, 99th percentile",
        f"at most {LOOP_SECONDS * 1e3:g} ms",
        f"{p99 * 1e3:.1f} ms (worst {max(ours) * 1e3:.0f} ms; in memory {memory_p99 * 1e3:.1f} ms)",
        p99 <= LOOP_SECONDS,
    )


async def _lags_under_load(url: str | None) -> list[float]:
    tracker = CostTracker(name="acme", max_cost=CAP, store=url)
    end = time.monotonic() + LOAD_SECONDS

    async def make_calls() -> None:
        while time.monotonic() < end:
            call = new_call(tracker)
            await call.astart()
            await asyncio.sleep(random.uniform(0.025, 0.075))
            call.end(USAGE)

    load = asyncio.gather(*[make_calls() for _ in range(TASKS)])
    lags = []
    while not load.done():
        due = time.monotonic() + 0.001
        await asyncio.sleep(0.001)
        lags.append(time.monotonic() - due)
    await load
    return lags


@contextmanager
def _another_process_calling(url: str) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    has_begun = context.Event()
    process = context.Process(target=_call_for_ever, args=(url, has_begun), daemon=True)
    process.start()
    try:
        if not has_begun.wait(60):
            raise RuntimeError("The other process made no call.")
        yield
    finally:
        process.kill()
        process.join()


def _call_for_ever(url: str, has_begun: multiprocessing.synchronize.Event) -> None:
    tracker = CostTracker(name="acme", max_cost=CAP, store=url)
    make_call(tracker)
    has_begun.set()
    while True:
        make_call(tracker)


def _entry(budgets: list[str]) -> Entry:
    slot = calendar_for("UTC").now()
    label = Label(CAP * 10**12, None, "UTC")
    tallies, labels = [(key, TALLY) for key in budgets], [(key, label) for key in budgets]
    return Entry(slot, False, slot.hour + 401 * 86400, "gpt-4o", "", tallies, labels)


def _compare(name: str, target: float, ours: Work, baseline: Work) -> Result:
    sides = (repeated(work, CALLS_PER_ROUND) for work in (ours, baseline))
    return compare(name, target, *sides, CALLS_PER_ROUND, wall_seconds, turns=7)
