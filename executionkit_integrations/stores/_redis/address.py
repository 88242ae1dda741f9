"""Checks what the user gave as a Redis, and names it without its password."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import redis

Client = redis.Redis | redis.RedisCluster


def options_of_url(url: str) -> Mapping[str, Any]:
    """The options that redis-py reads from a URL. Raises ValueError for a bad one."""
    # The error is raised out here because the parsers' own errors quote parts of the URL.
    result = _read_url(url)
    if isinstance(result, str):
        raise ValueError(
            f"The Redis URL is not valid: {result}. Use redis://[[user]:password@]host[:port][/db],"
            " and percent-encode any of / ? # @ [ ] % in the password."
        )
    return result


def checked_client(client: object) -> Client:
    if isinstance(client, Client):
        return client
    if any(kind.__module__.startswith("redis.asyncio") for kind in type(client).__mro__):
        raise TypeError(
            "store cannot be an asyncio Redis client, because callbacks also run outside its "
            "loop. Pass the URL or a redis.Redis; async code works with either."
        )
    raise TypeError(
        f"store must be a redis.Redis or a redis.RedisCluster, not {type(client).__name__}."
    )


def identity_of_client(client: Client) -> str:
    if isinstance(client, redis.RedisCluster):
        nodes = client.get_nodes()  # type: ignore[no-untyped-call]
        return min(identity_of({"host": node.host, "port": node.port}) for node in nodes)
    pool = client.connection_pool
    if isinstance(pool, redis.SentinelConnectionPool):
        sentinel = min(map(identity_of_client, pool.sentinel_manager.sentinels), default="")
        database = pool.connection_kwargs.get("db") or 0
        return f"{sentinel.rpartition('/')[0]}/{pool.service_name}/{database}"
    return identity_of(pool.connection_kwargs)


def identity_of(options: Mapping[str, Any]) -> str:
    """A URL without credentials, which is the same for the usual spellings of one address."""
    database = options.get("db") or 0
    if "path" in options:
        return f"unix://{options['path']}/{database}"
    host = options.get("host", "localhost").lower()
    if host == "localhost":
        host = "127.0.0.1"
    elif ":" in host:
        host = f"[{host}]"
    return f"redis://{host}:{options.get('port', 6379)}/{database}"


def _read_url(url: str) -> Mapping[str, Any] | str:
    """The options, or what is wrong."""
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
        pool = redis.ConnectionPool.from_url(url)
        pool.make_connection()  # This checks the options, and opens nothing.
    except (ValueError, TypeError, redis.RedisError):
        return problem
    return pool.connection_kwargs
