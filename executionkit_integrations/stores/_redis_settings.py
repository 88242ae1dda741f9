"""How to reach a Redis, read from a URL or from the user's client.

This is the only file that looks inside redis-py's clients.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import redis
from redis.connection import parse_url

Address = tuple[str, int]

# What a client or its pool keeps for itself, and what would let a command outlast our timeout.
_NOT_COPIED = (
    "cache",
    "command_packer",
    "connection_class",
    "connection_pool",
    "decode_responses",
    "event_dispatcher",
    "health_check_interval",
    "himport_",
    "maint",
    "max_connections",
    "orig_",
    "oss_cluster_",
    "parser_class",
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


@dataclass(frozen=True)
class Settings:
    """Enough to open connections of our own, here or in another process."""

    kind: type[Any]
    options: dict[str, Any] = field(repr=False)
    nodes: tuple[Address, ...]  # Where to start. A Unix socket is its path and port 0.
    remap: Callable[[Address], Address] | None = None
    sentinels: tuple["Settings", ...] = ()  # If given, `nodes` has only the service's name.

    @property
    def identity(self) -> str:
        host, port = min(self.nodes)
        if self.sentinels:
            place = f"{min(each.identity for each in self.sentinels).rpartition('/')[0]}/{host}"
        elif port:
            place = f"redis://[{host}]:{port}" if ":" in host else f"redis://{host}:{port}"
        else:
            place = f"unix://{host}"
        return f"{place}/{self.options.get('db', 0)}"

    def connection(self, address: Address, timeout: float) -> Any:
        """A connection that is not open yet and never retries."""
        host, port = address
        return self.kind(
            **self.options,
            **({"host": host, "port": port} if port else {"path": host}),
            protocol=2,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
        )

    def passwords(self) -> list[str]:
        own = [self.options.get(name) for name in ("password", "ssl_password")]
        found = [text.decode("latin-1") if isinstance(text, bytes) else text for text in own]
        found += [text for each in self.sentinels for text in each.passwords()]
        return [text for text in found if text]


def from_url(url: str) -> Settings:
    # The error is raised out here because the parsers' own errors quote parts of the URL.
    result = _read_url(url)
    if isinstance(result, str):
        raise ValueError(f"The Redis URL is not valid: {result}. {_URL_FORM}")
    return result


def from_client(client: object) -> Settings:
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
        secure = issubclass(pool.connection_class, redis.SSLConnection)
        return Settings(
            redis.SSLConnection if secure else redis.Connection,
            _copy(pool.connection_kwargs),
            ((pool.service_name, 0),),
            sentinels=tuple(map(from_client, pool.sentinel_manager.sentinels)),
        )
    return _from_options(pool.connection_class, pool.connection_kwargs)


def _read_url(url: str) -> Settings | str:
    """The settings, or what is wrong."""
    problem = "its host or port cannot be read"
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0 or parts.fragment or " " in parts.hostname:
            return problem
        if (database := parts.path.strip("/")) and not (database.isascii() and database.isdigit()):
            return "its path must be a database number"
        problem = "an option after '?' is unknown or has a bad value"
        parse_qsl(parts.query, strict_parsing=True)
        options = parse_url(parts.geturl())  # type: ignore[no-untyped-call]
        settings = _from_options(options.get("connection_class", redis.Connection), options)
        settings.connection(settings.nodes[0], 1)
    except (ValueError, TypeError, redis.RedisError):
        return problem
    return settings


def _from_options(kind: type[Any], options: dict[str, Any]) -> Settings:
    if "path" in options:
        address = (options["path"], 0)
    else:
        address = (options.get("host", "localhost"), int(options.get("port", 6379)))
    return Settings(kind, _copy(options), (address,))


def _from_cluster(client: Any) -> Settings:
    pool = client.get_redis_connection(client.get_default_node()).connection_pool
    options = _copy(pool.connection_kwargs)
    options.pop("redis_connect_func", None)
    if client.user_on_connect_func:
        options["redis_connect_func"] = partial(_after_handshake, client.user_on_connect_func)
    nodes = tuple(sorted((node.host, int(node.port)) for node in client.get_nodes()))
    return Settings(pool.connection_class, options, nodes, client.nodes_manager.address_remap)


def _after_handshake(prepare: Callable[[Any], None], connection: Any) -> None:
    connection.on_connect()
    prepare(connection)


def _copy(options: dict[str, Any]) -> dict[str, Any]:
    # A bare object() is redis-py's mark for "not given", and would be another one once pickled.
    return {
        name: value
        for name, value in options.items()
        if not name.startswith(_NOT_COPIED)
        and name not in ("host", "port", "path")
        and type(value) is not object
    }
