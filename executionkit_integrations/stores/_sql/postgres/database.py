"""Runs the store's statements on Postgres.

Each transaction is one message. So it takes one round trip, holds no lock while it waits for the
client, and leaves nothing in the session, as PgBouncer's transaction mode requires.
"""

import json
import math
import string
import time
import zlib
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote, unquote

import psycopg

from ..._contract import Access
from ..._errors import no_answer, unavailable
from ..._format import LIMB, encode_entry, encode_label, periods_of, split, to_json
from ..._types import OPEN, Entry, Outcome, Write
from ..database import Rows, Statement, balance_of, listing_of
from ..statements import Statements
from .connection import Connection, Connections, Purpose, ServerError
from .setup import NOT_SET_UP, READ_FORMAT, RefusedError, format_in, set_up
from .sql import FUNCTION, STATEMENTS
from .url import identity_of, settings_of

# The database's default level does not count. A write must see what was committed while it waited
# for its lock, and a read's queries must all see one moment.
_WRITING = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
_READING = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
# Every query has an index that serves it, also when the tables have outgrown their statistics.
_PLANNING = Statement(
    "SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off; SET LOCAL jit = off", {}
)
_WRITE = f"SELECT {FUNCTION}($trees, $writes)"

# The starts of error codes. A primary that a failover has made a standby says that it is read-only.
_TIMED_OUT, _BAD_DATA = "57014", "22"
_WORTH_A_RETRY = ("08", "57", "40", "25006")

_PLAIN_CHARACTERS = " " + string.punctuation.replace("%", "").replace("\\", "")


class PostgresDatabase:
    sql: Statements = STATEMENTS

    def __init__(self, url: str, timeout: float, access: Access) -> None:
        settings = settings_of(url)
        self.identity = identity_of(settings)
        self.target = url
        self._timeout = timeout
        self._access = access
        self._passwords = [value for name, value in settings.items() if "password" in name]
        self._connections = Connections(settings)

    def write(self, writes: Sequence[Write]) -> list[Outcome]:
        writing = _writing({write.root for write in writes}, list(map(self._plain_write, writes)))
        [rows] = self._run("writing", [writing])
        return [
            Outcome(verdict, [balance_of(list(balance.values())) for balance in balances])
            for verdict, balances in (json.loads(text) for (text,) in rows)
        ]

    def change(self, root: str | None, *statements: Statement, is_durable: bool = False) -> Rows:
        # An empty batch locks the tree and checks the format. Durability is the server's setting.
        return self._run("writing", [_writing([root] if root else [], []), _PLANNING, *statements])[
            -1
        ]

    def query(self, *queries: Statement, is_listing: bool = False) -> list[Rows]:
        return self._read("listing" if is_listing else "reading", queries)[1:]

    def has_journal(self) -> bool:
        [formats] = self._read("listing", [])
        return format_in(formats) not in (None, 1)

    def encode_name(self, name: str) -> str:
        """Names are percent-encoded, as text cannot hold a NUL, and may not be in UTF-8."""
        return quote(name, safe=_PLAIN_CHARACTERS, errors="surrogatepass")

    def decode_name(self, stored: str) -> str:
        return unquote(stored, errors="surrogatepass")

    def close(self) -> None:
        self._connections.close()

    def _read(self, purpose: Purpose, queries: Sequence[Statement]) -> list[Rows]:
        return self._run(purpose, [_PLANNING, Statement(READ_FORMAT, {}), *queries])

    def _run(self, purpose: Purpose, statements: Sequence[Statement]) -> list[Rows]:
        deadline = time.monotonic() + self._timeout
        try:
            try:
                return self._run_once(purpose, statements, deadline)
            except (TimeoutError, psycopg.OperationalError, ServerError) as error:
                is_lost = not isinstance(error, ServerError) or error.code.startswith(
                    _WORTH_A_RETRY
                )
                if not is_lost or time.monotonic() >= deadline:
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
        with self._connections.lend(purpose, deadline) as connection:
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

    def _plain_write(self, write: Write) -> dict[str, Any]:
        """A write as write.sql takes it."""
        limits = [
            {
                "budget": limit.budget,
                "period": limit.period,
                "max_cost": limit.max_cost,
                "need": limit.need,
                "is_ceiling": limit.is_ceiling,
            }
            for limit in write.limits
        ]
        plain: dict[str, Any] = {"root": write.root, "lease": write.lease, "limits": limits}
        if labels := {**write.default_labels, **write.labels}:
            plain["labels"] = [
                {"budget": key, "label": encode_label(label), "replaces": key in write.labels}
                for key, label in labels.items()
            ]
        return plain | self._plain_entry(write.entry) if write.entry else plain

    def _plain_entry(self, entry: Entry) -> dict[str, Any]:
        periods = periods_of(entry.slot)
        sign = 1 if entry.revision == OPEN else -1
        parts: dict[str, dict[str, Any]] = {key: {"budget": key} for key in entry.budgets}
        for key, amount in entry.amounts.items():
            parts[key]["held"] = divmod(sign * amount, LIMB)
        for key, tally in entry.tallies.items():
            parts[key]["tally"] = split(tally)
        plain: dict[str, Any] = {"id": entry.id, "revision": entry.revision}
        plain |= {"periods": list(periods), "periods_until": list(periods.values())}
        plain["parts"] = list(parts.values())
        if entry.revision == OPEN:
            return plain | {"record": encode_entry(entry)}
        began, run_id, record = listing_of(entry)
        plain |= {"keep_until": entry.keep_until, "day": entry.slot.day, "hour": entry.row_hour}
        plain |= {"time": began, "run_id": run_id and self.encode_name(run_id), "record": record}
        if charge := entry.charge:
            plain |= {
                "model": self.encode_name(charge.model),
                "step": self.encode_name(charge.step),
            }
            plain["rows_until"] = charge.rows_until
        if credit := entry.credit:
            plain["parts"] = [{"budget": credit.budget}]
            plain |= {"credited": credit.budget, "receipt": credit.receipt}
            plain["credit"] = divmod(credit.amount, LIMB)
        return plain


def _writing(roots: Iterable[str], writes: list[dict[str, Any]]) -> Statement:
    # Every batch locks its trees in one order, so none deadlocks.
    trees = sorted({zlib.crc32(root.encode()) >> 1 for root in roots})
    return Statement(_WRITE, {"trees": f"{{{to_json(trees)[1:-1]}}}", "writes": to_json(writes)})


def _send(connection: Connection, is_writing: bool, statements: Sequence[Statement]) -> list[Rows]:
    # This stops the server from going on with a statement that nobody waits for any more.
    milliseconds = math.ceil((connection.deadline - time.monotonic()) * 1000)
    script = [_WRITING if is_writing else _READING]
    script.append(f"SET LOCAL statement_timeout = {max(milliseconds, 1)}")
    for sql, parameters in statements:
        literals = {name: connection.literal(value) for name, value in parameters.items()}
        script.append(string.Template(sql).substitute(literals))
    return connection.execute(";\n".join(script))
