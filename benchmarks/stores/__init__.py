"""What a shared store adds to a call, and how it copes with many users. No model is timed.

Each module says how its rows are measured. Every server runs on this machine, and none waits for
its disk.
"""

import tempfile
from pathlib import Path

from benchmarks.stores import crowd, distance, load
from tests.postgres_server import PostgresServer
from tests.redis_server import RedisServer


def measure(users: int = 100_000, seconds: float = 3.0) -> list[list[str]]:
    """A table with a column for each store. Its first row is the header."""
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder) / "redis") as redis,
        PostgresServer() as postgres,
    ):
        urls = {
            "SQLite": f"sqlite:///{folder}/spend.db",
            "Redis": redis.url,
            "Postgres": postgres.url_of(postgres.create_database()),
        }
        columns = [_column(url, users, seconds) for url in urls.values()]
    rows = [[work, *(column.get(work, "") for column in columns)] for work in columns[-1]]
    return [["Work", *urls], *rows]


def _column(url: str, users: int, seconds: float) -> dict[str, str]:
    far = {} if url.startswith("sqlite") else distance.measure(url)
    return load.measure(url, seconds) | far | crowd.measure(url, users)
