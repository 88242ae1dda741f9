"""Which files are budget stores, and how an empty or an earlier one gets its tables."""

import os
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection

from ..._errors import newer_format
from ..._format import FORMAT_VERSION

APPLICATION_ID = int.from_bytes(b"EKcb")
FOREIGN = "the file is not a budget store. It was left untouched. Give budgets a file of their own"

# Read now, because a call can end while Python exits, when `open` is gone.
_SCHEMA = Path(__file__).with_name("schema.sql").read_text()
_ADDITIONS = Path(__file__).with_name("additions.sql").read_text()
_JOURNAL = Path(__file__).with_name("journal.sql").read_text()


class UnusableFileError(Exception):
    """The message is the cause, and what to do about it."""


def format_of(db: Connection, path: str) -> int:
    """0 for an empty file. Raises UnusableFileError for one that is something else, or newer."""
    [(application, version, tables)] = db.execute(
        """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
        FROM pragma_application_id, pragma_user_version"""
    )
    # SQLite takes a file of one byte for an empty one.
    if not (application or version or tables or os.path.getsize(path) == 1):
        return 0
    if application != APPLICATION_ID or version < 1:
        raise UnusableFileError(FOREIGN)
    if version > FORMAT_VERSION:
        raise UnusableFileError(newer_format(version))
    return int(version)


def _lacks_additions(db: Connection) -> bool:
    return not db.execute("SELECT 1 FROM main.sqlite_master WHERE name = 'overrides'").fetchall()


def create(db: Connection, path: str) -> None:
    # A call changes a few bytes on each of about twenty pages, and the log takes whole pages.
    db.execute("PRAGMA page_size = 2048")
    db.execute("BEGIN IMMEDIATE")
    if not format_of(db, path):  # Another process may have come first.
        if os.path.getsize(path) == 0:
            # SQLite removes the log that a deleted file left behind, but would trust its index.
            with suppress(FileNotFoundError):
                os.remove(f"{path}-shm")
        _run_script(db, _SCHEMA)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        migrate(db)
    db.execute("COMMIT")


def migrate(db: Connection) -> None:
    """From format 1, in the caller's transaction. It copies nothing, so it is quick at any size."""
    if _lacks_additions(db):
        _run_script(db, _ADDITIONS)
    _run_script(db, _JOURNAL)
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def add_stand_ins(db: Connection) -> bool:
    """Let a connection read the first release's file without writing to it, if that is one."""
    if not _lacks_additions(db):
        return False
    db.execute("PRAGMA temp_store = MEMORY")
    _run_script(db, _ADDITIONS.replace("CREATE TABLE", "CREATE TEMP TABLE"))
    return True


def _run_script(db: Connection, script: str) -> None:
    # `executescript` would commit the open transaction first.
    for statement in script.split(";"):
        db.execute(statement)
