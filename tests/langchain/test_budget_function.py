"""One handler and one graph serve many users, and each call lands in its user's budget."""

import asyncio
import inspect
import pickle
from dataclasses import dataclass

import openai
import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain.chat_models import init_chat_model
from langchain_core.runnables import RunnableLambda
from langgraph.runtime import get_runtime

from executionkit_integrations import BudgetError, BudgetExceededError, CostTracker
from executionkit_integrations.langchain import BudgetMiddleware, MeteredEmbeddings
from tests.loopback import ToolCall, langchain_models

from .helpers import (
    BOTH,
    MODES,
    QUESTION,
    assert_exact,
    bill,
    make_agent,
    make_handler,
    make_tool,
    reply,
    run,
    using,
)

sync_and_async = pytest.mark.parametrize("mode", BOTH)


@pytest.fixture
def company():
    return CostTracker(name="acme")


@pytest.fixture
def budget(company):
    return lambda config: company.child(config["configurable"]["user_id"], max_cost=1, per="day")


def user(name, **configurable):
    return {"configurable": {"user_id": name, **configurable}}


def spent(company, *names):
    return [company.child(name).total_cost for name in names]


def served(model, handler, *middleware, **options):
    agent = make_agent(model, *middleware, BudgetMiddleware(handler, "end"), **options)
    return agent.with_config(callbacks=[handler])


def asks_once(request):
    has_asked = any(each["role"] == "tool" for each in request["messages"])
    return reply(tool_calls=[ToolCall()] if request.tools and not has_asked else ())


async def test_users_of_one_graph_at_once_each_stop_at_their_own_cap(provider, model, company):
    caps = {"ann": 0.1, "bob": 0.3, "cy": 0, "di": 0.5}

    def budget(config):
        name = config["configurable"]["user_id"]
        return company.child(name, max_cost=caps[name])

    graph = served(model, make_handler(budget))
    states = await asyncio.gather(*(graph.ainvoke(QUESTION, user(name)) for name in caps))
    stops = [state["messages"][-1].response_metadata["budget_exceeded"] for state in states]
    assert [stop["budget"] for stop in stops] == list(caps)
    assert spent(company, *caps) == list(caps.values())
    assert (company.total_cost, company.reserved) == (bill(provider), 0)


@sync_and_async
@pytest.mark.parametrize("work", ["model", "sub_agent", "embeddings", "sdk", "bare_embeddings"])
def test_what_a_tool_spends_is_its_users(provider, model, company, budget, mode, work):
    provider.reply = lambda request: (
        reply() if "embedding" in request["model"] else asks_once(request)
    )
    handler = make_handler(budget, embedding_rate=0.001)
    embeddings = langchain_models.openai_embeddings(provider)
    client = openai.OpenAI(base_url=f"{provider}/v1", api_key="loopback")
    question = [{"role": "user", "content": "Hi"}]
    works = {
        "model": lambda: model.invoke("Hi", {"configurable": {"other": 1}}),
        "sub_agent": lambda: make_agent(model, tools=[]).invoke(QUESTION),
        "embeddings": lambda: MeteredEmbeddings(embeddings, handler).embed_query("Hi"),
        "bare_embeddings": lambda: embeddings.embed_query("Hi"),
        "sdk": lambda: client.chat.completions.create(model="gpt-4o", messages=question),
    }
    graph = served(model, handler, tools=[make_tool(lambda: str(works[work]()))])
    for name in ("ann", "bob", "bob"):
        run(mode, graph, QUESTION, user(name))
    assert spent(company, "ann", "bob") == [0.3, 0.6]
    assert len(provider.bill) == 9


@sync_and_async
def test_other_middlewares_calls_are_the_users(provider, model, company, budget, mode):
    provider.reply = reply()
    summarize = SummarizationMiddleware(model, trigger=("messages", 2), keep=("messages", 1))
    run(mode, served(model, make_handler(budget), summarize), {"messages": ["a", "b"]}, user("ann"))
    assert spent(company, "ann") == [0.2] == [bill(provider)]


@pytest.mark.parametrize("mode", MODES)
def test_a_configurable_model_is_the_users(provider, company, budget, mode):
    provider.reply = reply()
    options = {"base_url": f"{provider}/v1", "api_key": "loopback", "stream_usage": True}
    model = init_chat_model("openai:gpt-4o", configurable_fields=["model"], **options)
    handler = make_handler(budget)
    run(mode, model, "Hi", user("ann", model="openai:o3") | using(handler))
    run(mode, served(model, handler), QUESTION, user("bob", model="openai:o1"))
    assert [request["model"] for request in provider.requests] == ["o3", "o1"]
    assert spent(company, "ann", "bob") == [0.1, 0.1]


def test_a_configurable_models_limit_is_lowered(provider, budget):
    provider.reply = reply()
    options = {"base_url": f"{provider}/v1", "api_key": "loopback"}
    model = init_chat_model("openai:gpt-4o", configurable_fields=["model"], **options)
    graph = served(model, make_handler(budget, stop="before_limit"), tools=[])
    graph.invoke(QUESTION, user("ann", model="openai:o3"))
    assert (provider.requests[0]["model"], provider.requests[0].limit) == ("o3", 199)


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("factory", ["openai_chat", "openai_completions"])
def test_a_bare_call_shows_its_metadata_and_tags(provider, company, factory, mode):
    handler = make_handler(
        lambda config: company.child(config["metadata"]["a"] + config["tags"][0])
    )
    config = {"metadata": {"a": "team"}, "tags": ["-x"]}
    model = getattr(langchain_models, factory)(provider)
    run(mode, model, "Hi", config | using(handler))
    with handler:
        run(mode, model, "Hi", config)
    assert spent(company, "team-x") == [0.2]


@sync_and_async
def test_it_may_use_the_runtime(provider, model, company, mode):
    @dataclass
    class Context:
        name: str

    provider.reply = asks_once
    handler = make_handler(lambda config: company.child(get_runtime().context.name))
    graph = make_agent(model, BudgetMiddleware(handler, "interrupt"), context_schema=Context)
    result = getattr(graph, mode)(QUESTION, using(handler), context=Context("ann"))
    asyncio.run(result) if mode == "ainvoke" else None
    assert spent(company, "ann") == [0.2]


@sync_and_async
def test_it_is_asked_once_for_a_call_however_it_is_attached(provider, model, company, mode):
    children = []
    handler = make_handler(lambda config: children.append(company.child()) or children[-1])
    with handler, make_handler(company) as whole:
        run(mode, model, "Hi", using(handler, handler))
    assert [child.total_cost for child in children] == [0.1]
    assert_exact(whole, provider, calls=1)


def fails_with(error):
    def budget(config):
        raise error

    return budget


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("budget", "error", "words"),
    [
        (fails_with(KeyError("user_id")), KeyError, "user_id"),
        (fails_with(NotImplementedError()), NotImplementedError, None),
        (lambda config: None, TypeError, "returned NoneType"),
        (lambda config: 5, TypeError, "returned int"),
    ],
)
def test_nothing_is_sent_or_run_if_it_fails(provider, model, budget, error, words, mode):
    first, ran = make_handler(), []
    for runnable in (model, make_tool(lambda: ran.append(1))):
        with pytest.raises(error, match=words):
            run(mode, runnable, "Hi", using(first, make_handler(budget)))
    assert (provider.requests, ran, first.tracker.reserved) == ([], [], 0)


def test_no_embedding_or_direct_request_is_sent_if_it_fails(provider, budget):
    embeddings = langchain_models.openai_embeddings(provider)
    handler = make_handler(budget, embedding_rate=0.001)
    with pytest.raises(KeyError, match="user_id"):
        MeteredEmbeddings(embeddings, handler).embed_query("Hi")
    with pytest.raises(BudgetError, match="function raised KeyError"), handler:
        embeddings.embed_query("Hi")
    assert not provider.requests


def test_a_direct_request_that_would_not_count_is_sent_if_it_fails(provider, budget):
    with make_handler(budget, watch="calls"):
        langchain_models.openai_embeddings(provider).embed_query("Hi")
    assert len(provider.requests) == 1


def test_the_handler_has_no_tracker_or_cap_and_says_why(budget):
    handler = make_handler(budget)
    for misuse in (
        lambda: handler.tracker,
        lambda: handler.max_cost,
        lambda: setattr(handler, "max_cost", 1),
        lambda: make_handler(budget, max_cost=1),
    ):
        with pytest.raises(ValueError, match="budget function picks a tracker for each call"):
            misuse()
    assert "on_llm_end" in dict(inspect.getmembers(handler))


def test_an_async_function_is_refused():
    async def budget(config):
        return CostTracker()

    with pytest.raises(TypeError, match="not an async one"):
        make_handler(budget)


def test_a_block_raises_only_its_own_users_swallowed_refusal(model, company, budget):
    def answering(runnable):
        return runnable.with_fallbacks([RunnableLambda(lambda _: "Sorry.")])

    company.child("bob").override_cap(0)
    others = model.with_config(callbacks=[make_handler(max_cost=0)])
    with make_handler(budget):
        answering(others).invoke("Hi", user("ann"))
    with pytest.raises(BudgetExceededError, match="bob"), make_handler(budget):
        answering(model).invoke("Hi", user("bob"))


EVERYONE = CostTracker()


def everyone(config):
    return EVERYONE


def test_it_is_pickled_by_its_name(model):
    before = EVERYONE.total_cost
    model.invoke("Hi", using(pickle.loads(pickle.dumps(make_handler(everyone)))))
    assert EVERYONE.total_cost == before + 0.1
