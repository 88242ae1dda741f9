"""Transactions on one SQLite file: its format, its locks, the timeout, and forks."""

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from .._values.errors import StoreUnavailableError
from ._records import FORMAT_VERSION

APPLICATION_ID = int.from_bytes(b"EKcb")

PRAGMAS = (
    # A call changes a few bytes on each of nine pages, and the log takes whole pages.
    "PRAGMA page_size = 2048",
    "PRAGMA journal_mode = WAL",
    "PRAGMA wal_autocheckpoint = 0",  # See Session.checkpoint.
    f"PRAGMA journal_size_limit = {2**23}",  # A long read, such as a backup, makes the log grow.
    # Every commit outlives its process. Only checkpoints wait for the disk.
    "PRAGMA synchronous = NORMAL",
)

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_LONGEST_PAUSE = 0.004

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

# Our own generator: drawing from the shared one would change a seeded program's results.
_jitter = random.SystemRandom()


class Session:
    """One connection, opened on first use, that threads take turns on."""

    def __init__(self, path: str, timeout: float, begin: str) -> None:
        self._path = path
        self._uri = Path(path).as_uri()  # Now: it imports a module, which fails as Python exits.
        self._timeout = timeout
        self._begin = begin
        self._lock = threading.RLock()
        self._in_use = False
        self._cursor: sqlite3.Cursor | None = None
        self._inode: int | None = None
        with _fork_lock:
            _sessions.add(self)

    def run(
        self, work: Callable[[sqlite3.Cursor, *_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Do the work in one transaction."""
        deadline = time.monotonic() + self._timeout
        if not self._lock.acquire(timeout=self._timeout):
            raise self._locked()
        try:
            if self._in_use:
                # The garbage collector can close a stream, and so settle, at any point.
                raise self._unavailable("this thread is in the middle of another transaction")
            try:
                self._in_use = True
                return self._run_when_free(deadline, work, arguments)
            finally:
                self._in_use = False
        finally:
            self._lock.release()

    def checkpoint(self) -> None:
        """Copy the log into the file while holding the write lock. A failure loses nothing.

        SQLite's own checkpoints run beside other writers. They then never catch up, so the log
        grows without end, and before SQLite 3.51.3 they can lose commits (the "WAL-reset bug").
        """

        def on_another_connection(_: sqlite3.Cursor) -> None:
            with closing(self._open("mode=rw").connection) as other:
                other.execute("PRAGMA wal_checkpoint").fetchall()

        with suppress(StoreUnavailableError):
            self.run(on_another_connection)

    def close(self) -> None:
        with self._lock:
            if not self._in_use:
                self._disconnect()

    def close_unless_on(self, inode: int | None) -> None:
        """Let go of a file that has been deleted or replaced."""
        if self._cursor and self._inode != inode:
            self.close()

    def __del__(self) -> None:
        self._disconnect()

    def _run_when_free(
        self,
        deadline: float,
        work: Callable[[sqlite3.Cursor, *_Arguments], _Result],
        arguments: tuple[*_Arguments],
    ) -> _Result:
        while True:
            try:
                return self._transact(work, arguments)
            except OSError as error:
                raise self._unavailable(str(error)) from error
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code == sqlite3.SQLITE_NOTADB:
                    raise self._foreign() from error
                if code not in _BUSY:
                    self._disconnect()
                    raise self._unavailable(str(error)) from error
                if time.monotonic() >= deadline:
                    raise self._locked() from error
            # SQLite's own busy handler sleeps ever longer, so the longest waiter would starve.
            time.sleep(_jitter.random() * _LONGEST_PAUSE)

    def _transact(
        self, work: Callable[[sqlite3.Cursor, *_Arguments], _Result], arguments: tuple[*_Arguments]
    ) -> _Result:
        db = self._cursor or self._connect()
        try:
            db.execute(self._begin)
            # A newer release may have taken the file over since we opened it.
            if db.execute("PRAGMA user_version").fetchone()[0] != FORMAT_VERSION:
                self._is_ours(db)
            result = work(db, *arguments)
            db.execute("COMMIT")
        except BaseException:
            db.connection.rollback()
            raise
        return result

    def _connect(self) -> sqlite3.Cursor:
        db = self._cursor = self._open()
        try:
            self._prepare(db)
            self._inode = os.stat(self._path).st_ino
        except BaseException:
            self._disconnect()
            raise
        return db

    def _open(self, options: str = "mode=rwc") -> sqlite3.Cursor:
        uri = f"{self._uri}?{options}"
        return sqlite3.connect(
            uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False
        ).cursor()

    def _prepare(self, db: sqlite3.Cursor) -> None:
        ready = self._is_ours(db)
        for pragma in PRAGMAS:
            db.execute(pragma).fetchall()
        if not ready:
            db.execute("BEGIN IMMEDIATE")
            if not self._is_ours(db):
                for statement in Path(__file__).with_name("schema.sql").read_text().split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            db.execute("COMMIT")

    def _is_ours(self, db: sqlite3.Cursor) -> bool:
        """True for our format and False for an empty file. Anything else is refused."""
        [(application, version, tables)] = db.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        # SQLite takes a file of one byte for an empty one.
        if not (application or version or tables or os.path.getsize(self._path) == 1):
            return False
        if application != APPLICATION_ID or version < FORMAT_VERSION:
            raise self._foreign()
        if version > FORMAT_VERSION:
            raise self._unavailable(
                f"its format {version} is newer than format {FORMAT_VERSION}, which this release "
                "reads. It was left untouched. Upgrade executionkit-integrations"
            )
        return True

    def _disconnect(self) -> None:
        db, self._cursor = self._cursor, None
        if db:
            db.close()
            db.connection.close()

    def _foreign(self) -> StoreUnavailableError:
        return self._unavailable(
            "the file is not a budget store. It was left untouched. Give budgets a file of "
            "their own"
        )

    def _locked(self) -> StoreUnavailableError:
        return self._unavailable(
            f"it stayed locked for {self._timeout:g} s. End the transaction that holds it, "
            "or raise store_timeout"
        )

    def _unavailable(self, cause: str) -> StoreUnavailableError:
        return StoreUnavailableError(f"The store sqlite:///{self._path} cannot be used: {cause}.")


class ReadOnlySession(Session):
    """Leaves the file and its directory as they are.

    Even with mode=ro, SQLite creates the -wal and -shm files of a database that nobody has open.
    Such a file is read as immutable instead, and read again if a writer came meanwhile.
    """

    _opened_at: tuple[int, int] | None = None

    def _transact(
        self, work: Callable[[sqlite3.Cursor, *_Arguments], _Result], arguments: tuple[*_Arguments]
    ) -> _Result:
        while True:
            state = self._resting_state()
            if state != self._opened_at:
                self._disconnect()
                self._opened_at = state
            try:
                result = super()._transact(work, arguments)
            except sqlite3.DatabaseError:
                if state == self._resting_state():
                    raise
            else:
                if state is None or state == self._resting_state():
                    return result

    def _resting_state(self) -> tuple[int, int] | None:
        if os.path.exists(self._path + "-wal"):
            return None
        status = os.stat(self._path)
        return status.st_mtime_ns, status.st_size

    def _open(self, options: str = "mode=ro") -> sqlite3.Cursor:
        return super()._open(f"{options}&immutable=1" if self._opened_at else options)

    def _prepare(self, db: sqlite3.Cursor) -> None:
        if not self._is_ours(db):
            raise self._unavailable("the file is empty. No budget has used it yet")


# A child must inherit no connection, even one it never uses. SQLite would believe that the child
# holds the parent's locks, and the parent's exit could then delete the log under it.
_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_paused: list[Session] = []
_fork_lock = threading.RLock()


def _before_fork() -> None:
    _fork_lock.acquire()
    for session in list(_sessions):
        session._lock.acquire()
        _paused.append(session)
        session.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
