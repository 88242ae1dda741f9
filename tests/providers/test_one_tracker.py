"""Both frameworks at once on one tracker: ours, or ExecutionKit's."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import executionkit
import pytest

from executionkit_integrations import BudgetExceededError, CostTracker
from tests.loopback import Reply
from tests.providers.drivers import LangChain, LlamaIndex

RATES = {LangChain: (1e-5, 5e-5), LlamaIndex: (2e-5, 1e-4)}
DEAREST_CALL = 0.004


def call_in_both(provider, tracker, **options):
    provider.reply = Reply(input_tokens=100, output_tokens=20)
    handlers = {
        framework: framework.handler(tracker, input_rate=rates[0], output_rate=rates[1], **options)
        for framework, rates in RATES.items()
    }
    models = {
        LangChain: LangChain.models.openai_chat(provider, model="gpt-4o", max_tokens=20),
        LlamaIndex: LlamaIndex.models.openai_chat(provider, model="gpt-4.1", max_tokens=20),
    }

    def call(framework):
        with suppress(BudgetExceededError), handlers[framework]:
            framework.call(models[framework])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, [LangChain, LlamaIndex] * 32))
    costs = [
        provider.bill.where(model=model).cost(input=rates[0], output=rates[1])
        for model, rates in zip(("gpt-4o", "gpt-4.1"), RATES.values(), strict=True)
    ]
    assert all(costs)
    return handlers, float(sum(Decimal(str(cost)) for cost in costs))


def test_each_handler_charges_its_own_rates_under_one_cap(provider):
    tracker = CostTracker(max_cost=0.1)
    _, bill = call_in_both(provider, tracker)
    assert 0.1 <= tracker.total_cost == bill < 0.1 + DEAREST_CALL


@pytest.mark.parametrize("max_cost", [None, 0.1])
def test_executionkits_tracker_is_fed_every_token(provider, max_cost):
    theirs = executionkit.CostTracker()
    handlers, bill = call_in_both(provider, theirs, max_cost=max_cost)
    billed = provider.bill
    counts = (billed.input_tokens, billed.output_tokens, len(billed))
    assert theirs.to_usage() == executionkit.TokenUsage(*counts)
    assert handlers[LangChain].tracker is handlers[LlamaIndex].tracker
    assert handlers[LangChain].tracker.total_cost == bill
    assert bill < 0.1 + DEAREST_CALL if max_cost else len(billed) == 64
