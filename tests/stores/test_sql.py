"""What the SQL store does in both databases: batches, pages and exact sums."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from executionkit_integrations import CostTracker
from executionkit_integrations._values.periods import calendar_for
from executionkit_integrations._values.usage import Tally
from executionkit_integrations.stores._sql import store as sql_store
from executionkit_integrations.stores._types import Limit, Write
from tests.stores.books import DAY, NOW, balance, books_at, entry_for, rows, settle, slot_at
from tests.stores.helpers import wait_until


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def books(url):
    books = books_at(url)
    yield books
    books.store.close()


def test_writes_that_wait_go_together_and_a_bad_one_fails_no_other(url, monkeypatch, caplog):
    tracker = CostTracker(name="a", store=url, store_timeout=30)
    client, sizes, is_free = tracker._budget.client, [], Event()
    write = client.books.store.write

    def write_once_free(writes):
        sizes.append(len(writes))
        assert is_free.wait(60)
        return write(writes)

    def settle_and_read(number, cost):
        limits = [Limit("a", "all", None, None)]
        write, balances = Write("a", entry_for(str(number), "a", cost), limits), []
        client.settle(write, balances.extend).blocking()
        return balances and balances[0].spent

    monkeypatch.setattr(client.books.store, "write", write_once_free)
    costs = [1] * 5 + [Tally(1, input_tokens=2**63)] + [1] * 5
    with ThreadPoolExecutor(len(costs) + 1) as pool:
        pool.submit(tracker.charge, 0)
        wait_until(lambda: sizes)
        totals = pool.map(settle_and_read, range(len(costs)), costs)
        wait_until(lambda: len(client._writer.jobs) == 1 + len(costs))
        is_free.set()
    assert sizes[:2] == [1, len(costs)]
    assert sorted(filter(None, totals)) == list(range(1, 11))
    assert caplog.text.count("A cost could not be stored") == 1


def run_sql(books, *statements):
    tables = {name: books.store._sql.table(name) for name in ("spending", "entries")}
    books.store._change(
        "a", *[(each.format(**tables), {}) for each in statements], ("SELECT 1", {})
    )


def numbers_to(last):
    return f"""WITH RECURSIVE numbers (n) AS (
        SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})"""


def test_a_settle_that_is_sent_again_after_100_000_other_calls_counts_once(books):
    today = calendar_for("UTC").now()
    assert settle(books, "the call", "a", 7, slot=today, keep_days=1) == 7
    # The other calls' entries are made in one statement.
    run_sql(
        books,
        f"""{numbers_to(100_000)} INSERT INTO {{entries}} (id, revision, keep_until)
        SELECT 'other ' || n, 2, {today.hour + DAY} FROM numbers""",
    )
    settle(books, "the latest", "b", 1, slot=today)
    assert not books.store.drop_expired(["a"], today.hour)
    assert settle(books, "the call", "a", 7, slot=today, keep_days=1) == 7


def test_a_sum_of_many_large_rows_is_exact_and_can_be_reset(books):
    count, cost = 9300, 10**15 - 1  # Together they pass 2**63.
    whole = count * cost
    settle(books, "earlier", "a", 5, slot=slot_at("2025-03-11T09:00"))
    settle(books, "all of them", "a", Tally(whole))
    # Its one row is dealt out into many, as that is far quicker than writing each.
    run_sql(
        books,
        f"DELETE FROM {{spending}} WHERE day = '{NOW.day}'",
        f"""{numbers_to(count)} INSERT INTO {{spending}}
        SELECT 'a', '{NOW.day}', 0, 'm' || n, 's', 0, 0, {cost}{", 0" * 12} FROM numbers""",
    )
    assert [row.tally.cost for row in rows(books, "a", by=())] == [whole + 5]
    books.reset("a", "a", NOW, "day")
    assert balance(books, "a") == (5, 0)


@pytest.mark.parametrize("size", [1, 3])
def test_listings_do_not_depend_on_where_pages_end(books, monkeypatch, size):
    for name in ("_FIRST_PAGE", "_LARGEST_PAGE", "_ENTRIES_AT_ONCE"):
        monkeypatch.setattr(sql_store, name, size)
    spenders = ["a/B", "a/a", "a/a-b", "a/a/x", "a/a0", "a/~", "a-b/c", "a.c", "a0", "A/z"]
    for budget in spenders:
        settle(books, budget, budget, 1)
    for budget in ("a/%20", "a/a/y", "a/~~", "b/only"):
        books.override_cap(budget.partition("/")[0], budget, 1)

    below_a = ["a", "a/%20", "a/B", "a/a", "a/a-b", "a/a/x", "a/a/y", "a/a0", "a/~", "a/~~"]
    assert [key for key, _ in books.budgets("a")] == below_a
    assert sorted(books.store.roots()) == ["A", "a", "a-b", "a.c", "a0", "b"]
    costs = {row.budget: row.tally.cost for row in rows(books, "a", by=(), depth=1)}
    assert costs == {"a": 6, "a/B": 1, "a/a": 2, "a/a-b": 1, "a/a0": 1, "a/~": 1}
    ranking = books.ranking("a", "all", 2)
    assert (ranking.total.cost, ranking.is_flat) == (6, False)
    assert ([key for key, _ in ranking.dearest], ranking.children) == (["a/a", "a/B"], 5)
    assert [entry.budgets[-1] for entry in books.journal("a")] == sorted(spenders[:6])
    books.forget("a", "a/a")
    assert [entry.budgets[-1] for entry in books.journal("a")] == ["a/B", "a/a-b", "a/a0", "a/~"]


def test_the_longest_names_are_kept_whole_and_apart(url):
    generator = random.Random(0)

    def long_name():
        """Random, so that a database cannot compress it."""
        return "".join(chr(generator.randrange(0x10000, 0x20000)) for _ in range(255))

    root = parent = CostTracker(name=long_name(), store=url)
    for _ in range(14):
        parent = parent.child(long_name())
    start = long_name()
    ann, bob = parent.child(start + "a", max_cost=9), parent.child(start + "b")
    ann.charge(1, step=start + "\0")
    ann.charge(2, step=start + "\\")
    bob.charge(4)
    ann.credit(1, id="ticket")
    bob.override_cap(5)
    assert (ann.remaining, bob.remaining, root.total_cost) == (7, 1, 7)
    assert sorted(row["cost"] for row in ann.report(by="step").to_dicts()) == [1, 2]
    ann.forget()
    assert (ann.total_cost, bob.total_cost) == (0, 4)
