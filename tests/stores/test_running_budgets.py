"""Overrides, credits and forgetting, as a support tool in another process would use them."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest

from executionkit_integrations import BudgetExceededError, CostTracker
from tests.stores.books import ENDED, books_at, reserve, settle
from tests.stores.calls import CALLERS, COST, REPLY, LangChainCaller, billed
from tests.stores.helpers import in_processes, on_stores


@pytest.fixture(autouse=True)
def _one_price(provider):
    provider.reply = REPLY


def company_at(url, **options):
    return CostTracker(name="acme", store=url, **options)


def elsewhere(url, name, change):
    """Change a user's budget from a process that knows neither her cap nor her period."""
    in_processes(1, lambda _: change(company_at(url).child(name)))


def calls_until_refused(client):
    for count in range(20):
        try:
            client.ask()
        except BudgetExceededError as error:
            return count, error.max_cost
    pytest.fail("No call was refused.")


@pytest.mark.parametrize(
    ("shared_url", "caller"),
    [("sqlite", CALLERS[0]), ("postgres", CALLERS[1]), ("redis", CALLERS[0])],
    indirect=["shared_url"],
)
def test_a_change_in_another_process_holds_from_the_next_call(provider, shared_url, caller):
    ann = company_at(shared_url).child("ann", max_cost=COST, per="day")
    client = caller(provider, ann, stop="next_call")
    assert calls_until_refused(client) == (1, 0.1)

    elsewhere(shared_url, "ann", lambda user: user.credit(0.2))
    assert calls_until_refused(client) == (2, 0.3)
    elsewhere(shared_url, "ann", lambda user: user.override_cap(0.2))
    assert calls_until_refused(client) == (1, 0.4)
    elsewhere(shared_url, "ann", lambda user: (user.override_cap(0), user.credit(0.3)))
    assert calls_until_refused(client) == (0, 0)
    elsewhere(shared_url, "ann", lambda user: user.override_cap(None))
    assert calls_until_refused(client) == (2, 0.6)
    assert (ann.max_cost, ann.total_cost) == (COST, billed(provider))


@on_stores("memory", "sqlite", fixture="store_url")
def test_an_override_caps_a_budget_that_has_no_cap_in_the_code(provider, store_url):
    company = company_at(store_url)
    company.child("bob").override_cap(0)
    client = LangChainCaller(provider, company.child("bob").child("chat"))
    assert calls_until_refused(client) == (0, 0)


def test_processes_that_send_one_payment_together_credit_it_once(shared_url):
    def pay(_):
        for name in ("ann", "bob"):
            company_at(shared_url).child(name).credit(5, id="payment 1")
        company_at(shared_url).child("ann").credit(1)

    in_processes(4, pay)  # What they stored outlives them.
    company = company_at(shared_url, max_cost=100)
    assert [company.child(name, max_cost=0).remaining for name in ("ann", "bob")] == [9, 5]
    assert (company.remaining, company.child("ann").status().max_cost) == (100, None)


def test_overrides_credits_and_their_ids_survive_a_restart_of_redis(server):
    ann = company_at(server.url).child("ann", max_cost=1)
    ann.override_cap(2)
    ann.credit(5, id="payment")
    server.kill()
    server.start()
    ann.credit(5, id="payment")
    assert ann.remaining == 7


def test_the_period_of_the_enforcing_tracker_decides_when_a_credit_ends(store_url, monkeypatch):
    company = company_at(store_url)

    def remaining_at(moment):
        now = datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()
        monkeypatch.setattr("time.time", lambda: now)
        pers = ("hour", "day", "week", "month", None)
        return [company.child("ann", max_cost=0, per=per).remaining for per in pers]

    remaining_at("2025-03-12T09:00")
    company.child("ann").credit(5, id="ticket")
    assert remaining_at("2025-03-12T09:59") == [5, 5, 5, 5, 5]
    assert remaining_at("2025-03-13T09:00") == [0, 0, 5, 5, 5]
    assert remaining_at("2026-09-01T09:00") == [0, 0, 0, 0, 5]
    company.charge(1)  # This drops what has expired.
    company.child("ann").credit(5, id="ticket")
    assert remaining_at("2026-09-01T09:00") == [0, 0, 0, 0, 5]


def test_a_reset_clears_the_periods_credits_but_not_their_ids_or_the_override(store_url):
    company = company_at(store_url, per="day")
    ann = company.child("ann", max_cost=1, per="day")
    ann.override_cap(2)
    ann.credit(5, id="ticket")
    company.reset()
    ann.credit(5, id="ticket")
    assert ann.remaining == 2


@on_stores("redis")
async def test_a_credit_from_another_process_wakes_a_call_that_waits(provider, shared_url):
    ann = company_at(shared_url).child("ann", max_cost=1e-6)  # Less than one reservation.
    client = LangChainCaller(provider, ann, stop="next_call")
    with provider.hold():
        first = asyncio.ensure_future(client.aask())
        await asyncio.to_thread(provider.wait_for_held, 1)
        second = asyncio.ensure_future(client.aask())
        await asyncio.sleep(0.1)
        assert len(provider.requests) == 1
        await asyncio.to_thread(elsewhere, shared_url, "ann", lambda user: user.credit(5))
        await asyncio.to_thread(provider.wait_for_held, 2)
    assert [await first, await second] == [REPLY.text] * 2


def test_a_forgotten_budget_starts_afresh_and_its_spend_is_its_parents(store_url):
    company, alerts = company_at(store_url), []
    ann = company.child("ann", max_cost=4)
    ann.alert(0.25, alerts.append)
    ann.override_cap(3)
    ann.credit(1, id="ticket")
    ann.child("chat").charge(2)
    company.child("anna").charge(1)

    company.child("ann").forget()
    assert (ann.remaining, ann.child("chat").total_cost, company.total_cost) == (4, 0, 3)
    costs = {row["budget"]: row["cost"] for row in company.report(by="budget").to_dicts()}
    assert costs == {"acme": 2, "acme/anna": 1}
    ann.credit(1, id="ticket")
    ann.charge(2)
    assert (ann.remaining, len(alerts)) == (3, 2)


def test_a_call_that_is_open_while_its_budget_is_forgotten_still_counts(provider, store_url):
    company = company_at(store_url)
    ann = company.child("ann", max_cost=5)
    ann.charge(1)
    with ThreadPoolExecutor(1) as pool, provider.hold():
        pool.submit(LangChainCaller(provider, ann).ask)
        provider.wait_for_held(1)
        ann.forget()
    assert (ann.total_cost, company.total_cost) == (COST, 1 + COST)
    assert ann.reserved == company.reserved == 0


@pytest.fixture
def stored_text(shared_url, request):
    """Gives every key and value that the store holds, as one text."""

    def of_sqlite():
        with closing(sqlite3.connect(shared_url.removeprefix("sqlite:///"))) as db:
            return "\n".join(db.iterdump())

    def of_redis():
        with request.getfixturevalue("shared_redis").client() as client:
            readers = {
                b"string": client.get,
                b"hash": client.hgetall,
                b"set": client.smembers,
                b"zset": lambda key: client.zrange(key, 0, -1),
                b"list": lambda key: client.lrange(key, 0, -1),
            }
            return repr([(key, readers[client.type(key)](key)) for key in client.scan_iter()])

    def of_postgres():
        server = request.getfixturevalue("shared_postgres")
        database = request.getfixturevalue("postgres_database")
        tables = server.run("SELECT relid::regclass::text FROM pg_stat_user_tables", database)
        return repr([server.run(f"SELECT * FROM {table}", database) for (table,) in tables])

    scheme = shared_url.partition(":")[0]
    return {"sqlite": of_sqlite, "redis": of_redis, "postgresql": of_postgres}[scheme]


def test_no_forgotten_name_stays_in_the_store(shared_url, stored_text):
    company = company_at(shared_url)
    user = company.child("zebedee", max_cost=4, per="hour")
    user.alert(0.1, lambda _: None)
    user.override_cap(3)
    user.credit(1, id="ticket")
    user.child("diary").charge(2, step="writing")
    books = books_at(shared_url)
    reserve(books, "of a dead worker", "acme/zebedee/diary", 10**12, expected=10**12, lease=ENDED)
    assert "zebedee" in stored_text()

    user.forget()
    assert "zebedee" not in stored_text()
    assert "diary" not in stored_text()
    assert company.total_cost == 3
    assert settle(books, "of a dead worker", "acme", None) == 2 * 10**12

    company.forget()
    assert "acme" not in stored_text()
    assert "writing" not in stored_text()
    company.charge(1)
    assert company.total_cost == 1


def test_a_reset_erases_a_prepaid_childs_credit_with_its_spend(store_url):
    company = CostTracker(name="acme", store=store_url, per="month")
    prepaid = company.child("ann", max_cost=0)
    prepaid.credit(5)
    prepaid.charge(4)
    company.reset()
    assert (prepaid.total_cost, prepaid.remaining) == (0, 0)


def test_a_script_with_no_cap_leaves_the_workers_cap_on_record(shared_url):
    CostTracker(name="acme", store=shared_url, max_cost=5, timezone="Europe/Paris").charge(1)
    script = CostTracker(name="acme", store=shared_url, timezone="Europe/Paris")
    script.charge(1)
    assert dict(books_at(shared_url).budgets())["acme"].max_cost == 5 * 10**12
    script.max_cost = None
    assert dict(books_at(shared_url).budgets())["acme"].max_cost is None
