"""A free model is never refused for money, and an observer refuses nothing."""

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms.callbacks import llm_completion_callback
from llama_index.core.tools import QueryEngineTool

from executionkit_integrations import BudgetExceededError, Rates
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.llama_index.helpers import (
    METHODS,
    REPLY,
    City,
    Local,
    assert_exact,
    call,
    make_handler,
)
from tests.llama_index.test_errors import Ask, query_engine
from tests.loopback import Reply, ToolCall
from tests.loopback import llama_index_models as models

FREE = Rates(input=0, output=0)
RATES = {"gpt-4o": Rates(input=1e-5, output=5e-5), "gpt-4o-mini": FREE, "local": FREE}


@pytest.fixture
def free(provider):
    return models.openai_chat(provider, model="gpt-4o-mini")


@pytest.fixture(params=["at_limit", "next_call", "before_limit"])
def spent(request):
    return LlamaIndexCostHandler(rates=RATES, embedding_rate=0, max_cost=0, stop=request.param)


async def test_a_free_model_answers_at_the_cap(spent, provider, free):
    with spent:
        for method in METHODS:
            await call(free, method)
            await call(free.as_structured_llm(City), method.replace("stream_complete", "chat"))
        await query_engine(free).aquery("Where?")
    assert len(provider.requests) == 17
    assert {request.limit for request in provider.requests} == {None}


async def test_a_workflow_that_falls_back_to_a_free_model_ends_well(spent, provider, llm, free):
    async def ask():
        try:
            return await query_engine(llm).aquery("Where?")
        except BudgetExceededError:
            return await free.acomplete("Where?")

    provider.reply = Reply("Here", **REPLY)
    with spent:
        assert str(await Ask(ask).run()) == "Here"


def test_a_model_that_falls_back_to_a_free_one_ends_well(spent, provider, llm, free):
    class Falling(Local):
        @llm_completion_callback()
        def complete(self, prompt, formatted=False, **kwargs):
            try:
                return llm.complete(prompt)
            except BudgetExceededError:
                return free.complete(prompt)

    with spent:
        Falling().complete("Hello")
    assert [request["model"] for request in provider.requests] == ["gpt-4o-mini"]


async def test_a_free_agent_does_not_hide_that_its_paid_tool_was_refused(
    spent, provider, llm, free
):
    provider.script(Reply(tool_calls=[ToolCall()], **REPLY))
    tool = QueryEngineTool.from_defaults(query_engine(llm))
    with pytest.raises(BudgetExceededError), spent:
        await FunctionAgent(tools=[tool], llm=free).run("Go")
    assert len(provider.requests) == 2


async def test_an_observer_counts_and_stops_nothing(provider, llm):
    with make_handler(max_cost=0, stop="never") as handler:
        for method in METHODS:
            await call(llm, method)
        await llm.as_structured_llm(City).acomplete("Hello")
        await models.openai_embeddings(provider).aget_text_embedding("Hello")
    assert_exact(handler, provider, calls=10)
