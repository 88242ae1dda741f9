"""This process's connections to one SQLite file, through forks and the loss of its files.

Someone may delete or replace the file, its log or the log's index while they are open. SQLite would
not notice, and would go on writing to files that no other process can find.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import TypeVar, get_args
from weakref import WeakValueDictionary

from ...._values.warn import logger
from ..._errors import RefusedError
from ..._format import FORMAT_VERSION
from ..store import Purpose
from .layout import add_stand_ins, ensure_tables, format_of, migrate

LOG_BYTES = 2**22  # A longer log is copied into the file, and then cut back to this size.

T = TypeVar("T")
Work = Callable[[Connection], T]


class FilesLostError(Exception):
    """The files at the path are no longer those that the connections have open."""


class Database:
    """One connection for each purpose. No method waits for a lock on the file."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._uri = Path(path).as_uri()  # Now: it imports a module, which fails as Python exits.
        self._locks = {purpose: threading.RLock() for purpose in get_args(Purpose)}
        self._connections: dict[Purpose, Connection] = {}
        self._inodes: dict[str, int | None] = {}  # Of the files that they have open, by suffix.
        self._is_durable = False  # As the connection for writing is set.

    def __del__(self) -> None:
        self._disconnect()

    def transact(self, purpose: Purpose, work: Work[T], may_create: bool, is_durable: bool) -> T:
        try:
            with self._locks[purpose]:
                db = self._connections.get(purpose) or self._connect(purpose, may_create)
                if db.in_transaction:
                    # The garbage collector can close a stream, and so use the store, at any point.
                    raise RefusedError("this thread is in the middle of another transaction")
                if purpose == "writing" and is_durable != self._is_durable:
                    db.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
                    self._is_durable = is_durable
                return self._run(db, purpose == "writing", work)
        except FilesLostError:
            with self._paused():
                self._let_go_of_lost_files()
            raise

    def read_without_a_trace(self, work: Work[T]) -> T:
        """Even with mode=ro, SQLite creates the log and its index if nobody has the file open.

        Such a file is read as immutable instead, and read again if a writer came meanwhile.
        """
        while True:
            state = self._resting_state()
            try:
                with closing(self._open("mode=ro&immutable=1" if state else "mode=ro")) as db:
                    ensure_tables(db, self._path, may_create=False)
                    result = self._run(db, False, work)
            except sqlite3.DatabaseError:
                if state == self._resting_state():
                    raise
            else:
                if state is None or state == self._resting_state():
                    return result

    def trim_log(self) -> None:
        """Copy a long log into the file, in a transaction so that nobody can write meanwhile.

        SQLite's own checkpoints run beside other writers. They then never catch up, so the log
        grows without end, and before SQLite 3.51.3 they can lose commits (the "WAL-reset bug").
        """

        def checkpoint(_holder_of_the_write_lock: Connection) -> None:
            with closing(self._open("mode=rw")) as other:
                other.execute("PRAGMA wal_checkpoint").fetchall()

        if os.path.getsize(f"{self._path}-wal") > LOG_BYTES:
            self.transact("writing", checkpoint, may_create=False, is_durable=False)

    def close(self) -> None:
        with self._paused():
            with suppress(sqlite3.Error, OSError):
                self._let_go_of_lost_files()
            self._disconnect()

    def _run(self, db: Connection, is_writing: bool, work: Work[T]) -> T:
        try:
            db.execute("BEGIN IMMEDIATE" if is_writing else "BEGIN")
            if self._has_lost_its_files():
                raise FilesLostError
            # Another release may have written the file since we opened it.
            is_current = db.execute("PRAGMA user_version").fetchone()[0] == FORMAT_VERSION
            if not is_current and format_of(db, self._path):
                (migrate if is_writing else add_stand_ins)(db)
            result = work(db)
            if is_writing:
                db.commit()
            return result
        finally:
            db.rollback()  # This also takes a read's stand-ins away.

    def _connect(self, purpose: Purpose, may_create: bool) -> Connection:
        if self._has_lost_its_files():
            raise FilesLostError
        if not os.path.isdir(os.path.dirname(self._path)):
            raise RefusedError("its directory is gone. Create it again, or restore it")
        db = self._open("mode=rwc" if may_create else "mode=rw")
        try:
            ensure_tables(db, self._path, may_create)
            db.executescript(f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                PRAGMA journal_size_limit = {LOG_BYTES};
                PRAGMA wal_autocheckpoint = 0;  -- See `trim_log`.
                PRAGMA user_version;  -- The first read opens the log.""")
        except BaseException:
            db.close()
            raise
        if not self._connections:
            self._inodes = self._inodes_at_the_path()
        self._connections[purpose] = db
        return db

    def _open(self, options: str) -> Connection:
        uri = f"{self._uri}?{options}"
        db = sqlite3.connect(
            uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False
        )
        db.execute("PRAGMA temp_store = MEMORY")
        return db

    def _disconnect(self) -> None:
        for purpose, db in list(self._connections.items()):
            if not db.in_transaction:  # If it is, the garbage collector has broken into it.
                self._connections.pop(purpose).close()
        if "writing" not in self._connections:
            self._is_durable = False

    @contextmanager
    def _paused(self) -> Iterator[None]:
        with self._locks["listing"], self._locks["reading"], self._locks["writing"]:
            yield

    def _resting_state(self) -> tuple[int, int] | None:
        if os.path.exists(f"{self._path}-wal"):
            return None
        status = os.stat(self._path)
        return status.st_mtime_ns, status.st_size

    def _inodes_at_the_path(self) -> dict[str, int | None]:
        """None where there is no file. An open file's inode is never reused."""
        return {suffix: _inode(self._path + suffix) for suffix in ("", "-shm", "-wal")}

    def _has_lost_its_files(self) -> bool:
        return bool(self._connections) and self._inodes != self._inodes_at_the_path()

    def _let_go_of_lost_files(self) -> None:
        """All the connections share one index of the log, so all close. It raises only if busy."""
        if not self._has_lost_its_files():
            return
        try:
            outcome = self._salvage(next(iter(self._connections.values())))
        except (sqlite3.Error, OSError) as error:
            if is_busy(error):
                raise
            outcome = f"had its files changed while in use ({error})"
        logger.warning("The store sqlite:///%s %s.", self._path, outcome)
        self._disconnect()

    def _salvage(self, db: Connection) -> str:
        """Make it safe to open the path again, and say what has happened."""
        opened, found = self._inodes, self._inodes_at_the_path()
        if found[""] == opened[""] and found["-wal"] in (opened["-wal"], None):
            # The latest calls are only in the log, which this connection can still read.
            is_blocked, _, _ = db.execute("PRAGMA wal_checkpoint(FULL)").fetchone()
            if is_blocked:
                raise BlockingIOError
            outcome = "had its log deleted while in use. The costs in that log were saved"
        else:
            outcome = "was deleted or replaced while in use. Its totals are now the new file's"
        # SQLite would play the old log into whatever file is at the path. The lock on the old files
        # keeps two processes from both doing this, in which case the later would remove a new log.
        db.execute("BEGIN IMMEDIATE")
        try:
            for suffix in ("-shm", "-wal"):
                if _inode(self._path + suffix) == opened[suffix]:
                    with suppress(FileNotFoundError):
                        os.remove(self._path + suffix)
        finally:
            db.rollback()
        return outcome


def error_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_busy(error: Exception) -> bool:
    is_locked = error_code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
    return is_locked or isinstance(error, BlockingIOError)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


_databases: WeakValueDictionary[str, Database] = WeakValueDictionary()
_databases_lock = threading.RLock()
_paused_for_fork = ExitStack()


def database_at(path: str) -> Database:
    with _databases_lock:
        return _databases.setdefault(path, Database(path))


def _before_fork() -> None:
    """A child must inherit no connection, even one it never uses.

    SQLite would believe that the child holds the parent's locks, and the parent's exit could then
    delete the log under it.
    """
    _databases_lock.acquire()
    for database in list(_databases.values()):
        _paused_for_fork.enter_context(database._paused())
        database.close()


def _after_fork() -> None:
    _paused_for_fork.close()
    _databases_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
