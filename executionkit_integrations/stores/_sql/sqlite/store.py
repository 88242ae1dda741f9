"""The store on a SQLite file."""

from collections.abc import Iterator, Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any

from ..._contract import Access
from ..._format import FORMAT_VERSION
from ..._types import Keys, Outcome, Write
from ..dialect import Dialect
from ..statement import Rows, Statement
from ..store import SqlStore
from .session import ReadOnlySession, Session
from .writing import write_all


class SQLiteStore(SqlStore):
    """Writes, short reads and listings each have a connection, so none waits for another kind."""

    def __init__(self, path: str, timeout: float, access: Access) -> None:
        super().__init__(Dialect(), timeout)
        self.identity = self.target = f"sqlite:///{path}"
        kind = ReadOnlySession if access == "read" else Session
        self._writer, self._reader, self._lister = (
            kind(path, timeout, is_writer=is_writer, may_create=access == "create")
            for is_writer in (True, False, False)
        )

    def write(self, writes: Sequence[Write]) -> list[Outcome]:
        # Only a payment waits for the disk, which would slow every call many times over.
        has_credit = any(write.entry and write.entry.credit for write in writes)
        return self._writer.run(partial(write_all, writes=writes), is_durable=has_credit)

    def close(self) -> None:
        for session in (self._lister, self._reader, self._writer):
            session.close()

    def _change(self, root: str | None, *statements: Statement, is_durable: bool = False) -> Rows:
        return self._writer.run(partial(_execute, statements), is_durable)[-1]

    def _query(self, *queries: Statement, is_listing: bool = False) -> list[Rows]:
        session = self._lister if is_listing else self._reader
        return session.run(partial(_execute, queries))

    def _has_journal(self) -> bool:
        return self._listed("PRAGMA user_version") == [(FORMAT_VERSION,)]

    def _scanned(self, query: str, keys: Keys, **parameters: Any) -> Iterator[Rows]:
        # A long read holds up no write here, and finding the pages would take as long again.
        yield self._listed(query, **keys._asdict(), **parameters)


def _execute(statements: Sequence[Statement], db: Connection) -> list[Rows]:
    return [db.execute(sql, parameters).fetchall() for sql, parameters in statements]
