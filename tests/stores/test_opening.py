"""URLs, clients, and opening only for reading."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from executionkit_integrations._values.errors import StoreUnavailableError
from executionkit_integrations._values.usage import Tally
from tests.redis_server import RedisServer, free_ports
from tests.stores.helpers import (
    ENDED,
    NOW,
    PASSWORD,
    all_rows,
    balance,
    reserve,
    settle,
    store_at,
    texts_of,
)

redis = pytest.importorskip("redis")

HOST = "127.0.0.1:1"  # Opening connects to nothing.


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "bare path"),
        ("spend.db", "bare path"),
        (Path("spend.db"), "bare path"),
        (f":{PASSWORD}@{HOST}", "bare path or host"),
        (f"postgres://me:{PASSWORD}@{HOST}/db", "unknown scheme 'postgres'"),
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
        store_at(url)
    assert PASSWORD not in texts_of(caught.value)
    assert not list(tmp_path.iterdir())


def test_other_objects_are_refused_by_type():
    with pytest.raises(TypeError, match="asyncio Redis client"):
        store_at(redis.asyncio.Redis.from_url(f"redis://{HOST}"))
    with pytest.raises(TypeError, match="not ConnectionPool"):
        store_at(redis.ConnectionPool.from_url(f"redis://{HOST}"))
    with pytest.raises(TypeError, match="type int"):
        store_at(6379)


def test_a_missing_redis_py_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ImportError, match=r"executionkit-integrations\[redis\]"):
        store_at(f"redis://{HOST}")


def test_a_relative_path_is_resolved_at_once_and_created_on_first_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = store_at("sqlite:///spend #1 100%.db")
    assert not list(tmp_path.iterdir())
    monkeypatch.chdir(tmp_path.parent)
    settle(store, "call", "a", 1)
    store.close()
    assert [path.name for path in tmp_path.iterdir()] == ["spend #1 100%.db"]


@pytest.mark.parametrize(
    "options", [{}, {"decode_responses": True}, {"protocol": 3}, {"single_connection_client": True}]
)
def test_the_users_own_client_works_and_pickles(shared_redis, redis_url, options):
    with shared_redis.client(db=3, **options) as client:
        store = store_at(client)
        assert store.identity == store_at(f"{redis_url}/3").identity
        settle(store, "1", "a", 2**60)
        assert settle(pickle.loads(pickle.dumps(store)), "2", "a", 1) == 2**60 + 1
        store.close()
        assert client.dbsize() > 0
    assert balance(store_at(redis_url), "a") == (0, 0)


def test_a_password_is_used_and_never_shown(tmp_path):
    with RedisServer(tmp_path, "--requirepass", f"{PASSWORD}/") as server:
        store = store_at(server.url.replace("//", f"//:{PASSWORD}%2F@"))
        assert settle(store, "call", "a", 1) == 1
        assert PASSWORD not in store.identity
        with pytest.raises(StoreUnavailableError, match="password") as caught:
            balance(store_at(server.url.replace("//", f"//:{PASSWORD}@")), "a")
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
        trusting = store_at(f"{url}?ssl_ca_certs={certificate}")
        assert settle(pickle.loads(pickle.dumps(trusting)), "call", "a", 1) == 1
        with pytest.raises(StoreUnavailableError, match="certificate verify failed"):
            balance(store_at(url), "a")


def test_a_server_that_quotes_the_password_back_is_not_repeated(tmp_path):
    with (
        RedisServer(tmp_path, "--rename-command", "AUTH", "") as server,
        pytest.raises(StoreUnavailableError, match="unknown command") as caught,
    ):
        balance(store_at(server.url.replace("//", f"//:{PASSWORD}@")), "a")
    assert PASSWORD not in texts_of(caught.value)


def test_reading_only_shows_lapsed_holds_and_changes_nothing(shared_url, tmp_path, shared_redis):
    def contents():
        changes = shared_redis.command("INFO", "persistence")["rdb_changes_since_last_save"]
        return changes, {path: path.read_bytes() for path in tmp_path.iterdir()}

    writer = store_at(shared_url)
    settle(writer, "done", "a", 10)
    reserve(writer, "running", "a", 100)
    reserve(writer, "dead", "a/b", 50, expected=3, lease=ENDED)
    writer.close()
    before = contents()

    reader = store_at(shared_url, read_only=True)
    assert reader.read("a", [("a", NOW.day)]) == [(Tally(13, 3, calls=2), 100)]
    assert [(row.budget, row.tally.cost) for row in all_rows(reader, "a", True)] == [
        ("a", 13),
        ("a/b", 3),
    ]
    assert dict(reader.budgets()) == {"a": None, "a/b": None}
    with pytest.raises(StoreUnavailableError, match="only for reading"):
        settle(reader, "new", "a", 1)
    reader.close()
    assert contents() == before


def test_a_reader_follows_a_writer_that_comes_and_goes(shared_url):
    writer = store_at(shared_url)
    settle(writer, "0", "a", 1)
    writer.close()
    reader = store_at(shared_url, read_only=True)
    for count in range(1, 5):
        assert balance(reader, "a") == (count, 0)
        settle(writer, str(count), "a", 1)
        if count % 2:
            writer.close()
