"""The store on a SQLite file."""

import random
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ..._contract import Access
from ..._errors import RefusedError, unavailable
from ..._format import FORMAT_VERSION
from ..._types import Keys, Outcome, Write
from ..dialect import Dialect
from ..store import Purpose, SqlStore
from ..tables import Rows, Statement
from .database import FilesLostError, Work, database_at, error_code, is_busy
from .layout import FOREIGN
from .writing import write_all

_LOCKED = "it stayed locked for {:g} s. End the transaction that holds it, or raise store_timeout"

# A write holds the lock for under a millisecond, so a writer first keeps trying. After that it
# pauses for long, as processes that keep waking slow down the lock's holder. One that has waited
# long asks more often again, so that it cannot starve. SQLite's own busy handler does the opposite.
_NO_PAUSE_UNTIL_SECONDS, _URGENT_AFTER_SECONDS = 0.001, 0.2
_PAUSE_SECONDS, _URGENT_PAUSE_SECONDS = 0.05, 0.016

# Our own generator: drawing from the shared one would change a seeded program's results.
_jitter = random.SystemRandom()

T = TypeVar("T")


class SQLiteStore(SqlStore):
    def __init__(self, path: str, timeout: float, access: Access) -> None:
        super().__init__(Dialect(), timeout)
        self.identity = self.target = f"sqlite:///{path}"
        self._database = database_at(path)
        self._access = access

    def write(self, writes: Sequence[Write]) -> list[Outcome]:
        # Only a payment waits for the disk, which would slow every call many times over.
        has_credit = any(write.entry and write.entry.credit for write in writes)
        return self._run("writing", partial(write_all, writes=writes), is_durable=has_credit)

    def close(self) -> None:
        self._database.close()

    def _change(self, root: str | None, *statements: Statement, is_durable: bool = False) -> Rows:
        return self._run("writing", partial(_execute, statements), is_durable)[-1]

    def _query(self, purpose: Purpose, *queries: Statement) -> list[Rows]:
        return self._run(purpose, partial(_execute, queries))

    def _has_journal(self) -> bool:
        return self._listed("PRAGMA user_version") == [(FORMAT_VERSION,)]

    def _scanned(self, query: str, keys: Keys, **parameters: Any) -> Iterator[Rows]:
        # A long read holds up no write here, and finding the pages would take as long again.
        yield self._listed(query, **keys._asdict(), **parameters)

    def _run(self, purpose: Purpose, work: Work[T], is_durable: bool = False) -> T:
        """Do the work in one transaction, once the file is free."""
        began = time.monotonic()
        while True:
            try:
                return self._attempt(purpose, work, is_durable)
            except FilesLostError:
                obstacle = "its files were deleted or replaced in use"
            except RefusedError as error:
                raise unavailable(self.identity, str(error)) from None
            except (sqlite3.Error, OSError) as error:
                if not is_busy(error):
                    self.close()
                    cause = FOREIGN if error_code(error) == sqlite3.SQLITE_NOTADB else str(error)
                    raise unavailable(self.identity, cause) from error
                obstacle = _LOCKED.format(self._timeout)
            waited = time.monotonic() - began
            if waited >= self._timeout:
                raise unavailable(self.identity, obstacle)
            time.sleep(_jitter.random() * _longest_pause(waited))

    def _attempt(self, purpose: Purpose, work: Work[T], is_durable: bool) -> T:
        if self._access == "read":
            return self._database.read_without_a_trace(work)
        result = self._database.transact(purpose, work, self._access == "create", is_durable)
        if purpose == "writing":
            # A failure loses nothing, and a process that has taken the lock will come here too.
            with suppress(sqlite3.Error, OSError, RefusedError, FilesLostError):
                self._database.trim_log()
        return result


def _execute(statements: Sequence[Statement], db: sqlite3.Connection) -> list[Rows]:
    return [db.execute(sql, parameters).fetchall() for sql, parameters in statements]


def _longest_pause(waited: float) -> float:
    if waited < _NO_PAUSE_UNTIL_SECONDS:
        return 0  # Sleeping for no time still lets the lock's holder run.
    return _PAUSE_SECONDS if waited < _URGENT_AFTER_SECONDS else _URGENT_PAUSE_SECONDS
