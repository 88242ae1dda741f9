"""The ways to reach a Redis: a real cluster, a real Sentinel, and the options of a client."""

import copy
import pickle
import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from executionkit_integrations import CostTracker, StoreUnavailableError
from tests.redis_server import RedisServer
from tests.stores.helpers import PASSWORD, eventually, in_processes, texts_of, wait_until
from tests.stores.outages import server_hanging
from tests.stores.proxy import Proxy
from tests.stores.test_redis import balance, books_at, settling, use_every_script

redis = pytest.importorskip("redis")


@contextmanager
def sentinel_of(directory, server):
    directory.mkdir()
    (directory / "conf").write_text(f"sentinel monitor spend 127.0.0.1 {server.port} 1\n")
    with RedisServer(directory, "--sentinel", config=directory / "conf") as sentinel:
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


@pytest.mark.matrix
def test_a_cluster_spreads_trees_and_any_nodes_url_finds_them_all(nodes):
    with redis.RedisCluster("127.0.0.1", nodes[0].port, decode_responses=True) as client:
        for root in "ab":
            use_every_script(client, root)
        assert {"a", "b"} <= set(books_at(client).store.roots())
    assert all(node.command("DBSIZE") for node in nodes)
    for node in nodes:
        assert {"a", "b"} <= set(books_at(node.url, timeout=29).store.roots())

    books = books_at(nodes[0].url, timeout=28)
    books.write_all([settling("together", 1, root) for root in "df"])  # In different halves.
    assert [balance(books, root) for root in "df"] == [(1, 0)] * 2


@pytest.mark.matrix
def test_a_plain_client_of_one_node_is_told_what_to_use(nodes):
    with pytest.raises(StoreUnavailableError, match=r"redis\.RedisCluster"):
        CostTracker(name="d", store=nodes[0].client()).status()


@pytest.mark.matrix
def test_a_cost_is_stored_once_its_slot_has_moved(nodes):
    source, target = nodes
    slot, tracker = (
        source.command("CLUSTER", "KEYSLOT", "c"),
        CostTracker(name="c", store=source.url),
    )
    source_id, target_id = (node.command("CLUSTER", "MYID") for node in nodes)
    tracker.charge(1)
    target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    keys = source.command("KEYS", "*{c}*")
    source.command("MIGRATE", "127.0.0.1", target.port, "", 0, 30_000, "KEYS", *keys)

    during = threading.Thread(target=tracker.charge, args=[1])
    during.start()
    wait_until(lambda: "errorstat_TRYAGAIN" in target.command("INFO", "errorstats"))
    for node in (target, source):
        node.command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    during.join()
    assert tracker.total_cost == 2


def remapped(ports, address):
    host, port = address
    return host, ports.get(port, port)


@pytest.mark.matrix
def test_a_cluster_clients_own_routing_is_used_by_forked_workers_too(nodes):
    with Proxy(nodes[0].port) as first, Proxy(nodes[1].port) as second:
        remap = partial(remapped, {nodes[0].port: first.port, nodes[1].port: second.port})
        with redis.RedisCluster("127.0.0.1", nodes[0].port, address_remap=remap) as client:
            tracker = CostTracker(name="forked", store=client)
            tracker.charge(1, step="remapped")
            in_processes(3, lambda _: [tracker.charge(1) for _ in range(10)])
            assert tracker.total_cost == 31
        assert any(b"remapped" in command for command in first.commands + second.commands)


@pytest.mark.matrix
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
        books_at(primary.url).write(settling("before", 1))
        wait_until(lambda: replica.command("DBSIZE") == primary.command("DBSIZE"))
        for node in (primary, replica):  # Until each lists both.
            wait_until(lambda node=node: len(node.command("CLUSTER", "SLOTS")[0]) == 4)
        books = books_at(replica.url)
        assert balance(books) == (1, 0)

        primary.kill()
        replica.command("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_until(lambda: b"state:ok" in replica.command("CLUSTER", "INFO"))
        books.write_all([settling("before", 1), settling("after", 2)])
        assert balance(books) == (3, 0)


@pytest.mark.matrix
def test_a_sentinel_client_passes_a_silent_sentinel_and_follows_its_primary(tmp_path, server):
    with (
        sentinel_of(tmp_path / "silent", server) as silent,
        sentinel_of(tmp_path / "awake", server) as awake,
        RedisServer(tmp_path / "successor") as successor,
    ):
        silent.freeze()
        addresses = [("127.0.0.1", each.port) for each in (silent, awake)]
        manager = redis.Sentinel(addresses, sentinel_kwargs={"socket_timeout": 0.2, "retry": None})
        tracker = CostTracker(store=manager.master_for("spend"))
        tracker.charge(1)
        assert CostTracker(store=server.url).total_cost == 1

        awake.command("SENTINEL", "REMOVE", "spend")
        awake.command("SENTINEL", "MONITOR", "spend", "127.0.0.1", successor.port, 1)
        server.kill()
        tracker.charge(5)
        assert eventually(tracker.status).total_cost == 5
        assert CostTracker(store=successor.url).total_cost == 5


@pytest.mark.matrix
def test_a_sentinels_password_is_never_shown(tmp_path, server):
    with sentinel_of(tmp_path / "sentinel", server) as watch:
        watch.command("ACL", "SETUSER", "default", "resetpass", ">another")
        options = {"password": PASSWORD, "retry": None}
        manager = redis.Sentinel([("127.0.0.1", watch.port)], sentinel_kwargs=options, **options)
        with pytest.raises(StoreUnavailableError, match="no Sentinel") as caught:
            CostTracker(store=manager.master_for("spend")).status()
    assert PASSWORD not in texts_of(caught.value)


def test_a_cost_outlasts_a_credential_provider_that_fails(tmp_path_factory, caplog):
    class Vault(redis.CredentialProvider):
        is_up = False

        def get_credentials(self):
            if not self.is_up:
                raise KeyError(PASSWORD)
            return "default", PASSWORD

    directory, vault = tmp_path_factory.mktemp("unix"), Vault()  # A socket's path must be short.
    path = str(directory / "s")
    with RedisServer(directory, "--unixsocket", path, "--requirepass", PASSWORD):
        tracker = CostTracker(store=redis.Redis(unix_socket_path=path, credential_provider=vault))
        tracker.charge(2)
        with pytest.raises(StoreUnavailableError) as caught:
            tracker.status()
        vault.is_up = True
        assert eventually(tracker.status).total_cost == 2
    assert "its client raised KeyError" in caplog.text
    assert PASSWORD not in caplog.text + texts_of(caught.value)


@pytest.mark.parametrize(
    "options", [{"decode_responses": True}, {"protocol": 3}, {"single_connection_client": True}]
)
def test_the_users_client_serves_whatever_its_options(shared_redis, redis_url, options):
    with shared_redis.client(db=3, **options) as client:
        use_every_script(client, "a")
        tracker = CostTracker(store=client)
        in_processes(2, lambda _: [tracker.charge(1) for _ in range(20)])
    assert CostTracker(store=f"{redis_url}/3").total_cost == 40


def test_the_users_own_connection_and_retries_are_used_and_left_open(server):
    with Proxy(server.port) as proxy:
        retry = redis.retry.Retry(redis.backoff.NoBackoff(), 1)
        client = server.client(port=proxy.port, retry=retry, retry_on_error=[redis.ConnectionError])
        connection = client.client_id()
        for _ in range(3):  # As a service does for each request.
            tracker = CostTracker(
                max_cost=9, store=redis.Redis(connection_pool=client.connection_pool)
            )
            tracker.charge(1)
            tracker.close()
        assert [int(each["id"]) for each in client.client_list()] == [connection]
        assert client.hlen("executionkit:{default}:senders") == 1

        proxy.lose_reply_to = b"credit"
        tracker.credit(5)
        assert (proxy.lose_reply_to, tracker.status().max_cost) == (None, 14)


def test_a_tracker_on_a_client_is_copied_but_not_pickled(shared_redis):
    tracker = CostTracker(store=shared_redis.client())
    assert copy.deepcopy(tracker) is tracker
    for each in (tracker, tracker.child("ann")):
        with pytest.raises(TypeError, match="Give a URL"):
            pickle.dumps(each)


def test_a_urls_options_hold(server):
    url = f"{server.url}?client_name=mine&socket_timeout=0.05"
    tracker = CostTracker(store=url, store_timeout=3600)
    eventually(tracker.status)
    assert "mine" in [each["name"] for each in server.client().client_list()]
    with server_hanging(server), pytest.raises(StoreUnavailableError, match="socket_timeout"):
        tracker.status()


def test_store_timeout_holds_for_calls_whatever_the_clients_own(server):
    # Were the client's patience used, this test would never end.
    forever = redis.retry.Retry(redis.backoff.NoBackoff(), -1)
    client = server.client(socket_timeout=None, retry=forever)
    tracker = CostTracker(store=client, store_timeout=0.2)
    with server_hanging(server):
        tracker.charge(1)
        with pytest.raises(StoreUnavailableError, match=r"did not answer in 0\.2 s"):
            tracker.status()
    assert eventually(tracker.status).total_cost == 1


def test_localhost_and_its_address_are_one_store(shared_redis):
    urls = [f"redis://{host}:{shared_redis.port}" for host in ("LocalHost", "127.0.0.1")]
    assert len({books_at(each).store.identity for each in [*urls, shared_redis.client()]}) == 1
