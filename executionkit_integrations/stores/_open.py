"""From a user's `store=` argument to a store."""

import asyncio
import os
import re
import stat
from functools import lru_cache, partial

from .._values.errors import missing_extra
from ._contract import Access, Store
from ._threads import on_another_thread, result_within

_POSTGRES_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")
_FORMS = (
    "Use 'sqlite:///relative.db', 'sqlite:////absolute.db', 'postgresql://host/database', "
    "'redis://host:port/db', 'rediss://host:port/db' or a redis-py client."
)


def open_store(target: object, *, timeout: float, access: Access = "create") -> Store:
    """Check a URL or a Redis client and give its store. Nothing is connected or created yet.

    Equal arguments give the same store, so trackers that are made for each request share their
    connections. No error repeats a URL, because a password could be anywhere in a bad one.
    """
    opening = partial(_open, target, timeout, access)
    if asyncio._get_running_loop() is None:
        return opening()
    # Resolving a path and importing a driver touch the disk, which servers such as `langgraph dev`
    # forbid on their loop. Neither can be put off: the working directory may change, and a bad
    # argument must fail here.
    return result_within(on_another_thread("cost-open", opening), None)


def _open(target: object, timeout: float, access: Access) -> Store:
    if isinstance(target, os.PathLike):
        raise ValueError("store must be a URL, not a bare path. Use f'sqlite:///{path}'.")
    if not isinstance(target, str):
        if not any(kind.__module__.startswith("redis.") for kind in type(target).__mro__):
            raise TypeError(f"store cannot be of type {type(target).__name__}. {_FORMS}")
        return _redis_store(target, timeout)
    match = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*)://", target)
    if not match:
        raise ValueError(f"store must be a URL, not a bare path or host. {_FORMS}")
    scheme, location = match[1].lower(), target[match.end() :]
    if scheme == "sqlite":
        path = _sqlite_path(location)
        _check_file(path, access)
        return _sqlite_store(path, timeout, access)
    if scheme in _POSTGRES_SCHEMES:
        return _postgres_store(f"postgresql://{location}", timeout, access)
    if scheme in ("redis", "rediss"):
        return _redis_store(target, timeout)
    raise ValueError(f"store has the unknown scheme {scheme!r}. {_FORMS}")


@lru_cache(maxsize=16)
def _sqlite_store(path: str, timeout: float, access: Access) -> Store:
    from ._sql.sqlite.store import SQLiteStore

    return SQLiteStore(path, timeout, access)


@lru_cache(maxsize=16)
def _postgres_store(url: str, timeout: float, access: Access) -> Store:
    try:
        import psycopg  # noqa: F401
    except ImportError as error:
        raise missing_extra("postgres", "psycopg 3") from error
    from ._sql.postgres.store import PostgresStore

    return PostgresStore(url, timeout, access)


def _redis_store(source: object, timeout: float) -> Store:
    try:
        import redis  # noqa: F401
    except ImportError as error:
        raise missing_extra("redis", "redis-py") from error
    from ._redis.store import open_redis

    return open_redis(source, timeout)


def _check_file(path: str, access: Access) -> None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        status = None
    except OSError as error:
        raise ValueError(f"The store's file {path!r} cannot be used: {error.strerror}.") from error
    if status is None:
        if access != "create":
            raise ValueError(f"The store's file {path!r} does not exist. Check the path.")
        if not os.path.isdir(directory := os.path.dirname(path)):
            raise ValueError(
                f"The store's directory {directory!r} does not exist. Create it, or check the "
                "path: an absolute one needs four slashes, as in 'sqlite:////var/spend.db'."
            )
    elif not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise ValueError(f"The store's path {path!r} is {kind}. Name a file, such as spend.db.")


def _sqlite_path(location: str) -> str:
    if location in ("", "/", ":memory:", "/:memory:"):
        raise ValueError(
            "A SQLite store needs a file, as in 'sqlite:///spend.db'. "
            "To keep totals in memory, leave store out."
        )
    if not location.startswith("/"):
        raise ValueError(
            "A SQLite URL has no host. Use three slashes for a relative path, as in "
            "'sqlite:///spend.db', and four for an absolute one."
        )
    if "?" in location or "\0" in location or location.endswith("/"):
        raise ValueError(
            "A SQLite URL must end with a file's name, not a directory, and takes no '?' options."
        )
    return os.path.realpath(os.path.expanduser(location[1:]))
