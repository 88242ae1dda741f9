"""What calls, errors and alerts make of overrides, credits and several spent caps."""

import asyncio
import math

import pytest

from executionkit_integrations import BudgetExceededError, CostTracker, Rates
from executionkit_integrations.langchain import LangChainCostHandler
from tests.core.clients import RATES, LangChain, billed, frameworks
from tests.loopback import Reply


@pytest.fixture(autouse=True)
def replies_of_100_tokens(provider):
    provider.reply = Reply(output_tokens=100)


def refusal(provider, tracker, framework=LangChain, **options):
    """The error that ends a loop of calls."""
    handler = framework.Handler(tracker, **RATES, **{"stop": "next_call"} | options)
    with pytest.raises(BudgetExceededError) as caught, handler:  # noqa: PT012
        for _ in range(20):
            framework(provider).ask()
    return caught.value


@frameworks
@pytest.mark.parametrize("stop", ["at_limit", "next_call", "before_limit"])
def test_the_cap_in_force_is_the_override_plus_credits(provider, framework, store_url, stop):
    user = CostTracker(name="acme", store=store_url).child("ann", max_cost=50)
    user.override_cap(0.2)
    user.credit(0.1)
    assert (user.max_cost, user.status().max_cost, user.remaining) == (50, 0.3, 0.3)
    error = refusal(provider, user, framework, stop=stop)
    assert (error.max_cost, error.spent, billed(provider)) == (0.3, 0.3, 0.3)
    assert "override_cap" in str(error)
    assert "of 0.30 (100%)" in str(user)


def test_an_override_caps_a_budget_whose_code_sets_no_cap(provider, store_url):
    company = CostTracker(name="acme", store=store_url)
    company.credit(0.1)
    assert company.child("ann").remaining is None
    company.override_cap(0.1)
    assert refusal(provider, company.child("ann").child()).budget == "acme"
    assert billed(provider) == 0.2


def test_before_limit_sets_a_limit_under_a_cap_that_only_the_store_knows(provider, store_url):
    tracker = CostTracker(name="acme", store=store_url)
    client = LangChain(provider, max_tokens=None)
    with LangChainCostHandler(tracker, **RATES, stop="before_limit"):
        client.ask()
        tracker.override_cap(100)
        client.ask()
    assert [request.limit for request in provider.requests] == [None, 4096]


def test_no_credit_or_override_lifts_a_handlers_own_ceiling(provider):
    tracker = CostTracker(name="acme")
    tracker.override_cap(5)
    tracker.credit(5)
    assert refusal(provider, tracker, max_cost=0.2).max_cost == billed(provider) == 0.2


@pytest.mark.parametrize("amount", [-1, math.nan, math.inf, "five"])
def test_a_bad_amount_changes_nothing(store_url, amount):
    tracker = CostTracker(name="acme", max_cost=1, store=store_url)
    for method in (tracker.credit, tracker.override_cap):
        with pytest.raises(ValueError, match="amount must be"):
            method(amount)
    assert tracker.status().max_cost == 1


def test_a_budget_with_no_name_cannot_be_changed_in_the_store(store_url):
    run = CostTracker(name="acme", store=store_url).child(max_cost=1)
    for change in (lambda: run.credit(1), lambda: asyncio.run(run.aoverride_cap(2)), run.forget):
        with pytest.raises(ValueError, match="needs a budget with a name"):
            change()
    assert run.status().max_cost == 1


@pytest.mark.parametrize("stop", ["at_limit", "next_call", "before_limit"])
@pytest.mark.parametrize("user_name", ["ann", None])
def test_resets_at_is_when_every_spent_cap_has_renewed(provider, store_url, stop, user_name):
    company = CostTracker(name="acme", max_cost=0.2, per="month", store=store_url)
    user = company.child(user_name, max_cost=0.2, per="hour")
    assert refusal(provider, user, stop=stop).resets_at == company.status().resets_at
    company.max_cost = 10
    assert refusal(provider, user, stop=stop).resets_at == user.status().resets_at


def test_resets_at_is_none_where_no_renewal_would_help(provider, store_url):
    company = CostTracker(name="acme", max_cost=0.1, store=store_url)
    assert refusal(provider, company.child("ann", max_cost=0.1, per="day")).resets_at is None
    blocked = CostTracker(name="other", max_cost=5, per="day", store=store_url)
    blocked.override_cap(0)
    assert refusal(provider, blocked).resets_at is None


@pytest.mark.parametrize("raise_cap", ["credit", "override_cap", "max_cost"])
def test_an_alert_fires_again_once_a_higher_cap_puts_the_budget_under_its_mark(
    store_url, raise_cap
):
    company, fired, caps = CostTracker(name="acme", store=store_url), [], [10]

    def user():  # Made on each request, so that only the store remembers.
        tracker = company.child("ann", max_cost=caps[-1] if raise_cap == "max_cost" else 10)
        tracker.alert(0.5, lambda status: fired.append((status.total_cost, status.max_cost)))
        return tracker

    def set_cap(cap):
        if raise_cap != "max_cost":
            getattr(user(), raise_cap)(cap - caps[-1] if raise_cap == "credit" else cap)
        caps.append(cap)

    user().charge(6)
    set_cap(11)  # The mark is 5.5, so the budget is still over it.
    user().charge(1)
    set_cap(20)
    for amount in (1, 3, 1):
        user().charge(amount)
    assert fired == [(6, 10), (11, 20)]


@frameworks
@pytest.mark.parametrize("stop", ["at_limit", "next_call", "before_limit"])
def test_a_free_model_is_neither_refused_nor_cut_at_a_spent_cap(provider, framework, stop):
    rates = {"gpt-4o": Rates(input=0, output=0)}
    with framework.Handler(rates=rates, max_cost=0, stop=stop) as handler:
        framework(provider, max_tokens=None).ask()
        list(framework(provider, **framework.STREAM_USAGE).stream())
    assert handler.tracker.usage.output_tokens == provider.bill.output_tokens == 200


@frameworks
def test_a_vouched_for_tokenizer_lets_a_long_prompt_through(provider, framework):
    prompt = "word " * 40_000
    options = {"input_rate": 3e-6, "output_rate": 15e-6, "max_cost": 0.5, "stop": "before_limit"}
    refused = pytest.raises(BudgetExceededError, match="tokenizer= and tokenizer_margin=")
    with refused, framework.Handler(**options, tokenizer=str.split):
        framework(provider).ask(prompt)
    with (
        pytest.raises(BudgetExceededError),
        framework.Handler(**options, tokenizer=str.split, tokenizer_margin=4),
    ):
        framework(provider).ask(prompt)
    with framework.Handler(**options, tokenizer=str.split, tokenizer_margin=0.3) as handler:
        framework(provider).ask(prompt)
    assert handler.tracker.total_cost == provider.cost(input=3e-6, output=15e-6) > 0.15


@frameworks
def test_a_margin_needs_a_tokenizer_and_a_sound_value(framework):
    with pytest.raises(ValueError, match="Give tokenizer= too"):
        framework.Handler(**RATES, tokenizer_margin=0.1)
    with pytest.raises(ValueError, match="tokenizer_margin must be finite and not negative"):
        framework.Handler(**RATES, tokenizer=str.split, tokenizer_margin=-0.1)
    with pytest.raises(ValueError, match="watch must be one of 'calls', 'all', 'off'"):
        framework.Handler(**RATES, watch=True)


@frameworks
@pytest.mark.parametrize("stop", ["at_limit", "next_call", "before_limit"])
def test_a_name_is_free_only_while_no_paid_model_answers_for_it(provider, framework, stop):
    rates = {"gpt-4o": Rates(input=0, output=0), "o3": Rates(input=0, output=0.001)}
    handler = framework.Handler(rates=rates, max_cost=0.2, stop=stop)
    provider.reply = Reply(output_tokens=100, model="o3")
    with pytest.raises(BudgetExceededError), handler:  # noqa: PT012
        for _ in range(10):
            framework(provider).ask()
    assert handler.tracker.total_cost == billed(provider) == 0.2

    provider.reply = Reply(output_tokens=100)
    for cap in (1, 0):
        handler.max_cost = cap
        with handler:
            framework(provider).ask()


@pytest.mark.parametrize(("cap", "stop"), [(0.0005, "before_limit"), (0, "next_call")])
def test_resets_at_is_none_for_a_call_that_no_period_has_room_for(provider, cap, stop):
    tracker = CostTracker(name="acme", max_cost=cap, per="day")
    tracker.credit(0.1)
    error = refusal(provider, tracker, stop=stop)
    assert (error.resets_at, "renews" in str(error), billed(provider)) == (None, False, 0.1)
