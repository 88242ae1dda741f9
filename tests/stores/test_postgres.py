"""What only the Postgres store has: roles, its tables, a pooler, and connections that fail."""

import logging
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from executionkit_integrations import CostTracker, StoreUnavailableError
from tests.postgres_server import ROLE, ROLE_PASSWORD
from tests.redis_server import free_ports
from tests.stores.books import NOW, balance, books_at, reserve, rows, settle
from tests.stores.calls import CALLERS, COST, REPLY, LangChainCaller
from tests.stores.helpers import eventually, in_processes, texts_of, wait_until
from tests.stores.proxy import PostgresProxy

psycopg = pytest.importorskip("psycopg")

OUR_OBJECTS = """SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace
    UNION SELECT proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace ORDER BY 1"""


@pytest.fixture
def postgres_database(shared_postgres):
    """A new one, with no tables."""
    name = shared_postgres.create_database()
    yield name
    shared_postgres.drop_database(name)


@pytest.fixture
def run_sql(shared_postgres, postgres_database):
    return lambda statement: shared_postgres.run(statement, postgres_database)


@pytest.fixture
def proxy(shared_postgres, postgres_database):
    with PostgresProxy(shared_postgres, postgres_database) as proxy:
        yield proxy


@pytest.fixture
def clerk_url(shared_postgres, postgres_database):
    """The database, for a role that may create nothing in it."""
    role = f"clerk_of_{postgres_database}"
    shared_postgres.run(f"CREATE ROLE {role} LOGIN PASSWORD '{ROLE_PASSWORD}'")
    return shared_postgres.url_of(postgres_database, role)


def test_the_three_schemes_are_one_store(postgres_url):
    location = postgres_url.removeprefix("postgresql")
    for scheme in ("postgresql", "POSTGRES", "postgresql+psycopg"):
        CostTracker(store=scheme + location).charge(1)
        assert books_at(scheme + location).store is books_at(postgres_url).store
    assert pickle.loads(pickle.dumps(CostTracker(store=postgres_url))).total_cost == 3


def test_making_a_tracker_connects_to_nothing(proxy):
    tracker = CostTracker(store=proxy.url, max_cost=1)
    tracker.child("ann", max_cost=1)
    tracker.close()
    assert len(proxy._sockets) == 1


@pytest.mark.parametrize(
    "url_fixture", ["postgres_url", pytest.param("pgbouncer_url", marks=pytest.mark.matrix)]
)
def test_workers_that_start_at_once_make_the_tables_and_share_a_cap(request, url_fixture):
    url = request.getfixturevalue(url_fixture)

    def work(index):
        books = books_at(url)
        return sum(reserve(books, f"{index}-{n}", f"a/{n}", 1, most=24) for n in range(10))

    assert sum(in_processes(6, work)) == 25
    assert balance(books_at(url), "a") == (0, 25)


@pytest.mark.matrix
def test_everything_works_through_pgbouncer(pgbouncer_url):
    company = CostTracker(name="acme", store=pgbouncer_url, store_timeout=30)
    ann = company.child("ann", max_cost=50, per="day")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: (ann.charge(1), ann.total_cost), range(40)))
    ann.credit(5, id="ticket")
    assert ann.remaining == 15
    assert "ann" in str(company.report(by="budget"))
    ann.reset()
    ann.forget()
    assert (company.total_cost, ann.total_cost) == (40, 0)


def test_its_names_have_a_prefix_and_other_tables_are_left_alone(postgres_url, run_sql):
    run_sql("CREATE TABLE totals AS SELECT 'mine' AS budget")
    assert settle(books_at(postgres_url), "call", "a", 1) == 1
    names = [name for (name,) in run_sql(OUR_OBJECTS)]
    assert [name for name in names if not name.startswith("executionkit_")] == ["totals"]
    assert run_sql("SELECT * FROM totals") == [("mine",)]


@pytest.mark.parametrize("table", ["executionkit_totals", "executionkit_format"])
def test_a_foreign_table_under_our_name_is_refused_untouched(postgres_url, run_sql, table):
    run_sql(f"CREATE TABLE {table} AS SELECT 1 AS x; ALTER TABLE {table} OWNER TO {ROLE}")
    with pytest.raises(StoreUnavailableError, match="something else has a name"):
        settle(books_at(postgres_url), "call", "a", 1)
    assert run_sql(OUR_OBJECTS) == [(table,)]
    assert run_sql(f"SELECT * FROM {table}") == [(1,)]


def test_a_newer_format_is_refused_untouched(postgres_url, run_sql):
    books = books_at(postgres_url)
    settle(books, "1", "a", 1)
    run_sql("UPDATE executionkit_format SET budget_format = 3")
    for use in (lambda: settle(books, "2", "a", 1), lambda: balance(books, "a")):
        with pytest.raises(StoreUnavailableError, match="format 3 is newer"):
            use()
    assert run_sql("SELECT max(cost_low) FROM executionkit_totals") == [(1,)]


def test_a_release_adds_its_own_function_beside_the_tables(postgres_url, run_sql):
    books = books_at(postgres_url)
    settle(books, "1", "a", 1)
    [(function,)] = run_sql("SELECT proname FROM pg_proc WHERE proname ~ '^executionkit_write'")
    run_sql(f"ALTER FUNCTION {function} RENAME TO executionkit_write_earlier")
    assert balance(books_at(postgres_url, access="read"), "a") == (1, 0)
    assert settle(books, "2", "a", 1) == 2


@pytest.mark.parametrize("access", ["read", "write"])
def test_without_creating_the_tables_must_be_there(postgres_url, run_sql, access):
    with pytest.raises(StoreUnavailableError, match="No budget has used it yet"):
        balance(books_at(postgres_url, access=access), "a")
    assert run_sql(OUR_OBJECTS) == []


def test_a_role_needs_to_create_only_on_first_use(postgres_url, clerk_url, run_sql):
    clerk = books_at(clerk_url)
    with pytest.raises(StoreUnavailableError, match=r"may not create them\. Grant it CREATE"):
        settle(clerk, "1", "a", 1)
    settle(books_at(postgres_url), "2", "a", 1)
    with pytest.raises(StoreUnavailableError, match="permission denied for table executionkit_"):
        settle(clerk, "3", "a", 1)

    run_sql("GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC")
    assert balance(clerk, "a") == (1, 0)
    run_sql("GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO PUBLIC")
    assert settle(clerk, "4", "a", 1) == 2
    clerk.forget("a", "a")
    assert list(clerk.budgets()) == []


def test_each_schema_is_a_store_of_its_own(postgres_url, run_sql):
    run_sql(f"CREATE SCHEMA staging AUTHORIZATION {ROLE}")
    public, staging = map(
        books_at, [postgres_url, f"{postgres_url}?options=-csearch_path%3Dstaging"]
    )
    assert (settle(public, "call", "a", 1), settle(staging, "call", "a", 2)) == (1, 2)
    assert public.store.identity != staging.store.identity


def test_the_databases_own_settings_do_not_matter(shared_postgres):
    name = shared_postgres.create_database(
        "TEMPLATE template0 ENCODING 'LATIN1' LOCALE_PROVIDER libc"
    )
    shared_postgres.run(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    shared_postgres.run(f"ALTER DATABASE {name} SET standard_conforming_strings = off")
    shared_postgres.run("CREATE PUBLICATION everything FOR ALL TABLES", name)
    url, step = shared_postgres.url_of(name), "日本語 \\ %41 ' \0"

    def work(index):
        return [settle(books_at(url), f"{index}-{n}", "a", 1, step=step) for n in range(10)]

    assert sorted(total for totals in in_processes(3, work) for total in totals) == [*range(1, 31)]
    assert [row.step for row in rows(books_at(url), "a")] == [step]


def test_a_call_is_two_round_trips_with_no_transaction_left_open(provider, proxy):
    provider.reply = REPLY
    company = CostTracker(name="acme", store=proxy.url, max_cost=10, store_timeout=30)
    LangChainCaller(provider, company).ask()
    company.status()  # The hour's first cost is followed by a search for what has expired.
    proxy.statuses.clear()
    for caller in CALLERS:
        caller(provider, company.child(caller.__name__, max_cost=1, per="day")).ask()
    assert proxy.statuses == ["I", "I"] * 2
    assert company.total_cost == 0.3


def test_batches_over_the_same_trees_in_other_orders_do_not_deadlock(postgres_url, run_sql):
    roots = ["a", "b", "c", "d"]
    settle(books_at(postgres_url), "first", "a", 0)

    def work(index):
        books, order = books_at(postgres_url), roots[:: 1 if index % 2 else -1] * 10
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: settle(books, f"{index}-{n}", order[n], 1), range(len(order))))
        books.store.close()

    in_processes(4, work)
    assert [balance(books_at(postgres_url), root) for root in roots] == [(40, 0)] * 4
    # A deadlock would have been retried in silence, so ask the server.
    deadlocks = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
    assert run_sql(deadlocks) == [(0,)]


def test_a_write_whose_reply_is_lost_is_sent_again_and_counts_once(proxy):
    books = books_at(proxy.url)
    settle(books, "first", "a", 0)
    writes = [
        lambda: reserve(books, "call", "a", 9),
        lambda: settle(books, "call", "a", 4),
        lambda: books.credit("a", "a", NOW, 2, None),
    ]
    for write in writes:
        proxy.loses_next_reply = True
        assert write()
        assert not proxy.loses_next_reply
    [found] = books.read("a", [("a", "all")])
    assert (found.spent, found.reserved, found.credits) == (4, 0, 2)


def test_a_call_goes_on_after_its_idle_connection_was_dropped_in_silence(provider, proxy):
    provider.reply = REPLY
    tracker = CostTracker(store=proxy.url, max_cost=1, store_timeout=1.5)
    eventually(tracker.status)
    tracker.charge(0)
    tracker.status()
    proxy.forget_connections()
    assert LangChainCaller(provider, tracker).ask() == REPLY.text
    assert (tracker.total_cost, tracker.reserved) == (COST, 0)


def test_a_first_host_that_is_silent_is_passed_over(provider, postgres_url):
    provider.reply = REPLY
    CostTracker(store=postgres_url).charge(0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = postgres_url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")
        tracker = CostTracker(store=url, max_cost=1, store_timeout=1.5)
        assert LangChainCaller(provider, tracker).ask() == REPLY.text
        assert tracker.total_cost == COST


def test_calls_do_not_wait_for_slow_reports(provider, postgres_url):
    provider.reply = REPLY
    tracker = CostTracker(store=postgres_url, max_cost=1, store_timeout=30)
    tracker.charge(0)
    store = tracker._budget.client.books.store
    slow = "SELECT pg_advisory_xact_lock_shared(1)"
    with ThreadPoolExecutor(4) as pool, psycopg.connect(postgres_url) as blocker:
        blocker.execute("SELECT pg_advisory_lock(1)")
        reports = [pool.submit(store._listed, slow) for _ in range(4)]
        wait_until(
            lambda: blocker.execute("SELECT 1 FROM pg_locks WHERE NOT granted").rowcount == 2
        )
        assert LangChainCaller(provider, tracker).ask() == REPLY.text
        assert tracker.total_cost == COST
        assert not any(report.done() for report in reports)


@pytest.mark.parametrize("teardown", ["TRUNCATE {} RESTART IDENTITY", "DROP TABLE {}"])
def test_tables_that_are_emptied_or_dropped_are_a_fresh_store(postgres_url, run_sql, teardown):
    tracker = CostTracker(store=postgres_url)
    tracker.charge(5)
    tracker.status()
    tables = run_sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    for reads_first in (False, True):
        run_sql(teardown.format(", ".join(name for (name,) in tables)))
        if reads_first:
            assert (tracker.total_cost, list(tracker.calls())) == (0, [])
        tracker.charge(1)
        assert [call.cost for call in tracker.calls()] == [tracker.total_cost] == [1]


@pytest.mark.matrix
def test_under_gevent_a_wait_for_the_server_lets_other_greenlets_run(postgres_url, pytestconfig):
    command = [sys.executable, "-m", "tests.stores.green_postgres", postgres_url]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, timeout=60)
    assert CostTracker(store=postgres_url).total_cost == 3


def test_a_restart_fails_no_write(postgres_server):
    books = books_at(postgres_server.url)
    with ThreadPoolExecutor(4) as pool:  # So that several connections are idle.
        list(pool.map(lambda n: (settle(books, str(n), "a", 1), rows(books, "a")), range(12)))
    postgres_server.kill()
    postgres_server.start()
    assert settle(books, "after", "a", 1) == 13


def test_closing_fails_no_thread_that_waits_for_a_connection(postgres_url):
    books = books_at(postgres_url)
    settle(books, "first", "a", 1)

    def close_and_read(_):
        books.store.close()
        return balance(books, "a")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(close_and_read, range(24))) == [(1, 0)] * 24


def test_a_server_that_has_become_a_standby_is_left(postgres_url, postgres_database, run_sql):
    settle(books_at(postgres_url), "1", "a", 1)
    books, setting = books_at(postgres_url, timeout=20), "default_transaction_read_only"
    run_sql(f"ALTER ROLE {ROLE} IN DATABASE {postgres_database} SET {setting} = on")
    assert balance(books, "a") == (1, 0)
    run_sql(f"ALTER ROLE {ROLE} IN DATABASE {postgres_database} RESET {setting}")
    assert settle(books, "2", "a", 1) == 2


def test_the_timeout_holds_for_a_frozen_server(postgres_server):
    balance(books_at(postgres_server.url), "a")  # This makes the tables, which may take longer.
    books = books_at(postgres_server.url, timeout=0.3)
    eventually(lambda: balance(books, "a"))
    postgres_server.freeze()
    try:
        # The read has a connection already, and the write has to make one.
        for use in (lambda: balance(books, "a"), lambda: settle(books, "call", "a", 1)):
            with pytest.raises(StoreUnavailableError, match=r"did not answer in 0\.3 s"):
                use()
    finally:
        postgres_server.thaw()
    assert eventually(lambda: settle(books, "call", "a", 1)) == 1


def test_ctrl_c_interrupts_a_wait_for_a_frozen_server(postgres_server, caplog):
    books = books_at(postgres_server.url, timeout=4)
    eventually(lambda: settle(books, "1", "a", 1))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    interrupt = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    postgres_server.freeze()
    try:
        interrupt.start()
        with pytest.raises(KeyboardInterrupt):
            settle(books, "2", "a", 1)
    finally:
        postgres_server.thaw()
        signal.signal(signal.SIGUSR1, previous)
    assert "cancellation failed" not in caplog.text
    assert eventually(lambda: settle(books, "2", "a", 1)) == 2


def test_the_server_gives_up_a_write_that_waits_for_a_lock(
    shared_postgres, postgres_database, postgres_url, run_sql
):
    settle(books_at(postgres_url), "1", "a", 1)
    with shared_postgres.connect(postgres_database) as admin, admin.transaction():
        admin.execute("LOCK executionkit_totals")
        with pytest.raises(StoreUnavailableError, match=r"did not answer in 0\.3 s"):
            settle(books_at(postgres_url, timeout=0.3), "2", "a", 1)
        wait_until(lambda: not run_sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
    assert balance(books_at(postgres_url), "a") == (1, 0)


def test_a_forked_child_leaves_the_parents_connection_alone(proxy):
    tracker = CostTracker(store=proxy.url, store_timeout=30)
    tracker.charge(1)
    tracker.status()
    in_processes(2, lambda _: (tracker.charge(1), tracker.close()))
    proxy.statuses.clear()
    tracker.charge(1)
    assert proxy.statuses == ["I"]
    assert tracker.total_cost == 4


def test_a_program_that_never_closes_its_tracker_exits_quietly(postgres_url):
    script = "import sys, executionkit_integrations as e; t = e.CostTracker(store=sys.argv[1])"
    command = [sys.executable, "-c", f"{script}; t.charge(1)", postgres_url]
    assert subprocess.run(command, check=True, capture_output=True).stderr == b""
    assert CostTracker(store=postgres_url).total_cost == 1


def test_a_failed_connection_says_why_and_shows_no_password(shared_postgres, caplog):
    caplog.set_level(logging.DEBUG)
    [closed_port], wrong = free_ports(1), f"{ROLE_PASSWORD}-wrong"
    causes = {
        shared_postgres.url_of("postgres", password=wrong): "password authentication failed",
        shared_postgres.url_of("absent"): 'database "absent" does not exist',
        f"postgresql://127.0.0.1:{closed_port}/db?password={wrong}": "Connection refused",
    }
    for url, cause in causes.items():
        # The cause is reported at once, and not when the timeout has passed.
        tracker = CostTracker(store=url, store_timeout=3600)
        with pytest.raises(StoreUnavailableError, match=cause) as caught:
            tracker.status()
        assert ROLE_PASSWORD not in f"{texts_of(caught.value)} {tracker!r} {caplog.text}"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    "location",
    [
        "me:{password}",
        "me:{password}/x@127.0.0.1:1/db",
        "me:1/{password}@127.0.0.1:1/db",
        "me:x@{password}@127.0.0.1:1/db",
        "me:{password}%zz@127.0.0.1:1/db",
        "me:{password}%ff@127.0.0.1:1/db",
        "me:{password}@127.0.0.1:70000/db",
        "me:{password}@[::1/db",
        "127.0.0.1:1/db?{password}=1",
        "127.0.0.1:1?password=x@{password}",
    ],
)
def test_a_bad_url_is_explained_without_its_password(location):
    with pytest.raises(ValueError, match="percent-encode") as caught:
        CostTracker(store="postgresql://" + location.format(password=ROLE_PASSWORD))
    assert ROLE_PASSWORD not in texts_of(caught.value)


def test_a_host_name_that_cannot_be_looked_up_is_explained():
    # Python refuses an empty label before it asks any resolver.
    tracker = CostTracker(store=f"postgresql://me:{ROLE_PASSWORD}@db..invalid/db")
    with pytest.raises(StoreUnavailableError, match=r"db\.\.invalid.*label empty") as caught:
        tracker.status()
    assert ROLE_PASSWORD not in texts_of(caught.value)
