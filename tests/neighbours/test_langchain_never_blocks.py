"""LangGraph's server fails a run over any blocking call, which it finds with blockbuster."""

import asyncio
import uuid
import warnings
from contextlib import suppress

import openai
import pytest
from blockbuster import blockbuster_ctx
from langchain.agents.middleware import SummarizationMiddleware
from langgraph.checkpoint.memory import InMemorySaver

from executionkit_integrations import BudgetExceededError, CostTracker, CostWarning
from executionkit_integrations.langchain import BudgetMiddleware, MeteredEmbeddings
from tests.langchain.helpers import drain, make_agent, make_handler, reply, using
from tests.loopback import langchain_models, runaway

ANN = {"configurable": {"thread_id": "1", "user_id": "ann"}}


@pytest.fixture
def company(store_url):
    company = CostTracker(name=uuid.uuid4().hex, store=store_url)
    yield company
    company.close()


@pytest.fixture
def handler(company):
    def budget(config):
        return company.child(config["configurable"]["user_id"], max_cost=0.5, per="day")

    return make_handler(budget, embedding_rate=1e-6)


@pytest.fixture
async def model(provider):
    model = langchain_models.openai_chat(provider, stream_usage=True)
    await drain(model.astream("The SDK reads files at its first call."))
    return model


@pytest.fixture
def watched():
    """Only calls under our own frames count, as LangChain and the loopback server make some."""
    return lambda: blockbuster_ctx("executionkit_integrations")


@pytest.mark.parametrize("on_limit", ["raise", "end", "interrupt"])
async def test_an_agent_that_runs_to_its_cap(provider, model, company, handler, watched, on_limit):
    provider.reply = runaway(input_tokens=100, output_tokens=20)
    summarize = SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 2))
    middleware = BudgetMiddleware(handler, on_limit)
    agent = make_agent(model, summarize, middleware, checkpointer=InMemorySaver())
    with watched(), suppress(BudgetExceededError):
        await agent.ainvoke({"messages": ["Go"]}, ANN | using(handler))
    assert (await company.astatus()).total_cost == 0.5


async def test_calls_that_end_badly(provider, model, company, handler, watched):
    embeddings = MeteredEmbeddings(
        langchain_models.openai_embeddings(provider), make_handler(company, embedding_rate=1e-6)
    )
    config = ANN | using(handler)
    provider.script(
        reply(status=500), reply(status=500), reply(drop=True), reply(output_tokens=999)
    )
    with watched(), warnings.catch_warnings(action="ignore", category=CostWarning):
        with pytest.raises(openai.APIError):
            await embeddings.aembed_query("Hi")
        for _ in range(2):
            with pytest.raises(openai.APIError):
                await model.ainvoke("Hi", config, max_tokens=20)
        with pytest.raises(BudgetExceededError, match="was cut"):
            await drain(model.astream("Hi", config))
        bob = {"configurable": {"user_id": "bob"}} | using(handler)
        with provider.hold():
            call = asyncio.create_task(model.ainvoke("Hi", bob))
            await asyncio.to_thread(provider.wait_for_held, 1)
            call.cancel()
            await asyncio.wait([call])
    assert call.cancelled()
    assert (await company.child("bob").astatus()).estimated_part > 0
