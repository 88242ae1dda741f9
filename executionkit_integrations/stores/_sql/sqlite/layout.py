"""Which files are budget stores, and how an empty or an earlier one gets its tables."""

import os
from contextlib import suppress
from sqlite3 import Connection

from ..._errors import RefusedError, newer_format
from ..._format import FORMAT_VERSION
from ..limbs import listed
from ..tables import TABLES, type_of

APPLICATION_ID = int.from_bytes(b"EKcb")
FOREIGN = "the file is not a budget store. It was left untouched. Give budgets a file of their own"
_TYPES = {"position": "INTEGER PRIMARY KEY AUTOINCREMENT", "tally": "text"}


def format_of(db: Connection, path: str) -> int:
    """0 for an empty file. Raises RefusedError for one that is something else, or newer."""
    [(application, version, tables)] = db.execute(
        """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
        FROM pragma_application_id, pragma_user_version"""
    )
    # SQLite takes a file of one byte for an empty one.
    if not (application or version or tables or os.path.getsize(path) == 1):
        return 0
    if application != APPLICATION_ID or version < 1:
        raise RefusedError(FOREIGN)
    if version > FORMAT_VERSION:
        raise RefusedError(newer_format(version))
    return int(version)


def ensure_tables(db: Connection, path: str, may_create: bool) -> None:
    if format_of(db, path):
        return
    if not may_create:
        raise RefusedError("the file is empty. No budget has used it yet")
    # A call changes a few bytes on each of about twenty pages, and the log takes whole pages.
    db.execute("PRAGMA page_size = 2048")
    db.execute("BEGIN IMMEDIATE")
    if not format_of(db, path):  # Another process may have come first.
        if os.path.getsize(path) == 0:
            # SQLite removes the log that a deleted file left behind, but would trust its index.
            with suppress(FileNotFoundError):
                os.remove(f"{path}-shm")
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        _add_missing_tables(db)
    db.execute("COMMIT")


def migrate(db: Connection) -> None:
    """From format 1, in the caller's transaction. It copies nothing, so it is quick at any size."""
    for table in ("totals", "spending"):
        db.execute(f"ALTER TABLE {table} ADD COLUMN born bigint DEFAULT 0")
    for table in ("lapsed", "ended"):  # Only format 1's workers could settle the calls in these.
        db.execute(f"DROP TABLE IF EXISTS {table}")
    _add_missing_tables(db)


def add_stand_ins(db: Connection) -> None:
    """Let a connection read format 1 without writing to it. They hide any later real tables."""
    for name in _missing_tables(db):
        db.execute(f"CREATE TEMP TABLE {name} ({listed(TABLES[name].columns)})")


def _missing_tables(db: Connection) -> list[str]:
    found = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    return [name for name in TABLES if name not in found]


def _add_missing_tables(db: Connection) -> None:
    for name in _missing_tables(db):
        table = TABLES[name]
        columns = listed([f"{each} {_TYPES.get(each, type_of(each))}" for each in table.columns])
        key = listed(table.key)
        if "position" in table.columns:
            db.execute(f"CREATE TABLE {name} ({columns}, UNIQUE ({key}))")
        else:
            db.execute(f"CREATE TABLE {name} ({columns}, PRIMARY KEY ({key})) WITHOUT ROWID")
        for index in table.indexes:
            db.execute(f"""CREATE INDEX {name}_by_{index[-1]} ON {name} ({listed(index)})
                WHERE {index[-1]} IS NOT NULL""")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
