"""What only the Redis store has: a server, its keys, no journal, and a network in between."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random
from unittest import mock

import pytest

from executionkit_integrations import CostTracker, StoreUnavailableError
from executionkit_integrations._books.books import Books
from executionkit_integrations._values.periods import calendar_for
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._open import open_store
from executionkit_integrations.stores._types import OPEN, Charge, Entry, Limit, Write
from tests.stores.calls import COST, REPLY, LangChainCaller
from tests.stores.helpers import PASSWORD, wait_until
from tests.stores.proxy import Proxy

redis = pytest.importorskip("redis")

NOW = calendar_for("UTC").now()
LATER = 2**33


def dump(server):
    with server.client() as client:
        return {key: client.dump(key) for key in client.scan_iter()}


def books_at(store, timeout=30):
    return Books(open_store(store, timeout=timeout))


def charge_of(cost, root="a"):
    tallies = dict.fromkeys([root, f"{root}/b"], Tally(cost, calls=1))
    return Charge("model", "step", tallies, False, LATER, LATER)


def opened(call, root="a"):
    amounts = dict.fromkeys([root, f"{root}/b"], 5)
    return Entry(call, root, NOW, amounts, OPEN, estimate=lambda: charge_of(1, root))


def reserve(books, call, root="a", lease=60):
    return books.write(Write(root, opened(call, root), [Limit(root, "all", 99, 5)], lease)).verdict


def settling(call, cost, root="a"):
    return Write(root, opened(call, root).settled(charge_of(cost, root)))


def balance(books, root="a"):
    [found] = books.read(root, [(root, "all")])
    return found.spent, found.reserved


def days_ago(days):
    return mock.patch("time.time", return_value=time.time() - days * 86400)


def use_every_script(store, root):
    books = books_at(store)
    assert reserve(books, "lapsing", root, lease=0) == reserve(books, "open", root) == "done"
    books.renew(root, ["open"], 60)
    doubtful = replace(settling("lapsing", 3, root).entry, is_provisional=True)
    books.rewrite([doubtful, doubtful.corrected(charge_of(4, root))])
    assert balance(books, root) == (4, 5)
    assert books.mark_alert(root, (root, NOW.day), "alert", "token")
    assert len(books.holds(root, root)) == 1

    tracker = CostTracker(name=root, per="day", store=store)
    with days_ago(500):
        tracker.charge(1)
    tracker.child("c").credit(2, id="ticket")
    tracker.reset()
    tracker.child("c").override_cap(9)
    tracker.child("d").charge(2)
    while books.store.drop_expired([root], LATER):
        pass
    assert (tracker.report().total, tracker.child("c").status().max_cost) == (2, 9)
    assert books.ranking(root, NOW.day, 5).children == 1
    tracker.child("c").forget()
    assert not books.exists(f"{root}/c")
    tracker.close()


def test_scripts_touch_only_the_keys_that_they_declare(server):
    use_every_script(server.url, "a")  # The monitor of redis-py 5.0 misreads an EVAL.
    server.command("FLUSHALL")
    # Some arguments are binary, which redis-py's own monitor cannot read.
    with socket.create_connection(("127.0.0.1", server.port)) as monitor:
        monitor.sendall(b"MONITOR\r\n")
        lines = monitor.makefile("rb")
        lines.readline()
        use_every_script(server.url, "a")
        server.command("ECHO", "the end")
        declared, checked = set(), 0
        while b"the end" not in (line := lines.readline()):
            keys = {word for word in line.split(b'"') if word.startswith(b"executionkit:")}
            if b" lua] " in line:
                assert keys <= declared
                checked += len(keys)
            else:
                declared = keys
    assert checked > 100
    assert all(key.startswith(b"executionkit:{a}:") for key in dump(server))


def test_a_call_is_two_round_trips_and_the_same_commands_with_many_children(server, provider):
    provider.reply = REPLY
    company = CostTracker(name="a", max_cost=500, store=server.url)

    def commands(user):
        company.status()  # The writer has finished whatever followed the call before.
        server.command("CONFIG", "RESETSTAT")
        LangChainCaller(provider, company.child(user)).ask()
        counts = server.command("INFO", "commandstats")
        return {name.removeprefix("cmdstat_"): counts[name]["calls"] for name in counts}

    commands("loading")
    few = commands("few")
    crowd = replace(charge_of(1), tallies={f"a/{n}": Tally(1, calls=1) for n in range(1000)})
    books_at(server.url).write(Write("a", opened("crowd").settled(crowd)))
    assert commands("many") == few
    assert few["evalsha"] == 2
    # These take longer as a key, or the database, grows.
    assert not {"hgetall", "hkeys", "hvals", "smembers", "zrange", "keys", "scan"} & set(few)


def test_a_batch_for_many_roots_is_one_round_trip_and_one_root_fails_alone(server):
    books = books_at(server.url)
    books.write(settling("loads the script", 1))
    server.command("SET", "executionkit:{newer}:format", 99)
    writes = [settling(str(n), n, root) for n, root in enumerate(["x", "newer", "y", "x"])]
    _, newer, *_ = books.write_all(writes)
    assert "format 99 is newer" in str(newer)
    assert [balance(books, root) for root in "xy"] == [(3, 0), (2, 0)]

    with server.client() as client:
        before = client.info("stats")["total_reads_processed"]
        books.write_all([settling("again", 1, root) for root in "xyz"])
        assert client.info("stats")["total_reads_processed"] == before + 2  # One is for INFO.


def let_other_calls_pass(server, forgotten):
    """As after 200,000 other calls, Redis has none of the ids that have ended so far."""
    fill = "for i = 1, 100000 do redis.call('SADD', KEYS[1], i) end"
    for generation in range(2):
        server.command("EVAL", fill, 1, "executionkit:{a}:ended")
        books_at(server.url).write(settling(f"{generation} after {forgotten}", 0))
    with server.client() as client:
        assert not any(client.sismember(key, forgotten) for key in client.keys("*ended*"))


def test_a_settle_counts_once_however_many_calls_pass_before_it_is_sent_again(server):
    with Proxy(server.port) as proxy:
        books = books_at(server.client(port=proxy.port, retry=None))
        books.write(settling("loads the script", 0))
        proxy.lose_reply_to = b"the-call"
        with pytest.raises(StoreUnavailableError):
            books.write(settling("the-call", 7))
        first_request = proxy.commands[-1]
        books.write(settling("goes first", 1))
        let_other_calls_pass(server, forgotten="the-call")
        reserve(books, "overdue", lease=0)  # So the first resend is put off until this has lapsed.
        books.write(settling("the-call", 7))
        books.write(settling("confirms it", 0))
    let_other_calls_pass(server, forgotten="confirms it")
    assert balance(books_at(server.url)) == (9, 0)

    # Nor does it count if the network delivers a copy of the first request after all that.
    with socket.create_connection(("127.0.0.1", server.port)) as late:
        late.sendall(first_request)
        assert b"overtaken" in late.recv(1000)
    assert balance(books_at(server.url)) == (9, 0)
    assert b"the-call" not in b"".join(server.command("HVALS", "executionkit:{a}:senders"))


def test_threads_that_overtake_each_other_each_count_once(redis_url):
    tracker = CostTracker(max_cost=0, store=redis_url)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(tracker.credit, [1] * 100))
    assert tracker.status().max_cost == 100


def test_a_command_whose_reply_is_lost_is_sent_again_and_counts_once(shared_redis, redis_url):
    with Proxy(shared_redis.port) as proxy:
        books = books_at(proxy.url)
        for marker, use in [
            (b"the-call", lambda: reserve(books, "the-call") == "done"),
            (b"the-call", lambda: books.write(settling("the-call", 4))),
            (b"receipt", lambda: books.credit("a", "a", NOW, 3, "ticket")),
            (b"the-token", lambda: books.mark_alert("a", ("a", "all"), "alert", "the-token")),
        ]:
            proxy.lose_reply_to = marker
            assert use()
            assert proxy.lose_reply_to is None
        [found] = books.read("a", [("a", "all")])
    assert (found.spent, found.reserved, found.credits) == (4, 0, 3)


def test_a_call_goes_on_when_its_idle_connection_was_dropped(shared_redis, redis_url, provider):
    provider.reply = REPLY
    with Proxy(shared_redis.port) as proxy:
        tracker = CostTracker(store=proxy.url, store_timeout=1)
        caller = LangChainCaller(provider, tracker)
        caller.ask()
        tracker.status()
        proxy.forget_connections()
        caller.ask()
        assert tracker.total_cost == 2 * COST


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_a_demoted_primary_is_left_for_what_its_name_now_leads_to(
    server, shared_redis, redis_url, serves_stale_data
):
    with Proxy(server.port) as proxy:
        books = books_at(proxy.url)
        books.write(settling("first", 1))
        server.command("CONFIG", "SET", "replica-serve-stale-data", serves_stale_data)
        server.command("REPLICAOF", "127.0.0.1", server.bus_port)  # Nothing listens there.
        proxy.upstream = shared_redis.port
        books.write(settling("second", 5))
        assert balance(books) == (5, 0)


def test_a_restart_loses_the_scripts_and_nothing_else(server):
    books = books_at(server.url)
    books.write(settling("done", 10))
    reserve(books, "open")
    server.kill()
    with pytest.raises(StoreUnavailableError, match=str(server.port)):
        balance(books)
    server.start()
    assert balance(books) == (10, 5)

    server.kill()
    server.start()
    books.write_all([settling("done", 10), settling("open", 1), settling("other", 1, "other")])
    assert (balance(books), balance(books, "other")) == ((11, 0), (1, 0))


def test_a_flushed_redis_is_a_fresh_store_in_which_a_running_call_counts(shared_redis, redis_url):
    books = books_at(redis_url)
    books.write(settling("done", 10))
    reserve(books, "open")
    shared_redis.command("FLUSHALL")
    books.write(settling("open", 1))
    assert (reserve(books, "next"), balance(books)) == ("done", (1, 5))


def test_a_full_redis_refuses_whole_writes_and_still_reads_renews_and_clears(server):
    books = books_at(server.url)
    reserve(books, "open")
    books.write(settling("done", 2))
    server.command("CONFIG", "SET", "maxmemory", "1")
    before = dump(server)
    for write in [settling("open", 1), settling("new", 1, "other"), Write("a", opened("new"))]:
        with pytest.raises(StoreUnavailableError, match="out of memory"):
            books.write(write)
    assert dump(server) == before

    books.reset("a", "a/b", NOW, "day")
    assert [each.spent for each in books.read("a", [("a", "all"), ("a/b", "all")])] == [2, 0]
    books.renew("a", ["open"], 0)
    assert balance(books) == (3, 0)
    server.command("CONFIG", "SET", "maxmemory", "0")
    books.write(settling("open", 3))
    server.command("CONFIG", "SET", "maxmemory", "1")
    books.forget("a", "a")
    assert dump(server) == {}


@pytest.mark.parametrize("forbidden", [(), ("-config",)])
def test_a_server_that_evicts_is_refused_until_that_is_changed(server, provider, forbidden):
    provider.reply = REPLY
    server.command("ACL", "SETUSER", "worker", "on", f">{PASSWORD}", "~*", "+@all", *forbidden)
    server.command("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    tracker = CostTracker(store=server.url.replace("//", f"//worker:{PASSWORD}@"))
    caller = LangChainCaller(provider, tracker)
    with pytest.raises(StoreUnavailableError, match=r"allkeys-lru.*Set maxmemory-policy"):
        caller.ask()
    assert (provider.requests, dump(server)) == ([], {})

    server.command("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
    caller.ask()
    assert tracker.total_cost == COST
    with server.client() as client:  # Such a policy evicts only the keys that have a time to live.
        assert set(map(client.ttl, client.keys())) == {-1}


def test_a_user_who_may_not_run_dangerous_commands_can_do_everything(server):
    rules = ("on", f">{PASSWORD}", "~executionkit:*", "+@all", "-@dangerous")
    server.command("ACL", "SETUSER", "worker", *rules)
    url = server.url.replace("//", f"//worker:{PASSWORD}@")
    use_every_script(url, "a")
    assert books_at(url).store.roots() == ["a"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (("SET", "executionkit:{a}:format", "3"), "format 3 is newer"),
        (("SET", "executionkit:{a}:format", "mine"), "not a budget store"),
        (("HSET", "executionkit:{a}:format", "x", "y"), "not a budget store"),
        (("HSET", "executionkit:{a}:totals:all", "a", "mine"), "not a budget store"),
    ],
)
def test_a_newer_or_foreign_format_is_refused_untouched(shared_redis, redis_url, command, cause):
    shared_redis.command(*command)
    before, books = dump(shared_redis), books_at(redis_url)
    for use in (
        lambda: reserve(books, "call"),
        lambda: balance(books),
        lambda: books.forget("a", "a"),
    ):
        with pytest.raises(StoreUnavailableError, match=cause):
            use()
    assert dump(shared_redis) == before


def test_old_days_and_processes_that_are_long_gone_leave_nothing(shared_redis, redis_url):
    with days_ago(800):
        year = calendar_for("UTC").now().day[:4].encode()
        gone = CostTracker(name="a", store=redis_url, store_timeout=29)
        gone.charge(1)
        gone.close()
    assert any(year in key for key in dump(shared_redis))
    [sender] = shared_redis.command("HKEYS", "executionkit:{a}:senders")
    shared_redis.command("ZADD", "executionkit:{a}:senders-seen", 0, sender)

    CostTracker(name="a", store=redis_url).charge(1)
    wait_until(lambda: not shared_redis.command("HEXISTS", "executionkit:{a}:senders", sender))
    assert not any(year in key for key in dump(shared_redis))


def test_listings_do_not_depend_on_where_pages_end(redis_url, monkeypatch):
    listings = "executionkit_integrations.stores._redis.store"
    monkeypatch.setattr(f"{listings}._ROWS_AT_ONCE", 4)
    monkeypatch.setattr(f"{listings}._FIELDS_AT_ONCE", 2)
    random, roots = Random(1), [CostTracker(name="a", store=each) for each in (redis_url, None)]
    for call in range(40):
        names, step = random.choice(["", "b", "b c", "b-c", "b0", "d", "d e"]), random.choice("s/ ")
        with days_ago(random.randrange(3)):
            for budget in roots:
                for name in names.split():
                    budget = budget.child(name)
                budget.charge(1000 - call, step=step)
    for by in ("budget", "day", ("budget", "step")):
        for options in ({}, {"since": NOW.day}, {"top": 2}):
            paged, whole = (root.report(by, **options).to_dicts() for root in roots)
            assert paged == whole != []
    paged, whole = (root.report("budget", depth=1, top=2).to_dicts() for root in roots)
    assert paged == whole


def test_totals_stand_in_for_sums_only_while_they_cover_the_same_calls(redis_url):
    company = CostTracker(name="a", store=redis_url, retention_days=5)

    def costs():
        rows = company.report("budget", since="2000-01-01").to_dicts()
        return {row["budget"]: row["cost"] for row in rows}

    with days_ago(20):
        company.child("b").charge(1)
    assert costs() == {"a/b": 1}
    company.child("b").charge(10)
    wait_until(lambda: costs() == {"a/b": 10})
    assert company.child("b").total_cost == 11


def test_the_journal_is_an_error_that_names_the_stores_that_have_one(redis_url):
    with pytest.raises(ValueError, match="SQLite or Postgres"):
        CostTracker(store=redis_url).calls()
