import pytest

from tests.redis_server import RedisServer
from tests.stores.books import books_at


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
