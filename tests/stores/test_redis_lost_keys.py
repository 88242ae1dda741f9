"""Redis loses one key of a root, as an eviction or a stray DEL makes it."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from executionkit_integrations import CostTracker, CostWarning, StoreUnavailableError
from tests.stores.books import (
    ENDED,
    NOW,
    balance,
    books_at,
    read,
    reserve,
    rows,
    settle,
    slot_at,
)
from tests.stores.test_redis import dump

pytest.importorskip("redis")

PREFIX = "executionkit:{a}:"
BUDGETS = ("a", "a/b", "a/c")
REBUILT = [
    *("format", "expiry", "budgets", "leases", "reserved", f"index:{NOW.day}"),
    *(f"totals:{period}" for period in NOW.periods),
]
GONE = [
    *("holds", "labels", "overrides", "receipts", "lapsed", "lapsed-shares", f"rows:{NOW.day}"),
    *(f"credits:{period}" for period in NOW.periods),
]
HARMLESS = ["inventory", "ended", "lapsed-order", f"steps:{NOW.day}"]


@pytest.fixture
def books(redis_url):
    """A tree with a key of every kind."""
    books = books_at(redis_url)
    settle(books, "earlier", "a/c", 7, slot=slot_at("2025-03-11T09:00"), hourly=True)
    reserve(books, "lapsed", "a/b", 50, expected=3, lease=ENDED, hourly=True)
    settle(books, "done", "a/b", 10, hourly=True, labels={"a/b": (20, "day", "UTC")})
    reserve(books, "open", "a/b", 5, hourly=True)
    books.override_cap("a", "a/b", 100)
    books.credit("a", "a/b", NOW, 4, "ticket")
    return books


def everything(books):
    balances = [read(books, budget, period) for budget in BUDGETS for period in NOW.periods]
    return balances, rows(books, "a", depth=None), list(books.budgets()), books.holds("a", "a")


def lose(server, name):
    assert server.command("DEL", PREFIX + name) == 1


def test_the_lists_above_have_every_kind_of_key(books, shared_redis):
    stored = {key.decode().removeprefix(PREFIX) for key in dump(shared_redis)}
    listed = {*REBUILT, *GONE, *HARMLESS}
    assert listed <= stored
    assert {name.split(":")[0] for name in stored} == {name.split(":")[0] for name in listed}


@pytest.mark.parametrize("name", REBUILT)
def test_a_key_is_rebuilt_from_the_others_with_one_warning(books, shared_redis, name):
    before = everything(books)
    lose(shared_redis, name)
    with pytest.warns(CostWarning, match=f"lost the key .*:{name}") as caught:
        assert everything(books) == everything(books) == before
    assert len(caught) == 1
    assert settle(books, "open", "a/b", 1) == 14
    assert balance(books, "a") == (21, 0)


@pytest.mark.parametrize("name", GONE)
def test_what_cannot_be_rebuilt_is_named_and_the_spend_is_kept(books, shared_redis, name):
    lose(shared_redis, name)
    with pytest.warns(CostWarning, match=f"lost the key .*:{name}") as caught:
        everything(books), books.credit("a", "a/b", NOW, 1, "another")
    assert len(caught) == 1
    assert settle(books, "open", "a/b", 1) == 14
    assert balance(books, "a") == (21, 0)


@pytest.mark.parametrize("name", HARMLESS)
def test_other_keys_hold_no_money(books, shared_redis, name):
    before = everything(books)
    lose(shared_redis, name)
    assert everything(books) == before
    assert settle(books, "lapsed", "a/b", 1) == 11


@pytest.mark.parametrize("name", ["format", "totals:all"])
def test_the_first_releases_data_is_mended_too(redis_url, shared_redis, name):
    CostTracker(name="a", store=redis_url).child("b").charge(3)
    with shared_redis.client() as client:  # That release wrote no inventory and no seals.
        for sealed in client.smembers(f"{PREFIX}inventory") - {b"format"}:
            key = PREFIX + sealed.decode()
            (client.hdel if client.type(key) == b"hash" else client.zrem)(key, "!:sealed")
    lose(shared_redis, "inventory")
    lose(shared_redis, name)
    with pytest.warns(CostWarning, match="lost the key"):
        assert CostTracker(name="a", store=redis_url).child("b").total_cost == 3


def test_a_loss_is_noticed_after_an_older_worker_has_made_the_key_anew(books, shared_redis):
    lose(shared_redis, "totals:all")
    shared_redis.command("HSET", f"{PREFIX}totals:all", "a", bytes(104))
    with pytest.warns(CostWarning, match="totals:all"):
        assert balance(books, "a") == (20, 5)


def test_calls_that_meet_the_loss_together_each_count_once(books, shared_redis, redis_url):
    lose(shared_redis, "totals:all")
    workers = [books_at(redis_url, timeout=30 + number) for number in range(4)]
    with pytest.warns(CostWarning) as caught, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda call: settle(workers[call % 4], str(call), "a/c", 1), range(40)))
    assert (len(caught), balance(books, "a"), balance(books, "a/c")) == (1, (60, 5), (47, 0))


def test_a_warning_that_is_set_to_raise_loses_no_cost(books, shared_redis, caplog):
    lose(shared_redis, "totals:all")
    with warnings.catch_warnings(action="error"):
        assert settle(books, "new", "a", 1) == 21
    assert "lost the key" in caplog.text


def test_a_reader_warns_and_changes_nothing(books, shared_redis, redis_url):
    lose(shared_redis, "format")
    before, reader = dump(shared_redis), books_at(redis_url, access="read")
    with pytest.warns(CostWarning, match="lost the key .*:format") as caught:
        assert (balance(reader, "a"), list(dict(reader.budgets()))) == ((20, 5), list(BUDGETS))
    assert (len(caught), dump(shared_redis)) == (1, before)


def test_resetting_forgetting_and_expiring_are_no_loss(books):
    with warnings.catch_warnings(record=True, action="always") as caught:
        books.reset("a", "a", NOW, None)
        settle(books, "open", "a/b", 1, slot=slot_at("2026-06-01T09:00"))
        settle(books, "late", "a/b", 1)
        books.forget("a", "a")
        assert settle(books, "again", "a/b", 2) == 2
    assert not caught


def test_a_loss_is_noticed_after_the_inventory_was_lost(books, shared_redis):
    lose(shared_redis, "inventory")
    settle(books, "between", "a/b", 1)
    lose(shared_redis, "overrides")
    with pytest.warns(CostWarning, match="lost the key .*:overrides"):
        read(books, "a/b")


def test_an_expired_key_that_an_older_worker_made_anew_is_dropped_in_silence(books, shared_redis):
    # That worker dropped the day's totals, and then booked a very late call in them.
    name = f"totals:{NOW.day}"
    lose(shared_redis, name)
    shared_redis.command("HSET", PREFIX + name, "a", bytes(104))
    with warnings.catch_warnings(record=True, action="always") as caught:
        settle(books, "later", "a", 1, slot=slot_at("2025-04-01T09:00"))
    assert not caught
    assert not shared_redis.command("EXISTS", PREFIX + name)


def test_mending_ends_when_redis_loses_the_key_as_fast_as_it_is_rebuilt(
    books, shared_redis, monkeypatch
):
    evictions = []

    def evict(*_, **__):
        evictions.append(lose(shared_redis, "overrides"))
        assert len(evictions) < 20

    monkeypatch.setattr(warnings, "warn", evict)
    lose(shared_redis, "overrides")
    with pytest.raises(StoreUnavailableError, match=r"overrides again.*noeviction"):
        read(books, "a/b")
