"""The ways to reach a Redis: a real cluster, a real Sentinel, and the options of a client."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from executionkit_integrations import CostTracker, StoreUnavailableError
from tests.redis_server import RedisServer
from tests.stores.books import balance, books_at, settle
from tests.stores.helpers import PASSWORD, eventually, in_processes, texts_of, wait_until
from tests.stores.proxy import Proxy
from tests.stores.test_redis import use_every_script

redis = pytest.importorskip("redis")


def unpickled(client):
    """The books that another process opens from a pickled tracker."""
    pickled = pickle.dumps(books_at(client).store.target)
    assert b"executionkit" not in pickled
    return books_at(pickle.loads(pickled))


@contextmanager
def sentinel_of(directory, host, port, *options):
    directory.mkdir()
    (directory / "conf").write_text(f"sentinel monitor spend {host} {port} 1\n")
    with RedisServer(directory, "--sentinel", *options, config=directory / "conf") as sentinel:
        yield sentinel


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
        books = unpickled(client)
        for root in "ab":
            use_every_script(books, root)
        assert all(node.command("DBSIZE") for node in nodes)
        assert {"a", "a/b", "b", "b/b"} <= set(dict(books.budgets()))
    assert [balance(books_at(nodes[1].url), root) for root in "ab"] == [(7, 5)] * 2


def test_a_tree_is_followed_while_its_slot_moves(nodes):
    source, target = nodes
    slot, books = source.command("CLUSTER", "KEYSLOT", "c"), books_at(source.url)
    source_id, target_id = (node.command("CLUSTER", "MYID") for node in nodes)
    settle(books, "before", "c", 1)
    target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    keys = source.command("KEYS", "*{c}*")
    source.command("MIGRATE", "127.0.0.1", target.port, "", 0, 30_000, "KEYS", *keys)

    with ThreadPoolExecutor(1) as pool:
        during = pool.submit(settle, books, "during", "c", 1)
        wait_until(lambda: "errorstat_TRYAGAIN" in target.command("INFO", "errorstats"))
        for node in (target, source):
            node.command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    assert (during.result(), settle(books, "after", "c", 1)) == (2, 3)


def test_a_sentinel_client_follows_its_primary(tmp_path, server):
    with (
        sentinel_of(tmp_path / "sentinel", "127.0.0.1", server.port) as watch,
        RedisServer(tmp_path / "successor") as successor,
    ):
        client = redis.Sentinel([("127.0.0.1", watch.port)]).master_for("spend")
        books = unpickled(client)
        settle(books, "1", "a", 1)
        assert balance(books_at(server.url), "a") == (1, 0)

        watch.command("SENTINEL", "REMOVE", "spend")
        watch.command("SENTINEL", "MONITOR", "spend", "127.0.0.1", successor.port, 1)
        server.kill()
        settle(books, "2", "a", 5)
        assert balance(books_at(successor.url), "a") == (5, 0)


def remapped(ports, address):
    host, port = address
    return host, ports.get(port, port)


def test_a_clusters_address_remap_is_used(nodes):
    with Proxy(nodes[0].port) as first, Proxy(nodes[1].port) as second:
        remap = partial(remapped, {nodes[0].port: first.port, nodes[1].port: second.port})
        with redis.RedisCluster("127.0.0.1", first.port, address_remap=remap) as client:
            books = unpickled(client)
        for proxy, root in [(first, "f"), (second, "d")]:  # These lie in different halves.
            assert settle(books, "remapped", root, 1) == 1
            assert any(b"remapped" in command for command in proxy.commands)


def test_one_node_of_a_cluster_lists_the_roots_of_all(nodes):
    for root in ("near", "far", "here", "there"):
        settle(books_at(nodes[0].url), "call", root, 1)
    for node in nodes:
        assert {"near", "far", "here", "there"} <= set(books_at(node.url, 29).store.roots())


class LocalSentinel(redis.Sentinel):
    def discover_master(self, service_name):
        return "127.0.0.1", super().discover_master(service_name)[1]


# Older releases of redis-py have no force_master_ip, and their users write such a subclass.
SENTINELS = [LocalSentinel]
if "force_master_ip" in inspect.signature(redis.Sentinel).parameters:
    SENTINELS.append(partial(redis.Sentinel, force_master_ip="127.0.0.1"))


@pytest.mark.parametrize("make_sentinel", SENTINELS)
def test_a_sentinel_finds_its_primary_as_the_users_does(tmp_path, server, make_sentinel):
    # The server does not listen at the address that the Sentinel gives.
    with sentinel_of(tmp_path / "sentinel", "127.0.0.2", server.port) as watch:
        client = make_sentinel([("127.0.0.1", watch.port)]).master_for("spend")
        assert settle(unpickled(client), "call", "a", 1) == 1


def test_a_silent_sentinel_leaves_time_for_the_next(tmp_path, server):
    with (
        sentinel_of(tmp_path / "silent", "127.0.0.1", server.port) as silent,
        sentinel_of(tmp_path / "awake", "127.0.0.1", server.port) as awake,
    ):
        silent.freeze()
        addresses = [("127.0.0.1", each.port) for each in (silent, awake)]
        manager = redis.Sentinel(addresses, socket_timeout=None)
        order = list(manager.sentinels)
        assert settle(books_at(manager.master_for("spend"), timeout=3), "call", "a", 1) == 1
        assert manager.sentinels == order


def test_a_sentinels_password_is_never_shown(tmp_path, server):
    with sentinel_of(tmp_path / "sentinel", "127.0.0.1", server.port) as watch:
        manager = redis.Sentinel(
            [("127.0.0.1", watch.port)], sentinel_kwargs={"password": PASSWORD}, password=PASSWORD
        )
        with pytest.raises(StoreUnavailableError, match="no Sentinel") as caught:
            CostTracker(store=manager.master_for("spend")).status()
    assert PASSWORD not in texts_of(caught.value)


def test_a_unix_socket_and_a_credential_provider(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unix")  # A socket's path must be short.
    path = str(directory / "s")
    with RedisServer(directory, "--unixsocket", path, "--requirepass", PASSWORD):
        provider = redis.UsernamePasswordCredentialProvider("default", PASSWORD)
        client = redis.Redis(unix_socket_path=path, credential_provider=provider)
        pickle.loads(pickle.dumps(CostTracker(store=client))).charge(2)
        assert CostTracker(store=client).total_cost == 2


def test_the_users_client_is_left_as_it_was(server):
    with server.client(socket_timeout=99, decode_responses=True, client_name="mine") as client:
        options = dict(client.connection_pool.connection_kwargs)
        client.set("greeting", "hello")
        connection = client.client_id()
        tracker = CostTracker(store=client)
        assert len(client.client_list()) == 1  # Making a tracker connects to nothing.
        tracker.charge(1)
        assert [each["name"] for each in client.client_list()] == ["mine", "mine"]
        tracker.close()
        assert (client.get("greeting"), client.client_id()) == ("hello", connection)
        assert client.connection_pool.connection_kwargs == options


def test_a_tracker_for_each_request_opens_no_more_connections(server):
    for _ in range(20):
        CostTracker(store=server.client()).charge(1)
    with server.client() as client:
        assert len(client.client_list()) == 2


def test_a_new_connection_says_nothing_before_its_first_command(shared_redis, redis_url):
    with Proxy(shared_redis.port) as proxy:
        balance(books_at(proxy.url), "a")
        assert b"EVALSHA" in proxy.commands[0]


def test_forked_workers_share_a_clusters_budget(nodes):
    with redis.RedisCluster("127.0.0.1", nodes[0].port) as client:
        tracker = CostTracker(name="forked", store=client)
    tracker.charge(1)
    in_processes(3, lambda _: [tracker.charge(1) for _ in range(10)])
    assert tracker.total_cost == 31


def test_localhost_and_its_address_are_one_store(shared_redis):
    urls = [f"redis://{host}:{shared_redis.port}" for host in ("LocalHost", "127.0.0.1")]
    assert len({books_at(url).store.identity for url in urls}) == 1


def test_a_cluster_is_followed_to_a_promoted_replica(tmp_path):
    with (
        RedisServer(tmp_path / "primary", "--repl-diskless-sync", "no", cluster=True) as primary,
        RedisServer(tmp_path / "replica", cluster=True) as replica,
    ):
        primary_id = primary.command("CLUSTER", "MYID")
        primary.command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        replica.command("CLUSTER", "MEET", "127.0.0.1", primary.port, primary.bus_port)
        wait_until(lambda: primary_id in replica.command("CLUSTER", "NODES"))
        replica.command("CLUSTER", "REPLICATE", primary_id)
        wait_until(lambda: replica.command("INFO", "replication")["master_link_status"] == "up")
        wait_until(lambda: b"state:ok" in primary.command("CLUSTER", "INFO"))
        books = books_at(replica.url)
        settle(books, "before", "a", 1)
        wait_until(lambda: replica.command("DBSIZE") == primary.command("DBSIZE"))
        wait_until(lambda: len(primary.command("CLUSTER", "SLOTS")[0]) == 4)  # It lists both.
        books.store.roots()

        primary.kill()
        replica.command("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_until(lambda: b"state:ok" in replica.command("CLUSTER", "INFO"))
        assert settle(books, "after", "a", 2) == 3


@pytest.mark.parametrize("kind", ["cluster", "sentinel"])
def test_our_timeout_holds_however_the_primary_is_found(tmp_path, nodes, server, kind):
    with ExitStack() as stack:
        if kind == "cluster":
            client, silent = redis.RedisCluster("127.0.0.1", nodes[0].port), nodes
        else:
            watch = stack.enter_context(sentinel_of(tmp_path / "watch", "127.0.0.1", server.port))
            client = redis.Sentinel([("127.0.0.1", watch.port)]).master_for("spend")
            silent = [server]
        books = books_at(client, timeout=0.5)
        eventually(lambda: settle(books, "first", "timed", 1))
        with ExitStack() as frozen:
            for each in silent:
                each.freeze()
                frozen.callback(each.thaw)
            with pytest.raises(StoreUnavailableError, match=r"did not answer in 0\.5 s"):
                settle(books, "second", "timed", 1)
        assert eventually(lambda: settle(books, "second", "timed", 1)) == 2


def test_closing_drops_the_connections_to_the_sentinels_too(tmp_path, server):
    with sentinel_of(tmp_path / "watch", "127.0.0.1", server.port) as watch:
        tracker = CostTracker(store=redis.Sentinel([("127.0.0.1", watch.port)]).master_for("spend"))
        tracker.charge(1)
        with watch.client() as client:
            assert len(client.client_list()) == 2
            tracker.close()
            wait_until(lambda: len(client.client_list()) == 1)


def test_roots_are_listed_for_a_user_who_may_not_run_dangerous_commands(server):
    rules = ("on", f">{PASSWORD}", "~executionkit:*", "+@all", "-@dangerous")
    server.command("ACL", "SETUSER", "worker", *rules)
    books = books_at(server.client(username="worker", password=PASSWORD))
    use_every_script(books, "a")
    assert books.store.roots() == ["a"]
