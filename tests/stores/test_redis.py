"""What only the Redis store has: a server, its keys, and a network in between."""

import threading
import time

import pytest

from executionkit_integrations._values.errors import StoreUnavailableError
from tests.stores.helpers import (
    ALIVE,
    ENDED,
    NOW,
    all_rows,
    balance,
    entry,
    eventually,
    reserve,
    settle,
    slot_at,
    store_at,
)
from tests.stores.proxy import Proxy

redis = pytest.importorskip("redis")


def dump(server):
    with server.client() as client:
        return {key: client.dump(key) for key in client.scan_iter()}


def use_every_script(store, root):
    child = f"{root}/b"
    reserve(store, "lapsing", child, 5, most=100, lease=ENDED, hourly=True)
    reserve(store, "open", child, 5)
    store.renew(root, ["open"], ALIVE)
    settle(store, "lapsing", child, 3, slot=slot_at("2031-03-11T09:00"))
    settle(store, "forgotten", child, 20, hourly=True)
    store.claim(root, (child, NOW.day), "alert", "token")
    store.reset(root, root, NOW, "day")
    settle(store, "later", child, 4, slot=slot_at("2033-01-01T09:00"))
    assert balance(store, root) == (7, 5)
    assert len(store.holds(root, root)) == 1
    assert [row.tally.cost for row in all_rows(store, root, True)] == [4, 4]
    assert child in dict(store.budgets())


def test_scripts_touch_only_the_keys_that_they_declare(server):
    use_every_script(store_at(server.url), "a")  # The monitor of redis-py 5.0 misreads an EVAL.
    server.command("FLUSHALL")
    with server.client() as client, client.monitor() as monitor:
        use_every_script(store_at(server.url), "a")
        client.echo("end")
        declared, checked = set(), 0
        while (seen := monitor.next_command())["command"] != "ECHO end":
            keys = {word for word in seen["command"].split() if word.startswith("executionkit:")}
            if seen["client_type"] == "lua":
                assert keys <= declared
                checked += len(keys)
            else:
                declared = keys
    assert checked > 100
    assert all(key.startswith(b"executionkit:{a}:") for key in dump(server))


def test_a_call_is_two_round_trips(shared_redis, redis_url):
    with Proxy(shared_redis.port) as proxy:
        store = store_at(proxy.url)
        for call in ("loads the scripts", "counted"):
            proxy.commands.clear()
            reserve(store, call, f"a/{len(call)}/c", 5, most=100)
            settle(store, call, f"a/{len(call)}/c", 5)
        assert len(proxy.commands) == 2


def test_a_call_runs_the_same_commands_with_many_children(server):
    store = store_at(server.url)

    def commands(call):
        server.command("CONFIG", "RESETSTAT")
        reserve(store, call, f"a/{call}", 1, most=10**6)
        settle(store, call, f"a/{call}", 1)
        counts = server.command("INFO", "commandstats")
        return {name.removeprefix("cmdstat_"): counts[name]["calls"] for name in counts}

    commands("loading")
    few = commands("few")
    tallies = [entry(f"a/{number}", 1).tallies[1] for number in range(1000)]
    store.settle("a", "crowd", entry("a", 1)._replace(tallies=tallies), [])
    assert commands("many") == few
    assert few["evalsha"] == 2
    # These take longer as a key, or the database, grows.
    assert not {"hgetall", "hkeys", "hvals", "smembers", "zrange", "keys", "scan"} & set(few)


def test_a_command_whose_reply_is_lost_is_sent_again_and_counts_once(shared_redis, redis_url):
    with Proxy(shared_redis.port) as proxy:
        store = store_at(proxy.url)
        proxy.lose_reply_to = b"the-call"
        assert reserve(store, "the-call", "a", 9, most=0)
        assert (proxy.lose_reply_to, balance(store, "a")) == (None, (0, 9))
        proxy.lose_reply_to = b"the-call"
        assert settle(store, "the-call", "a", 4) == 4
        assert (proxy.lose_reply_to, balance(store, "a")) == (None, (4, 0))
        proxy.lose_reply_to = b"the-token"
        assert store.claim("a", ("a", "all"), "alert", "the-token")
        assert proxy.lose_reply_to is None


def test_a_connection_that_sat_idle_is_not_trusted(shared_redis, redis_url, monkeypatch):
    with Proxy(shared_redis.port) as proxy:
        store = store_at(proxy.url, timeout=10)
        settle(store, "first", "a", 1)
        proxy.forget_connections()
        monkeypatch.setattr("executionkit_integrations.stores._redis.link._IDLE_SECONDS", 0)
        assert settle(store, "second", "a", 1) == 2


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_a_demoted_primary_is_left_for_what_its_name_now_leads_to(
    server, shared_redis, redis_url, serves_stale_data
):
    with Proxy(server.port) as proxy:
        store = store_at(proxy.url)
        settle(store, "first", "a", 1)
        server.command("CONFIG", "SET", "replica-serve-stale-data", serves_stale_data)
        server.command("REPLICAOF", "127.0.0.1", server.bus_port)  # Nothing listens there.
        proxy.upstream = shared_redis.port
        assert settle(store, "second", "a", 5) == 5


def test_a_restart_loses_the_scripts_and_nothing_else(server):
    store = store_at(server.url)
    settle(store, "done", "a", 10)
    reserve(store, "open", "a", 5)
    server.kill()
    with pytest.raises(StoreUnavailableError, match=str(server.port)):
        balance(store, "a")
    server.start()
    assert server.command("INFO", "memory")["number_of_cached_scripts"] == 0
    assert balance(store, "a") == (10, 5)

    server.kill()
    server.start()
    assert [settle(store, call, "a", 1) for call in ("done", "open")] == [10, 11]


def test_a_full_redis_refuses_whole_writes_and_still_reads_and_renews(server):
    store = store_at(server.url)
    reserve(store, "open", "a", 5)
    server.command("CONFIG", "SET", "maxmemory", "1")
    before = dump(server)
    for write in (reserve, settle):
        for call, root in [("new", "a"), ("new", "other")]:
            with pytest.raises(StoreUnavailableError, match="out of memory"):
                write(store, call, root, 1)
    with pytest.raises(StoreUnavailableError, match="out of memory"):
        settle(store, "open", "a", 1)
    assert dump(server) == before

    store.renew("a", ["open"], ENDED)
    assert balance(store, "a") == (1, 0)
    server.command("CONFIG", "SET", "maxmemory", "0")
    assert settle(store, "open", "a", 3) == 3


@pytest.mark.parametrize("connected", [False, True])
def test_our_timeout_holds_whatever_the_clients_own(server, connected):
    # Were the client's patience used, this test would never end.
    forever = redis.retry.Retry(redis.backoff.NoBackoff(), -1)
    store = store_at(server.client(socket_timeout=None, retry=forever), timeout=1)
    if connected:
        eventually(lambda: settle(store, "first", "other", 1))
    server.freeze()
    with pytest.raises(StoreUnavailableError, match="did not answer in 1 s"):
        settle(store, "call", "a", 1)
    server.thaw()
    assert eventually(lambda: settle(store, "call", "a", 1)) == 1
    assert balance(store_at(server.url), "a") == (1, 0)


def test_the_timeout_covers_a_credential_provider_that_hangs(shared_redis):
    release = threading.Event()

    class Hanging(redis.CredentialProvider):
        def get_credentials(self):
            release.wait()
            return ("unused",)

    began = time.monotonic()
    with pytest.raises(StoreUnavailableError, match="did not answer"):
        balance(store_at(shared_redis.client(credential_provider=Hanging()), timeout=0.1), "a")
    release.set()
    assert time.monotonic() - began >= 0.1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (("SET", "executionkit:{a}:format", "2"), "format 2, which is newer"),
        (("SET", "executionkit:{a}:format", "mine"), "not a budget store"),
        (("HSET", "executionkit:{a}:format", "x", "y"), "not a budget store"),
        (("SET", "executionkit:{a}:holds", "mine"), "not a budget store"),
    ],
)
def test_a_newer_or_foreign_format_is_refused_untouched(shared_redis, redis_url, command, cause):
    shared_redis.command(*command)
    before, store = dump(shared_redis), store_at(redis_url)
    for use in (reserve, settle):
        with pytest.raises(StoreUnavailableError, match=cause):
            use(store, "call", "a", 1)
    with pytest.raises(StoreUnavailableError, match=cause):
        balance(store, "a")
    assert dump(shared_redis) == before


def test_ids_are_remembered_for_one_full_generation(shared_redis, redis_url):
    store = store_at(redis_url)
    fill = "for i = 1, 99998 do redis.call('SADD', KEYS[1], i) end"
    for generation in "xy":
        settle(store, f"first {generation}", "a", 1)
        shared_redis.command("EVAL", fill, 1, "executionkit:{a}:ended")
        spent = settle(store, f"last {generation}", "a", 1)
        assert settle(store, f"first {generation}", "a", 1) == spent
    with shared_redis.client() as client:
        assert sum(map(client.scard, client.keys("*ended*"))) == 100_000


def test_retention_leaves_no_key_of_an_old_day(shared_redis, redis_url):
    store = store_at(redis_url)
    settle(store, "old", "a/b", 1)
    assert any(b"2031" in key for key in dump(shared_redis))
    settle(store, "new", "a", 1, slot=slot_at("2033-01-01T09:00"))
    assert not any(b"2031" in key for key in dump(shared_redis))
