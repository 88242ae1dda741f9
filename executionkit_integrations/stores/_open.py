"""From a user's `store=` argument to a store."""

import os
import re
import stat

from .._values.errors import missing_extra
from ._base import Store

_FORMS = (
    "Use 'sqlite:///relative.db', 'sqlite:////absolute.db', 'redis://host:port/db', "
    "'rediss://host:port/db' or a redis-py client."
)


def open_store(
    target: object, *, timeout: float, read_only: bool = False, access: str = "create"
) -> Store:
    """Check a URL or a Redis client and give its store. Nothing is connected or created yet.

    No error repeats a URL, because a password could be anywhere in a bad one.
    """
    read_only = read_only or access == "read"
    if isinstance(target, str):
        match = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*)://", target)
        if not match:
            raise ValueError(f"store must be a URL, not a bare path or host. {_FORMS}")
        scheme = match[1].lower()
        if scheme == "sqlite":
            return _open_sqlite(target[match.end() :], timeout, read_only)
        if scheme not in ("redis", "rediss"):
            raise ValueError(f"store has the unknown scheme {scheme!r}. {_FORMS}")
    elif isinstance(target, os.PathLike):
        raise ValueError("store must be a URL, not a bare path. Use f'sqlite:///{path}'.")
    elif not _names_a_redis(target):
        raise TypeError(f"store cannot be of type {type(target).__name__}. {_FORMS}")
    try:
        import redis  # noqa: F401
    except ImportError as error:
        raise missing_extra("redis", "redis-py") from error
    from ._redis.store import open_redis

    return open_redis(target, timeout, "read" if read_only else "create")


def _names_a_redis(target: object) -> bool:
    """Whether it is a redis-py client, or what a pickle keeps of one."""
    if isinstance(target, dict):
        return "connection_class" in target
    return any(kind.__module__.startswith("redis.") for kind in type(target).__mro__)


def _open_sqlite(location: str, timeout: float, read_only: bool) -> Store:
    from ._sqlite import shared_store

    path = _sqlite_path(location)
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        status = None
    except OSError as error:
        raise ValueError(f"The store's file {path!r} cannot be used: {error.strerror}.") from error
    if status is None:
        if read_only:
            raise ValueError(f"The store's file {path!r} does not exist. Check the path.")
        if not os.path.isdir(directory := os.path.dirname(path)):
            raise ValueError(
                f"The store's directory {directory!r} does not exist. Create it, or check the "
                "path: an absolute one needs four slashes, as in 'sqlite:////var/spend.db'."
            )
    elif not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise ValueError(f"The store's path {path!r} is {kind}. Name a file, such as spend.db.")
    store = shared_store(path, timeout, read_only)
    store.close_unless_on(status.st_ino if status else None)
    return store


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
