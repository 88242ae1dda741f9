"""What a shared store adds to a call, and how it copes with many users. No model is timed.

Each module says how its rows are measured. Every server runs on this machine, and none waits for
its disk.
"""

import tempfile
from pathlib import Path

from benchmarks.stores import crowd, distance, load
from benchmarks.timing import Result
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer


def measure(users: int = 100_000, seconds: float = 3.0) -> list[Result]:
    """Rows of work, target, result, and whether the target was met."""
    with (
        tempfile.TemporaryDirectory() as name,
        RedisServer(Path(name) / "redis") as redis,
        PostgresServer(max_connections=400) as postgres,
    ):
        folder = Path(name)
        servers = {"Redis": redis.url, "Postgres": postgres.url_of(postgres.create_database())}
        urls = {"SQLite": f"sqlite:///{folder / 'spend.db'}", **servers}
        return [
            *(row for store, url in servers.items() for row in distance.measure(store, url)),
            *(row for store, url in urls.items() for row in load.measure(store, url, seconds)),
            *crowd.measure(urls, users, folder),
        ]
