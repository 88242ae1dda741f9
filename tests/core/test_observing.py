"""stop="never", `on_refusal`, and the fields of a record that an audit needs."""

import contextlib
import uuid
from datetime import UTC, datetime

import pytest
from langchain_core.tools import tool

from executionkit_integrations import (
    BudgetExceededError,
    CostTracker,
    CostWarning,
    Rates,
    StoreUnavailableError,
    UnknownModelError,
)
from executionkit_integrations.langchain import LangChainCostHandler
from tests.core.clients import RATES, LangChain, billed, frameworks
from tests.loopback import Reply
from tests.stores.outages import sqlite_locked

OTHER_MODEL = {"other": Rates(input=0, output=0.001)}


@pytest.fixture(autouse=True)
def replies_of_100_tokens(provider):
    provider.reply = Reply(output_tokens=100)


def refusals_of(tracker):
    heard = []
    tracker.on_refusal(heard.append)
    return heard


@tool
def search() -> str:
    """Search."""
    return "found"


@frameworks
def test_an_observer_counts_past_the_cap_and_tells_who_would_be_refused(
    provider, framework, store_url
):
    company = CostTracker(name="acme", store=store_url)
    heard, heard_by_bob = refusals_of(company), refusals_of(bob := company.child("bob"))
    with framework.Handler(company.child("ann", max_cost=0.2), **RATES, stop="never"):
        for _ in range(5):
            framework(provider).ask()
    assert company.total_cost == billed(provider) == 0.5
    assert [(error.budget, error.spent) for error in heard] == [("ann", n / 10) for n in (2, 3, 4)]
    assert "went on, under stop='never'" in str(heard[0])
    assert (heard_by_bob, bob.total_cost) == ([], 0)


def test_an_observer_cuts_no_stream_and_refuses_no_tool(provider):
    handler = LangChainCostHandler(**RATES, max_cost=0.05, stop="never")
    heard = refusals_of(handler.tracker)
    with handler:
        list(LangChain(provider, stream_usage=True).stream())
        assert search.invoke({}) == "found"
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.1, 0)
    assert ["'search' went on" in str(error) for error in heard] == [True]


@frameworks
def test_an_observer_counts_an_unknown_model_as_unpriced(provider, framework):
    handler = framework.Handler(rates=OTHER_MODEL, stop="never")
    heard = refusals_of(handler.tracker)
    with pytest.warns(CostWarning, match="has no price"), handler:
        framework(provider).ask()
    [row] = handler.tracker.report().to_dicts()
    assert (row["cost"], row["unpriced_tokens"]) == (0, provider.bill.total_tokens)
    assert [type(error) for error in heard] == [UnknownModelError]


def test_an_observer_goes_on_while_its_store_is_down(provider, tmp_path):
    tracker = CostTracker(store=f"sqlite:///{tmp_path}/spend.db", store_timeout=0.3)
    tracker.charge(0)
    heard = refusals_of(tracker)
    with sqlite_locked(tmp_path / "spend.db"), LangChainCostHandler(tracker, **RATES, stop="never"):
        LangChain(provider).ask()
        LangChain(provider).ask()
    assert [type(error) for error in heard] == [StoreUnavailableError] * 2
    assert (tracker.total_cost, tracker.reserved) == (0.2, 0)


@frameworks
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.filterwarnings("ignore:.*has no price")
def test_other_handlers_enforce_beside_an_observer_that_has_no_rate(provider, framework, order):
    tracker = CostTracker(max_cost=0.2)
    observer = framework.Handler(tracker.child("trial"), rates=OTHER_MODEL, stop="never")
    outer, inner = [framework.Handler(tracker, **RATES), observer][::order]
    with pytest.raises(BudgetExceededError), outer, inner:  # noqa: PT012
        for _ in range(5):
            framework(provider).ask()
    assert tracker.total_cost == billed(provider) == 0.2


@pytest.mark.parametrize("order", [1, -1])
def test_a_call_is_refused_in_an_outage_unless_every_tracker_allows_it(provider, tmp_path, order):
    trackers = [
        CostTracker(
            store=f"sqlite:///{tmp_path}/spend.db", store_timeout=0.3, on_store_error=choice
        )
        for choice in ("allow", "refuse")
    ]
    trackers[0].charge(0)
    outer, inner = [LangChainCostHandler(each, **RATES) for each in trackers][::order]
    with sqlite_locked(tmp_path / "spend.db"), pytest.raises(StoreUnavailableError), outer, inner:
        LangChain(provider).ask()
    assert not provider.requests


def test_on_refusal_hears_each_error_that_is_raised_until_it_is_ended(provider, store_url):
    company = CostTracker(name="acme", store=store_url)
    user, elsewhere = company.child("ann", max_cost=0.1), CostTracker()
    heard, raised, heard_elsewhere = [], [], refusals_of(elsewhere)
    unsubscribe = company.on_refusal(heard.append)
    steps = [LangChain(provider).ask] * 2 + [lambda: search.invoke({}), lambda: user.charge(1)]
    for step in steps:
        with LangChainCostHandler(elsewhere, **RATES), LangChainCostHandler(user, **RATES):
            with pytest.raises(BudgetExceededError) as caught:
                step()
            raised.append(str(caught.value))
    unsubscribe()
    with contextlib.suppress(BudgetExceededError):
        user.charge(1)
    assert ([str(error) for error in heard], heard_elsewhere) == (raised, [])


def test_a_record_says_which_call_it_was(provider, store_url):
    company = CostTracker(name="acme", store=store_url)
    run = company.child("a/b").child(max_cost=5)
    in_company, in_run = [], []
    company.subscribe(in_company.append)
    run.subscribe(in_run.append)
    run_id, before = uuid.uuid4(), datetime.now(UTC)
    config = {"callbacks": [LangChainCostHandler(run, **RATES)], "run_id": run_id}
    reply = LangChain(provider).model.invoke("Hi", config)
    run.charge(1)
    call, charge = in_company
    assert (call.run_id, call.response_id) == (str(run_id), reply.response_metadata["id"])
    assert (charge.run_id, charge.response_id) == (None, None)
    assert before <= call.time <= charge.time <= datetime.now(UTC)
    assert [record.id for record in in_run] == [call.id, charge.id] != [call.id] * 2
    paths = {record.budget for record in in_company + in_run}
    assert paths == {'acme/"a/b"'} <= {row["budget"] for row in company.report("budget").to_dicts()}


@pytest.mark.filterwarnings("ignore:The cost of a call.*is an estimate")
@pytest.mark.parametrize("caller", ["framework", "sdk"])
def test_on_refusal_hears_once_of_a_stream_that_is_cut(provider, store_url, caller):
    tracker = CostTracker(name="acme", max_cost=0.05, store=store_url)
    heard, client = refusals_of(tracker), LangChain(provider)
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    handler = LangChainCostHandler(tracker, **RATES)
    with pytest.raises(BudgetExceededError) as caught, handler, provider.hold(after_chunks=80):
        list(client.stream() if caller == "framework" else client.model.client.create(**request))
    assert [str(error) for error in heard] == [str(caught.value)]


@pytest.mark.filterwarnings("ignore:The cost of a call.*is an estimate")
def test_on_refusal_hears_of_a_cut_that_a_credit_came_too_late_for(provider, sqlite_url):
    tracker = CostTracker(name="acme", max_cost=0.05, store=sqlite_url)
    heard = refusals_of(tracker)
    with pytest.raises(BudgetExceededError), LangChainCostHandler(tracker, **RATES):  # noqa: PT012
        for _ in LangChain(provider).stream():
            tracker.credit(1, id="once")
    assert len(heard) == 1


def test_a_function_on_two_objects_of_one_budget_hears_each_refusal_once():
    company, heard = CostTracker(name="acme"), []
    users = [company.child("ann", max_cost=1) for _ in range(2)]
    for user in users:
        user.on_refusal(heard.append)
    with pytest.raises(BudgetExceededError) as caught:
        users[0].charge(1)
    assert heard == [caught.value]
