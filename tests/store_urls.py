"""The fixtures that hand out empty stores."""

import gc

import pytest

from tests.postgres_server import PgBouncer, PostgresServer
from tests.redis_server import RedisServer


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    """The URL of an empty Redis."""
    gc.collect()  # An earlier test's tracker at this URL would take this test's alerts.
    shared_redis.command("FLUSHALL")
    return shared_redis.url


@pytest.fixture(scope="session")
def shared_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_database(shared_postgres):
    """The name of an empty database."""
    name = shared_postgres.create_database()
    yield name
    shared_postgres.drop_database(name)


@pytest.fixture
def postgres_url(shared_postgres, postgres_database):
    """The URL of an empty database, for a role that is no superuser."""
    return shared_postgres.url_of(postgres_database)


@pytest.fixture
def pgbouncer_url(shared_postgres, postgres_database):
    """The same database, through PgBouncer in transaction mode."""
    with PgBouncer(shared_postgres) as bouncer:
        yield bouncer.url_of(postgres_database)


@pytest.fixture(scope="session")
def _spare_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_server(_spare_postgres):
    """A Postgres that the test may kill or freeze, if it leaves it running. `url` is empty."""
    server = _spare_postgres
    server.database = server.create_database()
    server.url = server.url_of(server.database)
    yield server
    server.drop_database(server.database)


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'spend.db'}"


@pytest.fixture(params=["memory", "sqlite", "postgres", "redis"])
def store_url(request):
    """A `store=` argument for each kind of store. It is None for memory."""
    return None if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def shared_url(request):
    """A `store=` argument for each kind of store that processes can share."""
    return request.getfixturevalue(f"{request.param}_url")
