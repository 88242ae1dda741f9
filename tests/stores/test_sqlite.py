"""What only the SQLite store has: a file, its format, its log and its locks."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from unittest.mock import Mock

import pytest

from executionkit_integrations import CostTracker, StoreUnavailableError
from executionkit_integrations.stores._sql.sqlite import database, store, writing
from tests.stores.books import (
    NOW,
    balance,
    books_at,
    entry_for,
    read,
    reserve,
    rows,
    settle,
    settle_many,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spend.db"


def run_sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def connections(books):
    return books.store._database._connections


def contents(folder):
    return {each: each.read_bytes() for each in folder.iterdir()}


def write_newer(path):
    books = books_at(f"sqlite:///{path}")
    settle(books, "call", "a", 1)
    books.store.close()
    run_sql(path, "PRAGMA user_version = 3")


def write_without_additions(path):
    """A file as the first release left it."""
    books = books_at(f"sqlite:///{path}")
    settle(books, "call", "a", 7)
    books.store.close()
    for table in ("overrides", "credits", "receipts", "entries", "shares"):
        run_sql(path, f"DROP TABLE {table}")
    for table in ("totals", "spending"):
        run_sql(path, f"ALTER TABLE {table} DROP COLUMN born")
    run_sql(path, "PRAGMA user_version = 1")


def total_in_another_process(url):
    script = (
        "import sys, executionkit_integrations as e;"
        "print(e.CostTracker(store=sys.argv[1]).total_cost)"
    )
    return float(subprocess.check_output([sys.executable, "-c", script, url]))


@pytest.mark.parametrize("access", ["create", "read"])
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (write_newer, "format 3 is newer"),
        (lambda path: run_sql(path, "CREATE TABLE totals (x)"), "not a budget store"),
        (lambda path: run_sql(path, "PRAGMA user_version = 1"), "not a budget store"),
        (lambda path: path.write_text("day,cost\n" * 200), "not a budget store"),
        (lambda path: path.write_text("x"), "not a budget store"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_untouched(path, sqlite_url, write, cause, access):
    write(path)
    before = path.read_bytes()
    books = books_at(sqlite_url, access=access)
    with pytest.raises(StoreUnavailableError, match=cause):
        list(books.budgets()) if access == "read" else reserve(books, "call", "a", 1)
    assert contents(path.parent) == {path: before}


def test_a_file_that_is_upgraded_while_open_is_refused(path, sqlite_url):
    books = books_at(sqlite_url)
    settle(books, "1", "a", 1)
    run_sql(path, "PRAGMA user_version = 3")
    with pytest.raises(StoreUnavailableError, match="newer"):
        settle(books, "2", "a", 1)


@pytest.mark.parametrize("access", ["write", "read"])
def test_without_creating_the_file_must_be_there(path, sqlite_url, access):
    with pytest.raises(ValueError, match="does not exist"):
        books_at(sqlite_url, access=access)
    path.touch()
    with pytest.raises(StoreUnavailableError, match="empty"):
        list(books_at(sqlite_url, access=access).budgets())
    assert contents(path.parent) == {path: b""}


@pytest.mark.parametrize("access", ["create", "read"])
def test_an_earlier_file_gains_its_tables_only_when_written_to(path, sqlite_url, access):
    write_without_additions(path)
    before = contents(path.parent)
    reader = books_at(sqlite_url, timeout=20, access=access)
    assert balance(reader, "a") == (7, 0)
    assert dict(reader.budgets()) == {"a": None}
    assert list(reader.journal("a")) == []
    reader.store.close()
    assert contents(path.parent) == before

    writer = books_at(sqlite_url)
    writer.override_cap("a", "a", 3)
    writer.credit("a", "a", NOW, 2, "ticket")
    assert read(reader, "a").cap_in_force(None) == 5


def test_a_deleted_file_starts_afresh_when_opened_again(path, sqlite_url):
    settle(books_at(sqlite_url), "1", "a", 5)
    for each in path.parent.iterdir():
        each.unlink()
    assert settle(books_at(sqlite_url), "2", "a", 1) == 1


@pytest.mark.parametrize(
    ("suffixes", "total", "reads_first"),
    [([""], 3, True), (["", "-wal", "-shm"], 3, False), (["-wal"], 8, True), (["-shm"], 8, False)],
)
def test_costs_land_after_files_are_deleted(path, sqlite_url, caplog, suffixes, total, reads_first):
    first, second = (CostTracker(store=sqlite_url, store_timeout=each) for each in (20, 30))
    first.charge(4)
    second.charge(1)
    for suffix in suffixes:
        os.remove(f"{path}{suffix}")
    if reads_first:
        assert first.total_cost == total - 3
    first.charge(1)
    second.charge(2)
    assert first.total_cost == total_in_another_process(sqlite_url) == total
    assert caplog.text.count("while in use") == 1
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_process_that_makes_a_deleted_file_anew_is_joined_there(path, sqlite_url):
    tracker = CostTracker(store=sqlite_url)
    tracker.charge(5)
    path.unlink()
    assert total_in_another_process(sqlite_url) == 0
    tracker.charge(2)
    assert tracker.total_cost == total_in_another_process(sqlite_url) == 2


@pytest.mark.parametrize("way", ["move", "restore"])
def test_costs_land_in_a_restored_backup(path, sqlite_url, way):
    def copy(source, target):
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new)

    tracker, backup = CostTracker(store=sqlite_url), path.with_name("backup.db")
    tracker.charge(1)
    copy(path, backup)
    tracker.charge(10)
    backup.replace(path) if way == "move" else copy(backup, path)
    tracker.charge(2)
    assert tracker.total_cost == total_in_another_process(sqlite_url) == 3
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_file_that_is_replaced_by_something_else_is_refused_untouched(path, sqlite_url):
    tracker, other = CostTracker(store=sqlite_url), path.with_name("other")
    tracker.charge(1)
    other.write_text("day,cost\n" * 200)
    other.replace(path)
    with pytest.raises(StoreUnavailableError, match="not a budget store"):
        tracker.status()
    assert contents(path.parent) == {path: b"day,cost\n" * 200}


def test_a_deleted_directory_is_an_error_until_it_is_back(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    url = f"sqlite:///{folder}/spend.db"
    tracker = CostTracker(store=url)
    tracker.charge(5)
    shutil.rmtree(folder)
    tracker.charge(2)
    with pytest.raises(StoreUnavailableError, match="directory"):
        tracker.status()
    folder.mkdir()
    assert tracker.total_cost == total_in_another_process(url) == 2


def test_a_lock_stops_writes_but_not_reads(path, sqlite_url):
    books = books_at(sqlite_url, timeout=0.1)
    settle(books, "1", "a", 1)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailableError, match=r"locked for 0\.1 s"):
            settle(books, "2", "a", 1)
        assert balance(books, "a") == (1, 0)
    assert settle(books, "2", "a", 1) == 2


def test_an_interrupted_write_leaves_nothing(sqlite_url, monkeypatch):
    books = books_at(sqlite_url)
    with monkeypatch.context() as patch:
        patch.setattr(writing, "_balances", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            settle(books, "call", "a", 5)
    assert settle(books, "call", "a", 1) == 1


def test_a_credit_waits_for_the_disk_and_a_call_does_not(sqlite_url):
    books = books_at(sqlite_url)

    def level_of(change):
        change()
        return connections(books)["writing"].execute("PRAGMA synchronous").fetchone()[0]

    normal, full = 1, 2
    assert level_of(lambda: books.credit("a", "a", NOW, 1, "payment")) == full
    assert level_of(lambda: settle(books, "call", "a", 1)) == normal


def test_the_log_is_used_again_and_shrinks_after_a_long_read(path, sqlite_url, monkeypatch):
    monkeypatch.setattr(database, "LOG_BYTES", limit := 2**19)
    books, log = books_at(sqlite_url), path.with_name("spend.db-wal")

    def log_after(calls):
        for call in calls:
            settle(books, str(call), "a", 1)
        return log.stat().st_size

    assert log_after(range(160)) < 1.2 * limit
    with closing(sqlite3.connect(path)) as backup:
        backup.execute("BEGIN").execute("SELECT * FROM totals")
        settle_many(books, "large", [f"a/{number:01000}" for number in range(200)])
        grown = log_after(range(160, 170))
    assert log_after(range(170, 173)) <= limit < grown / 2


def test_nobody_can_write_during_a_checkpoint(path, sqlite_url, monkeypatch):
    monkeypatch.setattr(database, "LOG_BYTES", 0)
    open_plainly, errors = database.Database._open, []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(path, timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                except sqlite3.OperationalError as error:
                    errors.append(str(error))

    def open_traced(*arguments):
        db = open_plainly(*arguments)
        db.set_trace_callback(try_to_write)
        return db

    monkeypatch.setattr(database.Database, "_open", open_traced)
    books = books_at(sqlite_url)
    settle(books, "call", "a", 1)
    assert errors == ["database is locked"]
    writer = connections(books)["writing"]
    assert writer.execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]


def test_a_call_and_a_report_take_as_many_steps_with_many_children(sqlite_url):
    books = books_at(sqlite_url)

    def steps(call):
        counted = []
        settle(books, f"before {call}", "a", 1)
        rows(books, "a")
        for each in connections(books).values():
            each.set_progress_handler(lambda: counted.append(1), 1)
        reserve(books, call, f"a/{call}", 1, most=10**6)
        settle(books, call, f"a/{call}", 1)
        rows(books, "a")
        assert list(books.journal(f"a/{call}"))
        assert not list(books.journal("a", run_id="absent"))
        books.reset("a", f"a/{call}", NOW, "month")
        books.forget("a", f"a/{call}")
        books.store.close()
        return len(counted)

    few = steps("few")
    books.rewrite([entry_for(str(number), f"a/{number}", 1) for number in range(1000)])
    assert 0 < steps("many") < 1.2 * few


def test_a_write_does_not_wait_for_the_lock_again_to_copy_the_log(path, sqlite_url, monkeypatch):
    books = books_at(sqlite_url)
    settle(books, "first", "a", 1)
    with closing(sqlite3.connect(path, isolation_level=None)) as other:

        def grown_as_another_process_starts_to_write(_):
            other.execute("BEGIN IMMEDIATE")
            return database.LOG_BYTES + 1

        monkeypatch.setattr(os.path, "getsize", grown_as_another_process_starts_to_write)
        monkeypatch.setattr(store._jitter, "random", lambda: pytest.fail("It paused."))
        assert settle(books, "second", "a", 1) == 2
        assert other.in_transaction
