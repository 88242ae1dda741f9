"""A database's three files, which someone may delete or replace while they are open.

SQLite would not notice, and would go on writing to files that no other process can find.
"""

import os
import sqlite3
from contextlib import suppress
from typing import NamedTuple

from ...._values.warn import logger


class Files(NamedTuple):
    """The inode of each file, or None where there is none. An open file's is never reused."""

    main: int | None
    log: int | None
    log_index: int | None


def files_at(path: str) -> Files:
    return Files(_inode(path), _inode(f"{path}-wal"), _inode(f"{path}-shm"))


def log_size(path: str) -> int:
    return os.path.getsize(f"{path}-wal")


def salvage(db: sqlite3.Connection, path: str, opened: Files) -> None:
    """Make it safe to open the path again. `db` still has the files that were once there.

    Raises BlockingIOError, or SQLite's own error for a lock, if it must be tried again.
    """
    found = files_at(path)
    if found.main == opened.main and found.log in (opened.log, None):
        # The latest calls are only in the log, which this connection can still read.
        is_busy, _, _ = db.execute("PRAGMA wal_checkpoint(FULL)").fetchone()
        if is_busy:
            raise BlockingIOError
        outcome = "had its log deleted while in use. The costs in that log were saved"
    else:
        outcome = "was deleted or replaced while in use. Its totals are now those in the new file"

    # SQLite would play the old log into whatever file is at the path. The lock on the old files
    # keeps two processes from both doing this, in which case the later would remove a new log.
    db.execute("BEGIN IMMEDIATE")
    try:
        for suffix, inode in (("-shm", opened.log_index), ("-wal", opened.log)):
            if _inode(path + suffix) == inode:
                with suppress(FileNotFoundError):
                    os.remove(path + suffix)
    finally:
        db.rollback()
    logger.warning("The store sqlite:///%s %s.", path, outcome)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None
