"""How to reach a Redis, as plain data that is read from a URL or from the user's client.

A client cannot be pickled, and its timeouts and retries are not ours to change. So we note how it
connects, and make our own client from the notes. Only this file looks inside redis-py's clients.
"""

from inspect import signature
from typing import Any, NotRequired, TypedDict
from urllib.parse import parse_qsl, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import AbstractConnection, parse_url
from redis.retry import Retry
from redis.sentinel import SentinelManagedConnection, SentinelManagedSSLConnection

Address = tuple[str, int]
Client = redis.Redis | redis.RedisCluster


class Target(TypedDict):
    """Pickled trackers hold this, so keys may be added but never changed."""

    connection_class: type[Any]
    options: dict[str, Any]  # The connection's keywords, such as its credentials and TLS settings.
    nodes: list[Address]  # A Unix socket's path, or a Sentinel service's name, has port 0.
    cluster: NotRequired[dict[str, Any]]  # Keywords for RedisCluster.
    sentinels: NotRequired[list["Target"]]
    sentinel_class: NotRequired[type[redis.Sentinel]]
    sentinel_attributes: NotRequired[dict[str, Any]]  # Such as its force_master_ip.


# Options that start with these belong to the user's pool, or set timeouts, retries or decoding.
_NOT_COPIED = (
    "cache",
    "command_packer",
    "connection_class",
    "connection_pool",
    "decode_responses",
    "event_dispatcher",
    "health_check_interval",
    "himport_",
    "host",
    "maint",
    "max_connections",
    "orig_",
    "oss_cluster_",
    "parser_class",
    "path",
    "port",
    "protocol",
    "retry",
    "socket_connect_timeout",
    "socket_timeout",
    "timeout",
)
_URL_FORM = (
    "Use redis://[[user]:password@]host[:port][/db], and percent-encode any of / ? # @ [ ] % "
    "in the password."
)
MAX_CONNECTIONS = 64


def from_url(url: str) -> Target:
    # The error is raised out here because the parsers' own errors quote parts of the URL.
    result = _read_url(url)
    if isinstance(result, str):
        raise ValueError(f"The Redis URL is not valid: {result}. {_URL_FORM}")
    return result


def from_client(client: object) -> Target:
    if isinstance(client, redis.RedisCluster):
        return _from_cluster(client)
    if not isinstance(client, redis.Redis):
        if any(kind.__module__.startswith("redis.asyncio") for kind in type(client).__mro__):
            raise TypeError(
                "store cannot be an asyncio Redis client, because callbacks also run outside its "
                "loop. Pass the URL or a redis.Redis; async code works with either."
            )
        raise TypeError(
            f"store must be a redis.Redis or a redis.RedisCluster, not {type(client).__name__}."
        )
    pool = client.connection_pool
    if isinstance(pool, redis.SentinelConnectionPool):
        return _from_sentinel(pool)
    return _from_options(pool.connection_class, pool.connection_kwargs)


def identity_of(target: Target) -> str:
    """A URL without credentials, which is the same for the usual spellings of one address."""
    host, port = min(target["nodes"])
    if "sentinels" in target:
        sentinel = min(map(identity_of, target["sentinels"]), default="sentinel://")
        place = f"{sentinel.rpartition('/')[0]}/{host}"
    elif port:
        host = host.lower()
        place = _url_of(("127.0.0.1" if host == "localhost" else host, port))
    else:
        place = f"unix://{host}"
    return f"{place}/{target['options'].get('db') or 0}"


def passwords_of(target: Target) -> list[str]:
    own = [target["options"].get(name) for name in ("password", "ssl_password")]
    found = [text.decode("latin-1") if isinstance(text, bytes) else text for text in own]
    found += [text for sentinel in target.get("sentinels", []) for text in passwords_of(sentinel)]
    return [text for text in found if text and isinstance(text, str)]


def make_client(target: Target, timeout: float) -> Client:
    """A client that gives bytes and does not retry. One for a cluster connects at once."""
    if "cluster" in target:
        return _cluster_client(target, timeout)
    if "sentinels" in target:
        return _sentinel_client(target, timeout)
    return _plain_client(target, timeout)


def _read_url(url: str) -> Target | str:
    """The target, or what is wrong."""
    problem = "its host or port cannot be read"
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0 or parts.fragment or " " in parts.hostname:
            return problem
        database = parts.path.strip("/")
        if database and not (database.isascii() and database.isdigit()):
            return "its path must be a database number"
        problem = "an option after '?' is unknown or has a bad value"
        parse_qsl(parts.query, strict_parsing=True)
        options = parse_url(parts.geturl())  # type: ignore[no-untyped-call]
        target = _from_options(options.get("connection_class", redis.Connection), options)
        # Making a connection checks its options, and opens nothing.
        _plain_client(target, 1).connection_pool.make_connection()
    except (ValueError, TypeError, redis.RedisError):
        return problem
    return target


def _from_options(connection_class: type[Any], options: dict[str, Any]) -> Target:
    if "path" in options:
        address = (str(options["path"]), 0)
    else:
        address = (options.get("host", "localhost"), int(options.get("port", 6379)))
    copied = {
        name: value
        for name, value in options.items()
        # A bare object() is redis-py's mark for "not given", and would be another once pickled.
        if not name.startswith(_NOT_COPIED) and type(value) is not object
    }
    return Target(connection_class=connection_class, options=copied, nodes=[address])


def _from_sentinel(pool: redis.SentinelConnectionPool) -> Target:
    manager = pool.sentinel_manager
    target = _from_options(pool.connection_class, pool.connection_kwargs)
    target["nodes"] = [(pool.service_name, 0)]
    target["sentinels"] = [from_client(sentinel) for sentinel in list(manager.sentinels)]
    target["sentinel_class"] = type(manager)
    target["sentinel_attributes"] = {
        name: value
        for name, value in vars(manager).items()
        if name not in ("sentinels", "sentinel_kwargs", "connection_kwargs")
    }
    return target


def _from_cluster(client: Any) -> Target:
    pool = client.get_redis_connection(client.get_default_node()).connection_pool
    target = _from_options(pool.connection_class, pool.connection_kwargs)
    # The cluster has put a method of its own in the place of the user's function.
    target["options"]["redis_connect_func"] = client.user_on_connect_func
    manager = client.nodes_manager
    nodes = manager.startup_nodes.values() or client.get_nodes()
    target["nodes"] = sorted((node.host, int(node.port)) for node in nodes)
    target["cluster"] = {
        "address_remap": manager.address_remap,
        "dynamic_startup_nodes": manager._dynamic_startup_nodes,
    }
    return target


def _plain_client(target: Target, timeout: float) -> redis.Redis:
    host, port = target["nodes"][0]
    address = {"host": host, "port": port} if port else {"path": host}
    pool = redis.ConnectionPool(**_pool_options(target, timeout), **address)
    return redis.Redis(connection_pool=pool)


def _sentinel_client(target: Target, timeout: float) -> redis.Redis:
    # A subclass may find the primary in its own way, and may take other arguments.
    manager = object.__new__(target.get("sentinel_class", redis.Sentinel))
    redis.Sentinel.__init__(manager, [])
    vars(manager).update(target.get("sentinel_attributes", {}))
    # Silent Sentinels must leave time to ask the next one, and then the primary.
    share = timeout / (len(target["sentinels"]) + 1)
    manager.sentinels = [_plain_client(sentinel, share) for sentinel in target["sentinels"]]

    options = _pool_options(target, timeout)
    # The first release's pickles name the plain connection classes.
    managed = {
        redis.Connection: SentinelManagedConnection,
        redis.SSLConnection: SentinelManagedSSLConnection,
    }
    options["connection_class"] = managed.get(
        target["connection_class"], target["connection_class"]
    )
    service, _ = target["nodes"][0]
    pool = redis.SentinelConnectionPool(service, manager, **options)  # type: ignore[no-untyped-call]
    return redis.Redis(connection_pool=pool)


def _cluster_client(target: Target, timeout: float) -> redis.RedisCluster:
    first, *others = target["nodes"]
    options = _pool_options(target, timeout)
    options.pop("db", None)
    return redis.RedisCluster(
        url=_url_of(first),  # Only with a URL does redis-py 5 use `connection_class`.
        startup_nodes=[ClusterNode(host, port) for host, port in others],  # type: ignore[no-untyped-call]
        require_full_coverage=False,  # A root needs only its own slot.
        retry=Retry(NoBackoff(), 0),
        # A command that is sent again must find a new primary. Older releases ignore this option.
        topology_refresh_min_interval=0,
        **target["cluster"],
        **options,
    )


def _pool_options(target: Target, timeout: float) -> dict[str, Any]:
    # Saying HELLO for RESP3, and naming the library, would each cost a new connection a round trip.
    if "driver_info" in signature(AbstractConnection.__init__).parameters:
        unnamed: dict[str, None] = {"driver_info": None}
    else:
        unnamed = {"lib_name": None, "lib_version": None}
    return {
        **target["options"],
        **unnamed,
        "protocol": 2,
        "connection_class": target["connection_class"],
        "max_connections": 2 * MAX_CONNECTIONS,  # The link keeps to the limit, and waits at it.
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
    }


def _url_of(address: Address) -> str:
    host, port = address
    return f"redis://[{host}]:{port}" if ":" in host else f"redis://{host}:{port}"
