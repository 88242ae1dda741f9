"""Agents whose tools call an SDK directly, and the frameworks' less usual ways to call."""

import asyncio

import pytest
from langchain.agents import create_agent
from llama_index.core import PromptTemplate
from llama_index.core.agent.workflow import FunctionAgent
from pydantic import BaseModel

from executionkit_integrations import BudgetError, BudgetExceededError, CostTracker
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import langchain_models, llama_index_models, runaway
from tests.wire.helpers import (
    CHAT,
    MESSAGES,
    RATES,
    anthropic_client,
    assert_exact,
    bill,
    cost_warnings,
    openai_client,
    sync_and_async,
)

CALL = 0.002
CAP = 5.5 * CALL


class Answer(BaseModel):
    text: str


@pytest.fixture
def consult(provider):
    provider.reply = runaway(input_tokens=100, output_tokens=20)
    client = openai_client(provider)

    def consult(question: str) -> str:
        """Ask another model three times."""
        return str([client.chat.completions.create(**CHAT).id for _ in range(3)])

    return consult


@sync_and_async
@pytest.mark.parametrize("way", ["config", "middleware", "function"])
def test_a_langchain_agent_stops_at_the_cap(provider, consult, way, awaited):
    tracker = CostTracker(max_cost=CAP)
    budget = (lambda config: tracker) if way == "function" else tracker
    handler = LangChainCostHandler(budget, **RATES)
    middleware = [BudgetMiddleware(handler, on_limit="raise")] if way == "middleware" else []
    agent = create_agent(langchain_models.openai_chat(provider), [consult], middleware=middleware)
    arguments = {"messages": "Hi"}, {"callbacks": [] if middleware else [handler]}
    with pytest.raises(BudgetExceededError):
        asyncio.run(agent.ainvoke(*arguments)) if awaited else agent.invoke(*arguments)
    assert tracker.total_cost == bill(provider) == 6 * CALL


async def test_a_llama_index_agent_stops_at_the_cap(provider, consult):
    agent = FunctionAgent(tools=[consult], llm=llama_index_models.openai_chat(provider))
    handler = LlamaIndexCostHandler(**RATES, max_cost=CAP)
    with pytest.raises(BudgetExceededError), handler:
        await agent.run("Hi")
    assert handler.tracker.total_cost == bill(provider) == 6 * CALL


def test_an_observer_counts_direct_calls_and_refuses_none(provider, consult):
    with LangChainCostHandler(**RATES, max_cost=0, stop="never") as handler:
        consult("?")
    assert len(provider.bill) == 3
    assert_exact(handler, provider)


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_direct_call_is_not_sent_if_the_budget_function_fails(provider, sdk, backoffs):
    create = {
        "openai": openai_client(provider).chat.completions.create,
        "anthropic": anthropic_client(provider).messages.create,
    }[sdk]
    handler = LangChainCostHandler(lambda config: config["user"], **RATES)
    with pytest.raises(BudgetError, match="function raised KeyError"), handler:
        create(model="model", messages=MESSAGES, max_tokens=10)
    assert (provider.requests, backoffs) == ([], [])


@pytest.mark.parametrize("name", ["openai_responses", "anthropic", "gemini", "bedrock"])
async def test_concurrent_streams_in_a_graph_each_find_their_call(provider, name):
    agent = create_agent(getattr(langchain_models, name)(provider))

    async def stream(question):
        return [event async for event in agent.astream_events({"messages": question})]

    with cost_warnings() as warned, LangChainCostHandler(**RATES) as handler:
        await asyncio.gather(*(stream("Why? " * size) for size in range(1, 5)))
    assert (handler.tracker.usage.llm_calls, warned) == (4, [])
    assert_exact(handler, provider)


@pytest.mark.parametrize("watch", ["calls", "all"])
@pytest.mark.parametrize("name", ["openai_chat", "openai_responses", "gemini"])
def test_llama_indexs_structured_calls_and_embeddings_count_once(provider, name, watch):
    llm, prompt = getattr(llama_index_models, name)(provider), PromptTemplate("Answer.")
    embeddings = llama_index_models.openai_embeddings(provider, embed_batch_size=1)
    with cost_warnings() as warned, LlamaIndexCostHandler(**RATES, watch=watch) as handler:
        llm.structured_predict(Answer, prompt)
        asyncio.run(llm.astructured_predict(Answer, prompt))
        list(llm.stream_structured_predict(Answer, prompt))
        asyncio.run(embeddings.aget_text_embedding_batch(["One.", "Two.", "Three."]))
    assert warned == []
    assert_exact(handler, provider)
