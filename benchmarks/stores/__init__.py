"""What a shared store adds to a call, and how it copes with many users. No model is timed.

Each module says how its rows are measured. Every server runs on this machine, and none waits for
its disk.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.stores import crowd, distance, load
from benchmarks.timing import Result
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer


def measure(users: int = 100_000, seconds: float = 3.0) -> list[Result]:
    """Rows of work, target, result, and whether the target was met.

    The whole takes minutes, so each row also goes to stderr as soon as it is measured.
    """
    results, began = [], time.monotonic()
    for result in _rows(users, seconds):
        work, target, measured, is_met = result
        verdict = "met" if is_met else "**missed**"
        elapsed = time.monotonic() - began
        print(f"{elapsed:3.0f} s | {work} | {target} | {measured} | {verdict} |", file=sys.stderr)
        results.append(result)
    return results


def _rows(users: int, seconds: float) -> Iterator[Result]:
    with (
        tempfile.TemporaryDirectory() as name,
        RedisServer(Path(name) / "redis") as redis,
        PostgresServer(max_connections=400) as postgres,
    ):
        folder = Path(name)
        servers = {"Redis": redis.url, "Postgres": postgres.url_of(postgres.create_database())}
        urls = {"SQLite": f"sqlite:///{folder / 'spend.db'}", **servers}
        for store, url in servers.items():
            yield from distance.measure(store, url)
        for store, url in urls.items():
            yield from load.measure(store, url, seconds)
        yield from crowd.measure(urls, users, folder)
