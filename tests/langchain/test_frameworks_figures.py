"""What LangChain says of a request and its reply, with the watcher on and off."""

import uuid

import pytest
from langchain_core.messages import AIMessage

from executionkit_integrations import BudgetExceededError, Rates
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler
from tests.loopback import langchain_models

from .helpers import (
    QUESTION,
    make_agent,
    make_handler,
    reply,
    run,
    totals,
    using,
)

on_and_off = pytest.mark.parametrize("watch", ["calls", "off"])


@on_and_off
@pytest.mark.parametrize("mode", ["invoke", "stream"])
def test_counts_that_are_sent_as_text(provider, model, watch, mode):
    provider.reply = reply(stated_usage={"prompt_tokens": "100", "completion_tokens": "20"})
    handler = make_handler(watch=watch)
    run(mode, model, "Hi", using(handler))
    assert (handler.tracker.usage.output_tokens, totals(handler)) == (20, (0.1, 0, 0))


@on_and_off
@pytest.mark.parametrize("mode", ["invoke", "stream"])
def test_a_record_has_the_runs_id_and_never_one_that_langchain_made_up(model, watch, mode):
    handler, records = make_handler(watch=watch), []
    handler.tracker.subscribe(records.append)
    run_id = uuid.uuid4()
    run(mode, model, "Hi", using(handler) | {"run_id": run_id})
    [record] = records
    assert record.run_id == str(run_id)
    may_be_lost = (watch, mode) == ("off", "stream")
    assert record.response_id.startswith("chatcmpl") if record.response_id else may_be_lost


def test_earlier_invalid_tool_calls_are_reserved_for(provider, model):
    broken = {"id": "1", "name": "ping", "args": "x" * 100_000, "error": None}
    handler = make_handler(max_cost=0.5, stop="before_limit", watch="off")
    with pytest.raises(BudgetExceededError, match="could cost"):
        model.invoke([AIMessage("", invalid_tool_calls=[broken])], using(handler))
    assert not provider.requests


@pytest.mark.parametrize("name", ["thinking", "reasoning_config"])
def test_bedrocks_limit_is_never_lowered_below_its_thinking_budget(provider, name):
    fields = {name: {"type": "enabled", "budget_tokens": 2000}}
    model = langchain_models.bedrock(
        provider, max_tokens=4000, additional_model_request_fields=fields
    )
    handler = make_handler(max_cost=6, stop="before_limit")
    agent = make_agent(model, BudgetMiddleware(handler), tools=[])
    with pytest.raises(BudgetExceededError, match="could cost"):
        agent.invoke(QUESTION)
    handler.max_cost = 12
    agent.invoke(QUESTION)
    assert [2000 < request.limit < 4000 for request in provider.requests] == [True]


@on_and_off
def test_an_azure_deployment_is_not_taken_for_another_model(provider, watch):
    provider.reply = reply(model="gpt-4o-2024-08-06")
    handler = LangChainCostHandler(
        rates={"my-deployment": Rates(input=0.01, output=0)}, watch=watch
    )
    langchain_models.azure(provider).invoke("Hi", using(handler))
    assert totals(handler) == (1, 0, 0)
