"""URLs, clients, and opening only for reading."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from executionkit_integrations import CostTracker, StoreUnavailableError
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._types import Balance
from tests.redis_server import RedisServer, free_ports
from tests.stores.books import ENDED, NOW, balance, books_at, reserve, rows, settle
from tests.stores.helpers import PASSWORD, texts_of

redis = pytest.importorskip("redis")

HOST = "127.0.0.1:1"  # Opening connects to nothing.


def reopened(books):
    """As another process opens it from a pickle."""
    return books_at(pickle.loads(pickle.dumps(books.store.target)), timeout=29)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "bare path"),
        ("spend.db", "bare path"),
        (Path("spend.db"), "bare path"),
        (f":{PASSWORD}@{HOST}", "bare path or host"),
        (f"mysql://me:{PASSWORD}@{HOST}/db", "unknown scheme 'mysql'"),
        ("sqlite://", "needs a file"),
        ("sqlite:///:memory:", "needs a file"),
        ("sqlite://spend.db", "three slashes"),
        (f"sqlite://me:{PASSWORD}@host/spend.db", "no host"),
        (f"sqlite:///spend.db?password={PASSWORD}", "options"),
        ("sqlite:///missing/spend.db", "directory .*missing' does not exist"),
        ("sqlite:///.", "is a directory"),
        ("sqlite:///new/", "not a directory"),
        ("redis://", "host or port"),
        (f"redis://:{PASSWORD}@127.0.0.1:port", "host or port"),
        (f"redis://:{PASSWORD}@127.0.0.1:70000", "host or port"),
        (f"redis://me:{PASSWORD}", "host or port"),
        (f"redis://me:{PASSWORD}/x@{HOST}", "percent-encode"),
        (f"redis://me:1#{PASSWORD}@{HOST}", "percent-encode"),
        (f"redis://me:1?{PASSWORD}@{HOST}", "percent-encode"),
        (f"redis://me:1/{PASSWORD}@{HOST}", "database number"),
        (f"rediss://:[{PASSWORD}]@{HOST}", "percent-encode"),
        (f"redis://{HOST}?{PASSWORD}=1", "option"),
        (f"redis://{HOST}?db={PASSWORD}", "option"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=cause) as caught:
        books_at(url)
    assert PASSWORD not in texts_of(caught.value)
    assert not list(tmp_path.iterdir())


def test_other_objects_are_refused_by_type():
    with pytest.raises(TypeError, match="asyncio Redis client"):
        books_at(redis.asyncio.Redis.from_url(f"redis://{HOST}"))
    with pytest.raises(TypeError, match="not ConnectionPool"):
        books_at(redis.ConnectionPool.from_url(f"redis://{HOST}"))
    with pytest.raises(TypeError, match="type int"):
        books_at(6379)


async def test_a_bad_url_fails_at_once_in_async_code_too(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        CostTracker(store=f"sqlite:///{tmp_path}/missing/spend.db")


def test_a_missing_psycopg_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ImportError, match=r"executionkit-integrations\[postgres\]"):
        books_at(f"postgresql://{HOST}/absent")


def test_a_missing_redis_py_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ImportError, match=r"executionkit-integrations\[redis\]"):
        books_at(f"redis://{HOST}")


def test_a_relative_path_is_resolved_at_once_and_created_on_first_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    books = books_at("sqlite:///spend #1 100%.db")
    assert not list(tmp_path.iterdir())
    monkeypatch.chdir(tmp_path.parent)
    settle(books, "call", "a", 1)
    books.store.close()
    assert [path.name for path in tmp_path.iterdir()] == ["spend #1 100%.db"]


def test_a_password_is_used_and_never_shown(tmp_path):
    with RedisServer(tmp_path, "--requirepass", f"{PASSWORD}/") as server:
        books = books_at(server.url.replace("//", f"//:{PASSWORD}%2F@"))
        assert settle(books, "call", "a", 1) == 1
        assert PASSWORD not in books.store.identity
        with pytest.raises(StoreUnavailableError, match="password") as caught:
            balance(books_at(server.url.replace("//", f"//:{PASSWORD}@")), "a")
    assert PASSWORD not in texts_of(caught.value)


def test_rediss_checks_the_servers_certificate(tmp_path):
    [port], key, certificate = free_ports(1), tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = (
        "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    files = ("--tls-key-file", key, "--tls-cert-file", certificate)
    with RedisServer(tmp_path, "--tls-port", str(port), "--tls-auth-clients", "no", *files):
        url = f"rediss://127.0.0.1:{port}"
        trusting = books_at(f"{url}?ssl_ca_certs={certificate}")
        assert settle(reopened(trusting), "call", "a", 1) == 1
        with pytest.raises(StoreUnavailableError, match="certificate verify failed"):
            balance(books_at(url), "a")


def test_a_server_that_quotes_the_password_back_is_not_repeated(tmp_path):
    with (
        RedisServer(tmp_path, "--rename-command", "AUTH", "") as server,
        pytest.raises(StoreUnavailableError, match="unknown command") as caught,
    ):
        balance(books_at(server.url.replace("//", f"//:{PASSWORD}@")), "a")
    assert PASSWORD not in texts_of(caught.value)


def test_reading_only_shows_lapsed_holds_and_changes_nothing(shared_url, tmp_path, shared_redis):
    def contents():
        changes = shared_redis.command("INFO", "persistence")["rdb_changes_since_last_save"]
        return changes, {path: path.read_bytes() for path in tmp_path.iterdir()}

    writer = books_at(shared_url)
    settle(writer, "done", "a", 10)
    reserve(writer, "running", "a", 100)
    reserve(writer, "dead", "a/b", 50, expected=3, lease=ENDED)
    writer.store.close()
    before = contents()

    reader = books_at(shared_url, access="read")
    assert reader.read("a", [("a", NOW.day)]) == [Balance(Tally(13, 3, calls=2), 100)]
    assert [(row.budget, row.tally.cost) for row in rows(reader, "a", depth=None)] == [
        ("a", 13),
        ("a/b", 3),
    ]
    assert dict(reader.budgets()) == {"a": None, "a/b": None}
    reader.store.close()
    assert contents() == before


def test_a_reader_follows_a_writer_that_comes_and_goes(shared_url):
    writer = books_at(shared_url)
    settle(writer, "0", "a", 1)
    writer.store.close()
    reader = books_at(shared_url, access="read")
    for count in range(1, 5):
        assert balance(reader, "a") == (count, 0)
        settle(writer, str(count), "a", 1)
        if count % 2:
            writer.store.close()
