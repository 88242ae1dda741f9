"""Connections to Postgres that give up at a deadline, and that say why they could not be made."""

import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import psycopg
from psycopg import pq, waiting
from psycopg.abc import PQGen
from psycopg.conninfo import make_conninfo
from psycopg.rows import TupleRow
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

MAX_CONNECTIONS = 4

_POOL_NAME = "executionkit-postgres"
_CHECK_SECONDS = 0.02  # How often a wait for the server looks at its deadline.

T = TypeVar("T")


class CannotConnectError(Exception):
    """The message is libpq's reason."""


class Connection(psycopg.Connection[TupleRow]):
    """psycopg has no timeout for a statement, and a frozen server does not keep its own."""

    deadline = math.inf

    @classmethod
    def connect(cls, conninfo: str = "", **options: Any) -> Self:
        """The pool connects on a thread of its own, and would keep the error to itself."""
        on_failure: Callable[[str], None] = options.pop("on_failure")
        try:
            return super().connect(conninfo, **options)._set_up()
        except Exception as error:  # A bad host name gives a UnicodeError, not one of psycopg's.
            on_failure(str(error))
            raise

    @classmethod
    def connect_at_exit(cls, conninfo: str) -> Self:
        """Goes straight to libpq, because psycopg's way imports a module, which then fails."""
        pgconn = pq.PGconn.connect(conninfo.encode())
        if pgconn.status != pq.ConnStatus.OK:
            raise CannotConnectError(pgconn.error_message.decode(errors="replace"))
        pgconn.nonblocking = 1
        return cls(pgconn)._set_up()

    def _set_up(self) -> Self:
        self.autocommit = True
        # Through PgBouncer, the next transaction may be on a connection that prepared nothing.
        self.prepare_threshold = None
        return self

    def wait(self, gen: PQGen[T], *_: Any, **__: Any) -> T:
        # On Ctrl-C, psycopg's own method asks the server to cancel. That stalls on a frozen one,
        # and 3.2 then loses the interrupt to our timeout. `lend` closes the connection instead.
        return waiting.wait(self._until_deadline(gen), self.pgconn.socket, _CHECK_SECONDS)

    def _until_deadline(self, exchange: PQGen[T]) -> PQGen[T]:
        try:
            wanted = next(exchange)
            while True:
                ready = yield wanted
                wanted = exchange.send(ready)
                if time.monotonic() >= self.deadline:
                    raise TimeoutError
        except StopIteration as end:
            result: T = end.value
            return result


class _Pool(ConnectionPool[Connection]):
    """It closes when it has no connection and cannot make one, so that its waiters fail at once."""

    def __init__(self, conninfo: str) -> None:
        self.failures: list[str] = []
        self.has_given_up = False
        self._pid = os.getpid()
        super().__init__(
            conninfo,
            connection_class=Connection,
            kwargs={"on_failure": self.failures.append},
            name=_POOL_NAME,
            min_size=0,
            max_size=MAX_CONNECTIONS,
            num_workers=1,
            max_idle=60,
            reconnect_timeout=0,  # Backing off would keep calls refused once the server is back.
            open=False,
        )

    def reconnect_failed(self) -> None:
        del self.failures[:-1]
        if self.get_stats()["pool_size"] == 0:
            self.has_given_up = True
            # Closing joins the pool's threads, and this is one of them.
            threading.Thread(target=self.close, name=f"{_POOL_NAME}-close", daemon=True).start()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The pool would wait for its threads, which run neither at exit nor in a forked child.
        if not is_finalizing() and self._pid == os.getpid():
            super().__del__()


class Connections:
    """Lends connections from a pool, which is made on first use and again after any failure."""

    def __init__(self, settings: dict[str, str], timeout: float) -> None:
        options: dict[str, Any] = {
            "connect_timeout": math.ceil(timeout),
            "fallback_application_name": "executionkit",
            "keepalives_idle": 30,  # Or a load balancer may forget an idle connection, unnoticed.
            **settings,
            "client_encoding": "utf8",
        }
        self._conninfo = make_conninfo(**options)
        self._start_afresh()
        _all_connections.add(self)

    @contextmanager
    def lend(self, deadline: float) -> Iterator[Connection]:
        """Raises TimeoutError at the deadline, also from the connection's statements."""
        pool, connection = self._take(deadline)
        try:
            connection.deadline = deadline
            yield connection
        except (psycopg.ProgrammingError, psycopg.DataError, psycopg.IntegrityError):
            raise  # The server answered, so the connection is sound.
        except BaseException:
            if pool:
                # After a restart or a failover, the idle connections are no better than this one.
                pool.close(timeout=0)
            raise
        finally:
            if pool:
                pool.putconn(connection)
            else:
                connection.close()

    def close(self) -> None:
        if self._pool and not sys.is_finalizing():
            self._pool.close(timeout=0)

    def _start_afresh(self) -> None:
        self._pool: _Pool | None = None
        self._lock = threading.RLock()

    def _open_pool(self) -> _Pool | None:
        """None while Python exits, when the pool's threads cannot run."""
        if sys.is_finalizing():
            return None
        with self._lock:
            if self._pool is None or self._pool.closed:
                pool = _Pool(self._conninfo)
                try:
                    pool.open()
                except RuntimeError:
                    return None
                self._pool = pool
            return self._pool

    def _take(self, deadline: float) -> tuple[_Pool | None, Connection]:
        while True:
            pool = self._open_pool()
            if pool is None:
                return None, Connection.connect_at_exit(self._conninfo)
            try:
                return pool, pool.getconn(timeout=deadline - time.monotonic())
            except PoolTimeout:
                raise TimeoutError from None
            except PoolClosed:
                if pool.has_given_up:
                    raise CannotConnectError(pool.failures[-1]) from None
                # Another thread's failure closed it, so try a new one.


def _is_about_another_pool(record: logging.LogRecord) -> bool:
    """An outage is reported once, by the store. Our pool would also warn of every attempt."""
    return record.levelno < logging.WARNING or _POOL_NAME not in record.getMessage()


logging.getLogger("psycopg.pool").addFilter(_is_about_another_pool)

_all_connections: weakref.WeakSet[Connections] = weakref.WeakSet()


def _after_fork() -> None:
    # The pool is dropped and not closed, because closing would end the parent's sessions.
    for connections in list(_all_connections):
        connections._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
