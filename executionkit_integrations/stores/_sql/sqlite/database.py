"""Runs the store's statements on a SQLite file."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from sqlite3 import Connection
from typing import TypeVar

from ..._contract import Access
from ..._format import FORMAT_VERSION
from ..._types import Outcome, Write
from ..database import Rows, Statement
from ..statements import Statements
from .session import ReadOnlySession, Session
from .sql import STATEMENTS
from .writing import write_all

T = TypeVar("T")


class SQLiteDatabase:
    """Writes, short reads and listings each have a connection, so none waits for another kind."""

    sql: Statements = STATEMENTS

    def __init__(self, path: str, timeout: float, access: Access) -> None:
        self.identity = self.target = f"sqlite:///{path}"
        self._timeout = timeout
        kind = ReadOnlySession if access == "read" else Session
        may_create = access == "create"
        self._writer = kind(path, timeout, is_writer=True, may_create=may_create)
        self._reader = kind(path, timeout, is_writer=False, may_create=may_create)
        self._lister = kind(path, timeout, is_writer=False, may_create=may_create)

    def write(self, writes: Sequence[Write]) -> list[Outcome]:
        # Only a payment waits for the disk, which would slow every call many times over.
        has_credit = any(write.entry and write.entry.credit for write in writes)
        return self._in_transaction(partial(write_all, writes=writes), is_durable=has_credit)

    def change(self, root: str | None, *statements: Statement, is_durable: bool = False) -> Rows:
        return self._in_transaction(partial(_execute, statements), is_durable)[-1]

    def query(self, *queries: Statement, is_listing: bool = False) -> list[Rows]:
        session = self._lister if is_listing else self._reader
        return session.run(partial(_execute, queries), time.monotonic() + self._timeout)

    def has_journal(self) -> bool:
        return self.query(Statement("PRAGMA user_version", {})) == [[(FORMAT_VERSION,)]]

    def encode_name(self, name: str) -> str:
        return name

    def decode_name(self, stored: str) -> str:
        return stored

    def close(self) -> None:
        for session in (self._lister, self._reader, self._writer):
            session.close()

    def _in_transaction(self, work: Callable[[Connection], T], is_durable: bool) -> T:
        result = self._writer.run(work, time.monotonic() + self._timeout, is_durable)
        self._writer.checkpoint_if_due()
        return result


def _execute(statements: Sequence[Statement], db: Connection) -> list[Rows]:
    return [db.execute(sql, parameters).fetchall() for sql, parameters in statements]
