"""A real cluster, and a real Sentinel."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.redis_server import RedisServer
from tests.stores.helpers import balance, settle, store_at, wait_until
from tests.stores.test_redis import use_every_script

redis = pytest.importorskip("redis")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with ExitStack() as stack:
        first, second = nodes = [
            stack.enter_context(RedisServer(tmp_path_factory.mktemp("node"), cluster=True))
            for _ in range(2)
        ]
        first.command("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
        second.command("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
        first.command("CLUSTER", "MEET", "127.0.0.1", second.port, second.bus_port)
        wait_until(lambda: all(b"state:ok" in node.command("CLUSTER", "INFO") for node in nodes))
        yield nodes


def test_a_cluster_spreads_trees_and_keeps_each_in_one_slot(nodes):
    with redis.RedisCluster("127.0.0.1", nodes[0].port, decode_responses=True) as client:
        store = pickle.loads(pickle.dumps(store_at(client)))
        for root in "ab":
            use_every_script(store, root)
        assert all(node.command("DBSIZE") for node in nodes)
        assert {"a", "a/b", "b", "b/b"} <= set(dict(store.budgets()))
    assert [balance(store_at(nodes[1].url), root) for root in "ab"] == [(7, 5)] * 2


def test_a_tree_is_followed_while_its_slot_moves(nodes):
    source, target = nodes
    slot, store = source.command("CLUSTER", "KEYSLOT", "c"), store_at(source.url)
    source_id, target_id = (node.command("CLUSTER", "MYID") for node in nodes)
    settle(store, "before", "c", 1)
    target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    keys = source.command("KEYS", "*{c}*")
    source.command("MIGRATE", "127.0.0.1", target.port, "", 0, 30_000, "KEYS", *keys)

    with ThreadPoolExecutor(1) as pool:
        during = pool.submit(settle, store, "during", "c", 1)
        wait_until(lambda: "errorstat_TRYAGAIN" in target.command("INFO", "errorstats"))
        for node in (target, source):
            node.command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    assert (during.result(), settle(store, "after", "c", 1)) == (2, 3)


def test_a_sentinel_client_follows_its_primary(tmp_path, server):
    (tmp_path / "sentinel.conf").write_text(f"sentinel monitor spend 127.0.0.1 {server.port} 1\n")
    with (
        RedisServer(
            tmp_path / "sentinel", "--sentinel", config=tmp_path / "sentinel.conf"
        ) as watch,
        RedisServer(tmp_path / "successor") as successor,
    ):
        client = redis.Sentinel([("127.0.0.1", watch.port)]).master_for("spend")
        store = pickle.loads(pickle.dumps(store_at(client)))
        settle(store, "1", "a", 1)
        assert balance(store_at(server.url), "a") == (1, 0)

        watch.command("SENTINEL", "REMOVE", "spend")
        watch.command("SENTINEL", "MONITOR", "spend", "127.0.0.1", successor.port, 1)
        server.kill()
        settle(store, "2", "a", 5)
        assert balance(store_at(successor.url), "a") == (5, 0)
