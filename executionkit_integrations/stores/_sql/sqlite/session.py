"""Transactions on one SQLite file: its locks, the timeout, its log, and forks."""

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TypeVar

from ...._values.errors import StoreUnavailableError
from ...._values.warn import logger
from ..._errors import unavailable
from ..._format import FORMAT_VERSION
from .files import Files, files_at, log_size, salvage
from .layout import FOREIGN, UnusableFileError, add_stand_ins, create, format_of, migrate

LOG_BYTES = 2**22  # A longer log is copied into the file, and then cut back to this size.

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_LOCKED = "it stayed locked for {:g} s. End the transaction that holds it, or raise store_timeout"

# A write holds the lock for under a millisecond, so a writer first keeps trying. After that it
# pauses for long, as processes that keep waking slow down the lock's holder. One that has waited
# long asks more often again, so that it cannot starve. SQLite's own busy handler does the opposite.
_NO_PAUSE_UNTIL_SECONDS, _URGENT_AFTER_SECONDS = 0.001, 0.2
_PAUSE_SECONDS, _URGENT_PAUSE_SECONDS = 0.05, 0.016

T = TypeVar("T")

# Our own generator: drawing from the shared one would change a seeded program's results.
_jitter = random.SystemRandom()


class _FilesLostError(Exception):
    """The files at the path are no longer those that the connection has open."""


class Session:
    """One connection, opened on first use, that threads use one at a time."""

    def __init__(self, path: str, timeout: float, *, is_writer: bool, may_create: bool) -> None:
        self._path = path
        self._uri = Path(path).as_uri()  # Now: it imports a module, which fails as Python exits.
        self._timeout = timeout
        self._is_writer = is_writer
        self._may_create = may_create
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._files: Files | None = None  # Those that the connection has open.
        self._has_stand_ins = False
        self._is_durable: bool | None = None  # As the connection is set.
        with _sessions_lock:
            _sessions.add(self)

    def run(self, work: Callable[[sqlite3.Connection], T], is_durable: bool = False) -> T:
        """Do the work in one transaction, once the file is free.

        Args:
            is_durable: Wait for the disk. Otherwise a commit outlives its process, but perhaps
                not a power cut.
        """
        result = self._run_within(self._timeout, work, is_durable)
        with suppress(StoreUnavailableError, OSError):  # A checkpoint that fails loses nothing.
            if self._is_writer and log_size(self._path) > LOG_BYTES:
                # One try is enough, as a process that has taken the lock will come here too.
                self._run_within(0, self._checkpoint, is_durable=False)
        return result

    def close(self) -> None:
        with self._lock:
            with suppress(sqlite3.Error, OSError):
                self._salvage()
            self._disconnect()

    def _run_within(
        self, seconds: float, work: Callable[[sqlite3.Connection], T], is_durable: bool
    ) -> T:
        began = time.monotonic()
        has_lost_files = False
        while True:
            try:
                if self._db is None or has_lost_files:
                    _let_go_of_lost_files(self._path)
                with self._lock:
                    return self._transact(work, is_durable)
            except _FilesLostError:
                has_lost_files, obstacle = True, "its files were deleted or replaced in use"
            except (sqlite3.Error, OSError, UnusableFileError) as error:
                if not _is_busy(error):
                    cause = FOREIGN if _code(error) == sqlite3.SQLITE_NOTADB else str(error)
                    self.close()
                    raise self._unavailable(cause) from error
                obstacle = _LOCKED.format(seconds)
            waited = time.monotonic() - began
            if waited >= seconds:
                raise self._unavailable(obstacle)
            time.sleep(_jitter.random() * _longest_pause(waited))

    def _checkpoint(self, _holder_of_the_write_lock: sqlite3.Connection) -> None:
        """Copy the log into the file while nobody can write.

        SQLite's own checkpoints run beside other writers. They then never catch up, so the log
        grows without end, and before SQLite 3.51.3 they can lose commits (the "WAL-reset bug").
        """
        with closing(self._open("mode=rw")) as other:
            other.execute("PRAGMA wal_checkpoint").fetchall()

    def __del__(self) -> None:
        self._disconnect()

    def _transact(self, work: Callable[[sqlite3.Connection], T], is_durable: bool) -> T:
        db = self._db or self._connect()
        if db.in_transaction:
            # The garbage collector can close a stream, and so use the store, at any point.
            raise self._unavailable("this thread is in the middle of another transaction")
        if is_durable != self._is_durable:
            db.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
            self._is_durable = is_durable
        try:
            db.execute("BEGIN IMMEDIATE" if self._is_writer else "BEGIN")
            if self._has_lost_its_files():
                raise _FilesLostError
            # Another release may have written the file since we opened it.
            is_current = db.execute("PRAGMA user_version").fetchone()[0] == FORMAT_VERSION
            if not is_current and format_of(db, self._path) and self._is_writer:
                migrate(db)
            result = work(db)
            db.execute("COMMIT")
        except BaseException:
            db.rollback()
            raise
        if self._has_stand_ins:
            self._disconnect()  # They would hide the real tables, once a writer has added those.
        return result

    def _connect(self) -> sqlite3.Connection:
        if not os.path.isdir(os.path.dirname(self._path)):
            raise UnusableFileError("its directory is gone. Create it again, or restore it")
        db = self._open("mode=rwc" if self._may_create else "mode=rw")
        try:
            self._prepare(db)
        except BaseException:
            db.close()
            raise
        self._db = db
        return db

    def _open(self, options: str) -> sqlite3.Connection:
        uri = f"{self._uri}?{options}"
        return sqlite3.connect(
            uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False
        )

    def _prepare(self, db: sqlite3.Connection) -> None:
        if not format_of(db, self._path):
            if not self._may_create:
                raise UnusableFileError("the file is empty. No budget has used it yet")
            create(db, self._path)
        self._has_stand_ins = not self._is_writer and add_stand_ins(db)
        self._start_log(db)

    def _start_log(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA journal_mode = WAL").fetchall()
        db.execute("PRAGMA wal_autocheckpoint = 0").fetchall()  # See `_checkpoint`.
        db.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}").fetchall()
        db.execute("PRAGMA user_version").fetchall()  # The first read opens the log.
        self._files = files_at(self._path)

    def _has_lost_its_files(self) -> bool:
        files = self._files
        return self._db is not None and files is not None and files != files_at(self._path)

    def _salvage(self) -> bool:
        """Whether the files were lost. It raises only if they are locked."""
        if not (self._db and self._files and self._has_lost_its_files()):
            return False
        try:
            salvage(self._db, self._path, self._files)
        except (sqlite3.Error, OSError) as error:
            if _is_busy(error):
                raise
            logger.warning("%s", self._unavailable(f"its files were changed in use ({error})"))
        return True

    def _disconnect(self) -> None:
        with self._lock:
            db = self._db
            if db and not db.in_transaction:
                self._db = self._files = self._is_durable = None
                db.close()

    def _unavailable(self, cause: str) -> StoreUnavailableError:
        return unavailable(f"sqlite:///{self._path}", cause)


class ReadOnlySession(Session):
    """Leaves the file and its directory as they are.

    Even with mode=ro, SQLite creates the -wal and -shm files of a database that nobody has open.
    Such a file is read as immutable instead, and read again if a writer came meanwhile.
    """

    def _transact(self, work: Callable[[sqlite3.Connection], T], is_durable: bool) -> T:
        while True:
            state = self._resting_state()
            try:
                result = super()._transact(work, is_durable)
            except sqlite3.DatabaseError:
                if state == self._resting_state():
                    raise
            else:
                if state is None or state == self._resting_state():
                    return result
            finally:
                self._disconnect()  # So that the next read finds whatever file is there by then.

    def _resting_state(self) -> tuple[int, int] | None:
        if os.path.exists(self._path + "-wal"):
            return None
        status = os.stat(self._path)
        return status.st_mtime_ns, status.st_size

    def _open(self, options: str) -> sqlite3.Connection:
        return super()._open("mode=ro&immutable=1" if self._resting_state() else "mode=ro")

    def _start_log(self, db: sqlite3.Connection) -> None:
        pass


def _longest_pause(waited: float) -> float:
    if waited < _NO_PAUSE_UNTIL_SECONDS:
        return 0  # Sleeping for no time still lets the lock's holder run.
    return _PAUSE_SECONDS if waited < _URGENT_AFTER_SECONDS else _URGENT_PAUSE_SECONDS


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_busy(error: Exception) -> bool:
    return _code(error) in _BUSY or isinstance(error, BlockingIOError)


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_sessions_lock = threading.RLock()


def _let_go_of_lost_files(path: str) -> None:
    """All of a process's connections to a file share one index of its log, so all must close."""
    with _sessions_lock, ExitStack() as paused:
        sessions = [session for session in _sessions if session._path == path]
        if not any(session._has_lost_its_files() for session in sessions):
            return
        for session in sessions:
            paused.enter_context(session._lock)
        if any(session._salvage() for session in sessions):
            for session in sessions:
                session._disconnect()


# A child must inherit no connection, even one it never uses. SQLite would believe that the child
# holds the parent's locks, and the parent's exit could then delete the log under it.
_paused_for_fork: list[Session] = []


def _before_fork() -> None:
    _sessions_lock.acquire()
    for session in list(_sessions):
        session._lock.acquire()
        _paused_for_fork.append(session)
        session.close()


def _after_fork() -> None:
    while _paused_for_fork:
        _paused_for_fork.pop()._lock.release()
    _sessions_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
