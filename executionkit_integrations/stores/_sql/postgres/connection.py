"""Connections to Postgres that give up at a deadline.

They use libpq's asynchronous calls, through `psycopg.pq`. A `psycopg.Connection` has no timeout for
a frozen server, and chooses how to wait when it is imported, which may be before gevent patches.
"""

import codecs
import os
import selectors
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_attempts

from ..store import Purpose
from ..tables import Rows

_MOST_CONNECTIONS: dict[Purpose, int] = {"writing": 1, "reading": 1, "listing": 2}
_POLL_SECONDS = 0.002

codecs.lookup("idna")  # Resolving a host's name imports this, which would fail as Python exits.


class ServerError(Exception):
    """The message leaves out the error's details, which quote the statement."""

    def __init__(self, result: pq.abc.PGresult) -> None:
        brief = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        super().__init__(brief.decode(errors="replace"))
        # An error with no code is libpq's own, about the connection.
        self.code = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"08000").decode()


class Connection:
    """Each method raises TimeoutError once `deadline`, on the monotonic clock, has passed."""

    def __init__(self, settings: Mapping[str, Any], deadline: float) -> None:
        self.deadline = deadline
        self._libpq = pq.PGconn.connect_start(_conninfo(settings).encode())
        try:
            self._finish_connecting()
        except BaseException:
            self.close()
            raise

    def literal(self, value: object) -> str:
        if isinstance(value, str):
            return pq.Escaping(self._libpq).escape_literal(value.encode()).decode()
        return "NULL" if value is None else f"({value})"

    def execute(self, script: str) -> list[Rows]:
        """Send one message, and give the rows of each statement that has rows to give."""
        libpq = self._libpq
        libpq.send_query(script.encode())
        while libpq.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)
            libpq.consume_input()
        results = []
        while result := self._next_result():
            results.append(result)
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise ServerError(result)
        return [_rows_of(each) for each in results if each.status == pq.ExecStatus.TUPLES_OK]

    def close(self) -> None:
        self._libpq.finish()

    def _finish_connecting(self) -> None:
        state: int = pq.PollingStatus.WRITING
        while state != pq.PollingStatus.OK:
            if self._libpq.status == pq.ConnStatus.BAD:
                raise psycopg.OperationalError(self._libpq.error_message.decode(errors="replace"))
            is_reading = state == pq.PollingStatus.READING
            self._wait(selectors.EVENT_READ if is_reading else selectors.EVENT_WRITE)
            state = self._libpq.connect_poll()
        self._libpq.nonblocking = 1

    def _next_result(self) -> pq.abc.PGresult | None:
        while self._libpq.is_busy():
            self._wait(selectors.EVENT_READ)
            self._libpq.consume_input()
        return self._libpq.get_result()

    def _wait(self, events: int) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._libpq.socket, events)
            if not selector.select(max(self.deadline - time.monotonic(), 0)):
                raise TimeoutError


class Connections:
    """Lends a few connections. It takes no lock, which a fork or gevent's patch could spoil."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings = {
            "fallback_application_name": "executionkit",
            "keepalives_idle": "30",  # Or a load balancer may forget an idle connection, unnoticed.
            **settings,
            "client_encoding": "utf8",
        }
        self._last_reached: object = None
        # By process and purpose. None stands for a connection that is yet to be made. A fork leaves
        # its parent's alone, as closing them would end the parent's sessions.
        self._idle: dict[tuple[int, Purpose], list[Connection | None]] = {}

    @contextmanager
    def lend(self, purpose: Purpose, deadline: float) -> Iterator[Connection]:
        """One that was idle may have been dropped in silence, so it gets only half the time."""
        idle = self._idle.setdefault((os.getpid(), purpose), [None] * _MOST_CONNECTIONS[purpose])
        connection = _take(idle, deadline)
        try:
            if connection:
                connection.deadline = (time.monotonic() + deadline) / 2
            else:
                connection = self._connect(deadline)
            yield connection
        except BaseException:
            lost, connection = connection, None
            if lost:
                lost.close()
                self.close()  # After a restart or a failover, the idle ones are no better.
            raise
        finally:
            idle.append(connection)

    def close(self) -> None:
        for purpose in _MOST_CONNECTIONS:
            idle, taken = self._idle.get((os.getpid(), purpose), []), []
            with suppress(IndexError):
                while True:
                    taken.append(idle.pop())
            idle += [None] * len(taken)
            for connection in filter(None, taken):
                connection.close()

    def _connect(self, deadline: float) -> Connection:
        """Each address gets an equal part of the time left, so a silent one cannot use it all."""
        attempts = conninfo_attempts(self._settings)
        attempts.sort(key=lambda attempt: attempt != self._last_reached)
        failures = []
        for place, attempt in enumerate(attempts):
            now = time.monotonic()
            seconds = (deadline - now) / (len(attempts) - place)
            if (asked := float(attempt.get("connect_timeout") or 0)) > 0:
                seconds = min(seconds, asked)
            try:
                connection = Connection(attempt, now + seconds)
            except psycopg.OperationalError as error:
                failures.append(str(error))
            except TimeoutError:
                continue
            else:
                connection.deadline, self._last_reached = deadline, attempt
                return connection
        raise psycopg.OperationalError(" ".join(failures)) if failures else TimeoutError


def _conninfo(settings: Mapping[str, Any]) -> str:
    """psycopg's `make_conninfo` imports a module, which fails as Python exits."""
    escapes = str.maketrans({"\\": "\\\\", "'": "\\'"})
    return " ".join(f"{name}='{str(value).translate(escapes)}'" for name, value in settings.items())


def _take(idle: list[Connection | None], deadline: float) -> Connection | None:
    while True:
        with suppress(IndexError):
            return idle.pop()
        if time.monotonic() >= deadline:
            raise TimeoutError
        time.sleep(_POLL_SECONDS)


def _rows_of(result: pq.abc.PGresult) -> Rows:
    transformer = Transformer()
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)
