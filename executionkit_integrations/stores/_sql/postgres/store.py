"""The store on Postgres.

Each transaction is one message. So it takes one round trip, holds no lock while it waits for the
client, and leaves nothing in the session, as PgBouncer's transaction mode requires.
"""

import json
import math
import string
import time
import zlib
from collections.abc import Iterable, Sequence

import psycopg

from ..._contract import Access
from ..._errors import RefusedError, no_answer, unavailable
from ..._forks import between_forks
from ..._format import balance_from, encode_entry, to_json
from ..._requests import Fields, request_for
from ..._types import OPEN, Outcome, Write
from ..store import Purpose, SqlStore
from ..tables import Rows, Statement, journal_columns
from .connection import Connection, Connections, ServerError
from .dialect import PostgresDialect
from .setup import NOT_SET_UP, READ_FORMAT, format_in, set_up
from .url import identity_of, settings_of
from .writing import FUNCTION

# The database's default level does not count. A write must see what was committed while it waited
# for its lock, and a read's queries must all see one moment.
_WRITING = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
_READING = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
# Every query has an index that serves it, also when the tables have outgrown their statistics.
_PLANNING = "SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off; SET LOCAL jit = off"
_WRITE = f"SELECT {FUNCTION}($trees, $writes)"

# The starts of error codes. A primary that a failover has made a standby says that it is read-only.
_TIMED_OUT, _BAD_DATA = "57014", "22"
_PASSING = ("08", "57", "40", "25006")


class PostgresStore(SqlStore):
    def __init__(self, url: str, timeout: float, access: Access) -> None:
        super().__init__(PostgresDialect(), timeout)
        settings = settings_of(url)
        self.identity = identity_of(settings)
        self.target = url
        self._access = access
        self._passwords = [value for name, value in settings.items() if "password" in name]
        self._connections = Connections(settings)

    def write(self, writes: Sequence[Write]) -> list[Outcome]:
        writing = _writing({write.root for write in writes}, list(map(self._request_for, writes)))
        [rows] = self._run("writing", writing)
        return [
            Outcome(verdict, [balance_from(list(balance.values())[1:]) for balance in balances])
            for verdict, balances in (json.loads(text) for (text,) in rows)
        ]

    def close(self) -> None:
        self._connections.close()

    def _change(self, root: str | None, *statements: Statement, is_durable: bool = False) -> Rows:
        # An empty batch locks the tree and checks the format. Durability is the server's setting.
        locking = _writing([root] if root else [], [])
        return self._run("writing", locking, (_PLANNING, {}), *statements)[-1]

    def _query(self, purpose: Purpose, *queries: Statement) -> list[Rows]:
        return self._run(purpose, (_PLANNING, {}), (READ_FORMAT, {}), *queries)[1:]

    def _has_journal(self) -> bool:
        return format_in(self._listed(READ_FORMAT)) not in (None, 1)

    def _run(self, purpose: Purpose, *statements: Statement) -> list[Rows]:
        deadline = time.monotonic() + self._timeout
        try:
            try:
                return self._run_once(purpose, statements, deadline)
            except (TimeoutError, psycopg.OperationalError, ServerError) as error:
                is_final = isinstance(error, ServerError) and not error.code.startswith(_PASSING)
                if is_final or time.monotonic() >= deadline:
                    raise
            if purpose == "listing":
                deadline = time.monotonic() + self._timeout  # It may only have been slow.
            # The contract allows a repeat, even if the first attempt was committed.
            return self._run_once(purpose, statements, deadline)
        except TimeoutError:
            cause = no_answer(self._timeout)
        except ServerError as error:
            if error.code.startswith(_BAD_DATA) and purpose == "writing":
                raise ValueError(str(error)) from None
            cause = no_answer(self._timeout) if error.code == _TIMED_OUT else str(error)
        # A host's name that cannot be encoded gives a UnicodeError, and not one of psycopg's.
        except (psycopg.Error, RefusedError, UnicodeError, OSError) as error:
            cause = " ".join(str(error).split())
        # The error is not chained, because it may carry the connection's settings.
        for password in filter(None, self._passwords):
            cause = cause.replace(password, "***")
        raise unavailable(self.identity, cause)

    def _run_once(
        self, purpose: Purpose, statements: Sequence[Statement], deadline: float
    ) -> list[Rows]:
        is_writing = purpose == "writing"
        with between_forks(), self._connections.lend(purpose, deadline) as connection:
            try:
                results = _send(connection, is_writing, statements)
            except ServerError as error:
                if error.code not in NOT_SET_UP:
                    raise
                connection.deadline = deadline
                set_up(connection, self._access, is_writing)
                results = _send(connection, is_writing, statements)
        if not is_writing:
            format_in(results[0])
        return results

    def _request_for(self, write: Write) -> Fields:
        request, entry = request_for(write, self._sql.encode_name), write.entry
        if entry and entry.revision == OPEN:
            request["record"] = encode_entry(entry)
        elif entry:
            request |= {"keep_until": entry.keep_until, **journal_columns(entry)}
            request["run_id"] = request["run_id"] and self._sql.encode_name(request["run_id"])
        return request


def _writing(roots: Iterable[str], writes: list[Fields]) -> Statement:
    # Every batch locks its trees in one order, so none deadlocks.
    trees = sorted({zlib.crc32(root.encode()) >> 1 for root in roots})
    return _WRITE, {"trees": f"{{{to_json(trees)[1:-1]}}}", "writes": to_json(writes)}


def _send(connection: Connection, is_writing: bool, statements: Sequence[Statement]) -> list[Rows]:
    # This stops the server from going on with a statement that nobody waits for any more.
    milliseconds = math.ceil((connection.deadline - time.monotonic()) * 1000)
    script = [_WRITING if is_writing else _READING]
    script.append(f"SET LOCAL statement_timeout = {max(milliseconds, 1)}")
    for sql, parameters in statements:
        literals = {name: connection.literal(value) for name, value in parameters.items()}
        script.append(string.Template(sql).substitute(literals))
    return connection.execute(";\n".join(script))
