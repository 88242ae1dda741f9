import asyncio
import copy
import pickle
import time
from types import SimpleNamespace

import pytest

from executionkit_integrations import (
    BudgetBusyError,
    BudgetExceededError,
    CostTracker,
    CostWarning,
    UnknownModelError,
)
from executionkit_integrations._values.errors import recast
from executionkit_integrations.stores import _memory as _memory
from tests.core.calls import end, metered, new_call, spend, started


def test_the_tightest_cap_stops_the_call_and_is_named(store_url):
    company = CostTracker(name="acme", max_cost=1, store=store_url)
    user = company.child("ann", max_cost=0.2)
    request = user.child(max_cost=0.5)
    assert spend(metered(request)) is None
    assert (request.remaining, company.remaining) == (0.1, 0.9)
    error = spend(metered(request))
    assert (error.budget, error.max_cost, error.spent) == ("ann", 0.2, 0.2)
    assert str(error).startswith("Budget 'ann' (in 'acme') has spent 0.20 of max_cost=0.20.")


def test_a_charge_is_always_recorded_and_raises_at_the_cap(store_url):
    tracker = CostTracker(max_cost=1, store=store_url)
    tracker.child().charge(0.5, step="search")
    for total in (1, 1.5):
        with pytest.raises(BudgetExceededError):
            asyncio.run(tracker.acharge(0.5))
        assert asyncio.run(tracker.astatus()).total_cost == total
    assert tracker.usage.llm_calls == 0


def test_refusals_end_when_the_cap_rises_or_the_budget_is_reset():
    parent = CostTracker()
    handler = metered(parent.child("job", max_cost=0.1), stop="next_call")
    spend(handler)
    for let_go in (lambda: setattr(handler.tracker, "max_cost", 0.2), handler.tracker.reset):
        with pytest.raises(BudgetExceededError):
            started(handler)
        let_go()
        spend(handler)
    assert (handler.tracker.total_cost, parent.total_cost) == (0.1, 0.3)


def test_a_handlers_cap_is_a_ceiling_on_what_all_handlers_spent():
    tracker = CostTracker()
    spend(metered(tracker))
    with pytest.raises(BudgetExceededError):
        started(metered(tracker, max_cost=0.1))
    assert tracker.max_cost is None


def test_raising_a_ceiling_above_the_trackers_own_cap_says_which_to_raise():
    handler = metered(CostTracker(max_cost=1), max_cost=5)
    with pytest.warns(CostWarning, match=r"max_cost=1\.00 still holds.*handler\.tracker\.max_cost"):
        handler.max_cost = 6


def test_each_budget_is_charged_at_the_innermost_rates_that_lead_to_it():
    parent, elsewhere = CostTracker(), CostTracker()
    child = parent.child()
    dear = metered(parent, output_rate=0.005)
    spend(metered(elsewhere, output_rate=0.002), metered(child), dear)
    assert (elsewhere.total_cost, child.total_cost, parent.total_cost) == (0.2, 0.1, 0.5)


@pytest.mark.parametrize("stop", ["at_limit", "next_call", "before_limit"])
def test_a_cap_of_zero_refuses_all_but_a_free_model(stop):
    with pytest.raises(BudgetExceededError):
        started(metered(output_rate=1e-12, max_cost=0, stop=stop))
    with pytest.raises(BudgetExceededError):
        started(metered(rates=lambda model, usage: 0, max_cost=0, stop=stop))
    assert spend(metered(output_rate=0, max_cost=0, stop=stop), limit=None) is None


def test_a_call_with_no_limit_reserves_much_until_its_model_has_answered():
    reserved = []
    for length in (10, 5000, 10, 10):
        handler = metered()  # A new one each time, as lengths are remembered for the process.
        call = started(handler, limit=None)
        reserved.append(handler.tracker.reserved)
        end(call, length)
    assert reserved == [32.768, 4.096, 10, 10]


def test_before_limit_never_sends_an_assumed_limit_below_the_providers_minimum():
    call = started(metered(max_cost=20, stop="before_limit"), limit=None, lowest_limit=10_001)
    assert (call.is_lowered, call.output_limit) == (True, 10_001)
    with pytest.raises(BudgetExceededError):
        started(metered(max_cost=5, stop="before_limit"), limit=None, lowest_limit=10_001)


def test_a_silent_call_lapses_after_ten_minutes_and_a_late_end_corrects_it(monkeypatch):
    handler = metered(max_cost=10)
    call = started(handler, limit=1000)
    later = time.monotonic() + 601
    monkeypatch.setattr(_memory, "time", SimpleNamespace(monotonic=lambda: later))
    status = handler.tracker.status()
    assert (status.total_cost, status.estimated_part, status.reserved) == (0.256, 0.256, 0)
    end(call, 7)
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.007, 0)


def test_an_error_that_shows_nothing_is_not_zero_in_silence():
    handler = metered()
    with pytest.warns(CostWarning, match="KeyError.*counted as 0") as caught:
        started(handler).fail(KeyError("a secret prompt"))
    assert "secret" not in str(caught[0].message)


def test_an_error_pickles_without_its_reply_and_copies_with_its_type():
    error = recast(spend(metered(max_cost=0.1)), RuntimeError)
    error.response = lambda: "does not pickle"
    again = pickle.loads(pickle.dumps(error))
    assert type(again) is BudgetExceededError
    assert (str(again), again.spent, again.response) == (str(error), 0.1, None)
    assert isinstance(copy.copy(error), RuntimeError)


async def hold_everything(handler, **request):
    call = new_call(handler, limit=1000, **request)
    await asyncio.create_task(call.astart())
    return call


async def test_waiters_start_in_order_of_arrival_and_a_cancelled_one_leaves_nothing():
    handler = metered(max_cost=1)
    holder = await hold_everything(handler)
    order = []

    async def wait_then_run(number):
        call = new_call(handler, limit=1000)
        await call.astart()
        order.append(number)
        await asyncio.sleep(0)
        end(call, 1)

    tasks = [asyncio.create_task(wait_then_run(number)) for number in range(200)]
    await asyncio.sleep(0)
    for number in (0, 50):
        tasks[number].cancel()
    holder.release()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert order == [number for number in range(200) if number not in (0, 50)]
    assert (handler.tracker.total_cost, handler.tracker.reserved) == (0.198, 0)


async def test_a_wait_that_runs_out_names_the_calls_that_hold_the_money():
    handler = metered(max_cost=1, max_wait=0.01)
    _holder = await hold_everything(handler, model="slow", step="research")
    with pytest.raises(BudgetBusyError, match=r"1 call to 'slow' in step 'research' \(1.00\)"):
        await new_call(handler).astart()


async def test_a_waiter_starts_when_the_cap_rises():
    handler = metered(max_cost=1)
    _holder, call = await hold_everything(handler), new_call(handler)
    waiter = asyncio.create_task(call.astart())
    await asyncio.sleep(0)
    assert not waiter.done()
    handler.max_cost = 2
    await waiter
    assert handler.tracker.reserved == 1.1


def test_before_limit_refuses_embeddings_that_an_inner_handler_would_leave_unpriced():
    outer = metered(max_cost=1, stop="before_limit", embedding_rate=1e-6)
    with pytest.raises(UnknownModelError, match="embedding_rate"):
        started(outer, metered(outer.tracker.child()), embedding=True, is_remote=True)
    # That one pays only its own budget.
    assert started(outer, metered(), embedding=True, is_remote=True).held


def test_a_reranker_with_no_rate_is_told_which_rate_it_needs():
    handler = metered(embedding_rate=1e-6, max_cost=1, stop="before_limit")
    with pytest.raises(UnknownModelError, match="per_search="):
        started(handler, model="rerank-v3.5", embedding=True, is_remote=True, limit=None)
