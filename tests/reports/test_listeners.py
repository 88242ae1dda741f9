import contextlib
import dataclasses
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from decimal import Decimal

import openai
import pytest

from executionkit_integrations import (
    BudgetExceededError,
    CallRecord,
    CostTracker,
    CostWarning,
    Rates,
    Usage,
)
from tests.loopback import Reply, langchain_models
from tests.reports.alert_worker import charge_and_count_alerts
from tests.reports.calls import handler_for, spend


@pytest.fixture(autouse=True)
def _no_earlier_trackers(request):
    """Tests share one Redis, where an earlier test's tracker could take an alert for itself."""
    if "redis" in request.node.name:
        gc.collect()


def alerted(tracker, fraction=0.8):
    fired = []
    tracker.alert(fraction, lambda status: fired.append(status.total_cost))
    return fired


def test_an_alert_fires_once_in_each_period(store_url, set_clock):
    tracker = CostTracker(max_cost=10, per="day", store=store_url)
    half, most = alerted(tracker, 0.5), alerted(tracker, 0.8)
    for amount in ("4.999999999999", "1e-12", 3, 1):
        tracker.charge(amount)
    assert (half, most) == ([5], [8])
    set_clock("2031-03-13T00:00Z")
    tracker.charge(9)
    assert (half, most) == ([5, 9], [8, 9])


def test_an_alert_hears_children_and_fires_before_the_cap_raises(store_url):
    tracker = CostTracker(max_cost=1, store=store_url)
    fired = alerted(tracker, 1)
    with pytest.raises(BudgetExceededError):
        tracker.child("user").child().charge(2)
    assert fired == [2]


def test_an_alert_fires_again_after_a_reset(store_url):
    tracker = CostTracker(max_cost=10, store=store_url)
    fired = alerted(tracker)
    tracker.charge(8)
    tracker.reset()
    tracker.charge(9)
    assert fired == [8, 9]


def test_a_reset_renews_the_alerts_of_children_and_of_namesakes(store_url):
    company = CostTracker(store=store_url)
    user = company.child("ann", max_cost=10)
    fired = alerted(user)
    for resetter in (company, company.child("ann"), user):
        user.charge(8)
        resetter.reset()
    assert fired == [8, 8, 8]


def test_an_alert_fires_once_for_budgets_made_on_each_request(store_url):
    company = CostTracker(store=store_url)

    def request(_):
        user = company.child("alice", max_cost=100, per="day")
        fired = alerted(user, 0.1)
        user.charge(1)
        return fired

    with ThreadPoolExecutor(8) as pool:
        assert sum(map(len, list(pool.map(request, range(32))))) == 1


def test_an_alert_fires_in_only_one_process(shared_url):
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        assert sorted(pool.map(charge_and_count_alerts, [shared_url] * 3)) == [0, 0, 1]
    assert charge_and_count_alerts(shared_url) == 0


def test_ending_one_subscription_leaves_another_of_the_same_callback():
    tracker = CostTracker()
    records = []
    end_first, end_second = tracker.subscribe(records.append), tracker.subscribe(records.append)
    for end in (end_first, end_first, end_second):
        tracker.charge(1)
        end()
    tracker.charge(1)
    assert len(records) == 3


def test_a_subscriber_gets_a_frozen_record_with_no_prompt(provider):
    tracker = CostTracker()
    records = []
    unsubscribe = tracker.subscribe(records.append)
    rates = {"m": Rates(input=0, output=0.001)}
    handler = handler_for(tracker.child("user").child(), rates=rates)
    chat = langchain_models.openai_chat(provider, model="m")
    provider.script(Reply(input_tokens=10, output_tokens=100, model="m-2031-01-01"))
    chat.invoke("a secret", {"callbacks": [handler], "run_name": "plan", "tags": ["x"]})
    in_doubt = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3, "odd_tokens": 1}
    with pytest.warns(CostWarning):
        spend(provider, handler, stated_usage=in_doubt)
    tracker.charge(3, step="search")
    with pytest.raises(openai.BadRequestError):
        spend(provider, handler, status=400)
    unsubscribe()
    spend(provider, handler)
    assert records == [
        CallRecord(
            "m-2031-01-01", "m", "plan", ("x",), Usage(10, 100, llm_calls=1), Decimal("0.1"), False
        ),
        CallRecord("m", "m", "", (), Usage(1, 2, llm_calls=1), Decimal("0.002"), True),
        CallRecord("", None, "search", (), Usage(), Decimal(3), False),
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        records[0].cost = 0


def test_a_subscriber_hears_a_call_once_and_not_its_siblings_calls(provider):
    company = CostTracker()
    alice = company.child("alice")
    in_company, in_alice = [], []
    company.subscribe(in_company.append)
    alice.subscribe(in_alice.append)
    spend(provider, handler_for(company), handler_for(company.child("alice")), handler_for(alice))
    spend(provider, handler_for(company.child("bob")))
    assert (len(in_company), len(in_alice)) == (2, 1)


def test_a_callback_can_read_the_tracker(provider, store_url):
    tracker = CostTracker(max_cost=1, store=store_url)
    seen = []
    tracker.subscribe(lambda _: seen.append(tracker.total_cost))
    tracker.alert(0.1, lambda _: seen.append(tracker.report().total))
    spend(provider, handler_for(tracker))
    assert seen == [Decimal("0.1"), 0.1]


def test_a_failing_callback_is_logged_and_breaks_nothing(provider, caplog):
    tracker = CostTracker(max_cost=1)
    tracker.subscribe(lambda _: 1 / 0)
    tracker.alert(0.1, lambda _: 1 / 0)
    records, fired = [], alerted(tracker, 0.1)
    tracker.subscribe(records.append)
    spend(provider, handler_for(tracker))  # It raises nothing.
    assert (tracker.total_cost, tracker.reserved, len(records), fired) == (0.1, 0, 1, [0.1])
    assert [entry.exc_info[0] for entry in caplog.records] == [ZeroDivisionError] * 2


async def test_listeners_hear_a_charge_from_async_code(store_url):
    tracker = CostTracker(max_cost=1, store=store_url)
    records, fired = [], alerted(tracker)
    tracker.subscribe(records.append)
    with contextlib.suppress(BudgetExceededError):
        await tracker.acharge(1)
    assert (len(records), fired) == (1, [1])


def test_bad_listeners_are_refused():
    with pytest.raises(ValueError, match="An alert needs a cap"):
        CostTracker().alert(0.8, print)
    with pytest.raises(ValueError, match="fraction must be above 0 and at most 1"):
        CostTracker(max_cost=1).alert(80, print)
    for callback in (None, "print"):
        with pytest.raises(TypeError, match="callback must be a plain function"):
            CostTracker().subscribe(callback)
