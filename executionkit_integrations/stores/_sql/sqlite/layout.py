"""Which files are budget stores, and how an empty or an earlier one gets its tables."""

import os
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Literal

from ..._errors import newer_format
from ..._format import FORMAT_VERSION

APPLICATION_ID = int.from_bytes(b"EKcb")
FOREIGN = "the file is not a budget store. It was left untouched. Give budgets a file of their own"

# Read now, because a call can end while Python exits, when `open` is gone.
_SCHEMA = Path(__file__).with_name("schema.sql").read_text()
_ADDITIONS = Path(__file__).with_name("additions.sql").read_text()

Layout = Literal["empty", "without additions", "complete"]


class UnusableFileError(Exception):
    """The message is the cause, and what to do about it."""


def layout_of(db: Connection, path: str) -> Layout:
    """Raises UnusableFileError for a file that is something else, or newer."""
    [(application, version, tables, has_additions)] = db.execute(
        """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master),
            EXISTS (SELECT 1 FROM sqlite_master WHERE name = 'overrides')
        FROM pragma_application_id, pragma_user_version"""
    )
    # SQLite takes a file of one byte for an empty one.
    if not (application or version or tables or os.path.getsize(path) == 1):
        return "empty"
    if application != APPLICATION_ID or version < FORMAT_VERSION:
        raise UnusableFileError(FOREIGN)
    if version > FORMAT_VERSION:
        raise UnusableFileError(newer_format(version))
    return "complete" if has_additions else "without additions"


def add_tables(db: Connection, path: str) -> None:
    # A call changes a few bytes on each of about ten pages, and the log takes whole pages.
    db.execute("PRAGMA page_size = 2048")
    db.execute("BEGIN IMMEDIATE")
    layout = layout_of(db, path)  # Another process may have come first.
    if os.path.getsize(path) == 0:
        # SQLite removes the log that a deleted file left behind, but would trust the log's index.
        with suppress(FileNotFoundError):
            os.remove(f"{path}-shm")
    if layout == "empty":
        _run_script(db, _SCHEMA)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    if layout != "complete":
        _run_script(db, _ADDITIONS)
    db.execute("COMMIT")


def add_stand_ins(db: Connection) -> None:
    """Let a connection read an earlier release's file, without writing to it."""
    db.execute("PRAGMA temp_store = MEMORY")
    _run_script(db, _ADDITIONS.replace("CREATE TABLE", "CREATE TEMP TABLE"))


def _run_script(db: Connection, script: str) -> None:
    # `executescript` would commit the open transaction first.
    for statement in script.split(";"):
        db.execute(statement)
