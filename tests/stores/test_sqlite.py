"""What only the SQLite store has: a file, its format and its locks."""

import inspect
import re
import sqlite3
from contextlib import closing

import pytest

from executionkit_integrations._values.errors import StoreUnavailableError
from executionkit_integrations.stores import _sqlite, _sqlite_file
from tests.stores.helpers import all_rows, balance, entry, reserve, settle, store_at


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spend.db"


def run_sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def write_newer(path):
    store = store_at(f"sqlite:///{path}")
    settle(store, "call", "a", 1)
    store.close()
    run_sql(path, "PRAGMA user_version = 2")


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (write_newer, "format 2 is newer"),
        (lambda path: run_sql(path, "CREATE TABLE totals (x)"), "not a budget store"),
        (lambda path: run_sql(path, "PRAGMA user_version = 1"), "not a budget store"),
        (lambda path: path.write_text("day,cost\n" * 200), "not a budget store"),
        (lambda path: path.write_text("x"), "not a budget store"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_untouched(path, sqlite_url, write, cause, read_only):
    write(path)
    before = path.read_bytes()
    store = store_at(sqlite_url, read_only=read_only)
    with pytest.raises(StoreUnavailableError, match=cause):
        store.budgets() if read_only else reserve(store, "call", "a", 1)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == {path: before}


def test_a_file_that_is_upgraded_while_open_is_refused(path, sqlite_url):
    store = store_at(sqlite_url)
    settle(store, "1", "a", 1)
    run_sql(path, "PRAGMA user_version = 2")
    with pytest.raises(StoreUnavailableError, match="newer"):
        settle(store, "2", "a", 1)


def test_reading_only_needs_the_file(path, sqlite_url):
    with pytest.raises(ValueError, match="does not exist"):
        store_at(sqlite_url, read_only=True)
    path.touch()
    with pytest.raises(StoreUnavailableError, match="empty"):
        store_at(sqlite_url, read_only=True).budgets()


def test_a_deleted_file_starts_afresh_when_opened_again(path, sqlite_url):
    settle(store_at(sqlite_url), "1", "a", 5)
    for each in path.parent.iterdir():
        each.unlink()
    assert settle(store_at(sqlite_url), "2", "a", 1) == 1


def test_a_lock_stops_writes_but_not_reads(path, sqlite_url):
    store = store_at(sqlite_url, timeout=0.1)
    settle(store, "1", "a", 1)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailableError, match=r"locked for 0\.1 s"):
            settle(store, "2", "a", 1)
        assert balance(store, "a") == (1, 0)
    assert settle(store, "2", "a", 1) == 2


def test_an_interrupted_write_leaves_nothing(sqlite_url):
    def tallies():
        yield from entry("a", 5).tallies
        raise KeyboardInterrupt

    store = store_at(sqlite_url)
    with pytest.raises(KeyboardInterrupt):
        store.settle("a", "call", entry("a", 5)._replace(tallies=tallies()), [])
    assert settle(store, "call", "a", 1) == 1


def test_only_recent_ids_are_kept(path, sqlite_url, monkeypatch):
    monkeypatch.setattr(_sqlite, "RECENT_IDS", 100)
    store = store_at(sqlite_url)
    for call in [*range(512), *range(412, 512)]:
        settle(store, str(call), "a", 1)
    assert balance(store, "a") == (512, 0)
    assert run_sql(path, "SELECT count(*) FROM ended") == [(100,)]


def test_the_log_is_used_again_and_shrinks_after_a_long_read(path, sqlite_url, monkeypatch):
    monkeypatch.setattr(_sqlite, "_UPKEEP_CALLS", 16)
    store, log = store_at(sqlite_url), path.with_name("spend.db-wal")

    def log_after(calls):
        for call in calls:
            settle(store, str(call), "a", 1)
        return log.stat().st_size

    first = log_after(range(32))
    assert log_after(range(32, 160)) < 1.5 * first
    with closing(sqlite3.connect(path)) as backup:
        backup.execute("BEGIN").execute("SELECT * FROM totals")
        tallies = [entry(f"a/{number:01000}", 1).tallies[1] for number in range(1000)]
        store.settle("a", "large", entry("a", 1)._replace(tallies=tallies), [])
        grown = log_after(range(160, 192))
    assert log_after(range(192, 224)) <= 2**23 < grown


def test_nobody_can_write_during_a_checkpoint(path, sqlite_url, monkeypatch):
    monkeypatch.setattr(_sqlite, "_UPKEEP_CALLS", 1)
    open_session, errors = _sqlite_file.Session._open, []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(path, timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                except sqlite3.OperationalError as error:
                    errors.append(str(error))

    def open_traced(*arguments):
        db = open_session(*arguments)
        db.connection.set_trace_callback(try_to_write)
        return db

    monkeypatch.setattr(_sqlite_file.Session, "_open", open_traced)
    settle(store := store_at(sqlite_url), "call", "a", 1)
    assert errors == ["database is locked"]
    assert store._writer._cursor.execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]


def test_no_statement_numbers_its_parameters():
    # Python 3.12.0 to 3.12.3 (Ubuntu 24.04 has the last) warn on each one that does.
    assert not re.findall(r"\?[\d{]", inspect.getsource(_sqlite))


def test_a_call_and_a_report_take_as_many_steps_with_many_children(sqlite_url):
    store = store_at(sqlite_url)

    def steps(call):
        counted = []
        all_rows(store, "a")
        for session in (store._reader, store._writer):
            session._cursor.connection.set_progress_handler(lambda: counted.append(1), 1)
        reserve(store, call, f"a/{call}", 1, most=10**6)
        settle(store, call, f"a/{call}", 1)
        all_rows(store, "a")
        store.close()
        return len(counted)

    settle(store, "first", "a", 1)
    few = steps("few")
    tallies = [entry(f"a/{number}", 1).tallies[1] for number in range(1000)]
    store.settle("a", "crowd", entry("a", 1)._replace(tallies=tallies), [])
    assert 0 < steps("many") < 1.2 * few
