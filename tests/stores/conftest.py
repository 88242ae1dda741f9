import itertools

import pytest

from tests.redis_server import RedisServer
from tests.stores.books import books_at
from tests.stores.helpers import wait_until

_EMPTY_EVERY_TABLE = """DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables WHERE tablename ~ '^executionkit_(?!format)' LOOP
        EXECUTE 'DELETE FROM ' || name;
    END LOOP;
END $$"""
_numbers = itertools.count()


@pytest.fixture(scope="session")
def _spare_databases():
    return []


@pytest.fixture
def postgres_database(shared_postgres, _spare_databases):
    """An earlier test's database, emptied, as making the tables takes longer than most tests.

    It gets a new name, so that no earlier test's tracker can reach it.
    """
    name = _spare_databases.pop() if _spare_databases else shared_postgres.create_database()
    yield name
    next_name = f"used_{next(_numbers)}"
    with shared_postgres.connect() as admin:
        ending = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
        wait_until(lambda: not admin.execute(ending, [name]).rowcount)
        admin.execute(f"ALTER DATABASE {name} RENAME TO {next_name}")
    shared_postgres.run(_EMPTY_EVERY_TABLE, next_name)
    _spare_databases.append(next_name)


@pytest.fixture
def books(store_url):
    books = books_at(store_url)
    yield books
    books.store.close()


@pytest.fixture
def server(tmp_path):
    """A Redis of the test's own. It keeps its data through a kill."""
    with RedisServer(tmp_path / "redis", "--appendonly", "yes", "--appendfsync", "no") as server:
        yield server
