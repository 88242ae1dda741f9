"""However handlers are attached, a call counts once in each budget."""

import asyncio
import copy
import pickle
import uuid

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langchain_core.vectorstores import InMemoryVectorStore

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import langchain_models

from .helpers import (
    BOTH,
    MODES,
    QUESTION,
    V3_MODES,
    as_node,
    assert_exact,
    drain,
    in_thread,
    make_agent,
    make_graph,
    make_handler,
    make_tool,
    prompts,
    reply,
    run,
    using,
)


@pytest.mark.parametrize("mode", MODES + V3_MODES)
def test_a_handler_attached_in_every_way_at_once_counts_once(provider, mode):
    handler = make_handler()
    model = langchain_models.openai_chat(provider, callbacks=[handler], stream_usage=True)
    with handler, handler:
        run(mode, model, "Hi", using(handler, handler))
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("mode", BOTH)
def test_each_way_of_attaching_is_enough(provider, model, mode):
    handler = make_handler()
    run(mode, langchain_models.openai_chat(provider, callbacks=[handler]), "Hi")
    run(mode, model.with_config(callbacks=[handler]), "Hi")
    run(mode, model.with_config(callbacks=[handler]), "Hi", using(handler))
    with handler:
        run(mode, model, "Hi")
    assert_exact(handler, provider, calls=4)
    run(mode, model, "Hi")
    assert handler.tracker.usage.llm_calls == 4


@pytest.mark.parametrize("mode", ["invoke", "astream"])
def test_handlers_on_one_tracker_or_on_its_children_count_once(provider, model, mode, store_url):
    parent = CostTracker(name=uuid.uuid4().hex, store=store_url, max_cost=5)
    handlers = [make_handler(each) for each in (parent.child("a"), parent, parent, parent.child())]
    run(mode, model, "Hi", using(*handlers))
    for handler in handlers:
        assert_exact(handler, provider, calls=1)
    parent.close()


def test_nested_blocks_price_each_budget_by_its_innermost_handler(provider, model):
    shared = CostTracker()
    with make_handler() as apart, make_handler(shared):
        with LangChainCostHandler(shared, input_rate=0.01, output_rate=0):
            model.invoke("Hi")
        model.invoke("Hi")
    assert shared.total_cost == 1.1
    assert_exact(apart, provider, calls=2)


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("order", [1, -1])
def test_the_handler_that_raises_first_loses_nothing_of_the_others(provider, model, mode, order):
    handlers = [make_handler(max_cost=0.1), make_handler(max_cost=5)][::order]
    for _ in range(2):
        with pytest.raises(BudgetExceededError):
            run(mode, model, "Hi", using(*handlers))
    for handler in handlers:
        assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("mode", BOTH)
def test_a_handler_on_a_tool_covers_all_that_the_tool_calls(provider, model, mode):
    def body():
        model.root_client.chat.completions.create(
            model="gpt-4o", messages=[{"role": "user", "content": "Hi"}]
        )
        return model.invoke("Hi").text

    handler = make_handler(max_cost=0.3, stop="next_call")
    tool = make_tool(body).model_copy(update={"callbacks": [handler]})
    run(mode, tool, {})
    with pytest.raises(BudgetExceededError):
        run(mode, tool, {})
    assert_exact(handler, provider, calls=3)


def test_a_retriever_with_callbacks_of_its_own_does_not_escape(provider):
    provider.reply, handler = reply(), make_handler(embedding_rate=0.001)
    retriever = InMemoryVectorStore(langchain_models.openai_embeddings(provider)).as_retriever()
    RunnableLambda(lambda text: retriever.invoke(text, using())).invoke("Hi", using(handler))
    assert handler.tracker.total_cost == 0.1


def test_a_call_with_callbacks_of_its_own_does_not_escape(provider, model):
    def inner(text):
        model.invoke(text, {"callbacks": []})
        model.generate(prompts(text))

    passed = make_handler()
    with make_handler() as block:
        RunnableLambda(inner).invoke("Hi", using(passed))
    assert_exact(block, provider, calls=2)
    assert_exact(passed, provider, calls=2)


async def test_a_block_reaches_tasks_and_langchains_threads(provider, model):
    async with make_handler() as handler:
        await asyncio.create_task(model.ainvoke("Hi"))
        await asyncio.to_thread(model.batch, ["Hi", "Ho"])
        with ContextThreadPoolExecutor() as pool:
            pool.submit(model.invoke, "Hi").result()
    assert_exact(handler, provider, calls=4)


async def test_blocks_in_different_tasks_stay_apart(model):
    async def request(calls):
        async with make_handler() as handler:
            for _ in range(calls):
                await model.ainvoke("Hi")
        return handler.tracker.total_cost

    assert await asyncio.gather(request(1), request(2), request(3)) == [0.1, 0.2, 0.3]


async def test_a_stream_read_after_its_block_counts_if_it_was_bound(provider, model):
    with make_handler() as handler:
        passed = model.astream("Hi", using(handler))
        begun = model.stream("Hi")
        next(begun)
        graph = make_graph(as_node(model)).stream(QUESTION, stream_mode="values")
        next(graph)  # Its model has yet to start.
        eager = model.stream_events("Hi", version="v3")
    await drain(passed)
    assert all([list(begun), list(graph), eager.output])
    assert_exact(handler, provider, calls=4)


def test_an_end_whose_start_was_never_seen_counts_once(provider, model):
    result = model.generate(prompts("Hi"))
    parent = CostTracker(max_cost=0.2)
    handlers = [make_handler(parent), make_handler(parent.child()), make_handler(parent)]
    run_id = uuid.uuid4()
    for handler in handlers:
        handler.on_llm_end(result, run_id=run_id)
    for handler in handlers:
        assert_exact(handler, provider, calls=1)
    legacy = {"token_usage": {"prompt_tokens": 100, "completion_tokens": 20}}
    with pytest.raises(BudgetExceededError) as caught:
        handlers[0].on_llm_end(LLMResult(generations=[], llm_output=legacy), run_id=uuid.uuid4())
    assert caught.value.spent == 0.2


@pytest.mark.parametrize("mode", ["invoke", "ainvoke", "stream", "astream"])
def test_concurrent_runs_with_one_id_each_count_in_their_own_budget(provider, model, mode):
    provider.reply = lambda request: reply(input_tokens=int(request["messages"][0]["content"]))
    same = {"run_id": uuid.uuid4()}
    parent = make_handler()
    children = {size: make_handler(parent.tracker.child()) for size in (100, 200, 400)}
    with provider.hold():
        calls = [
            in_thread(run, mode, model, str(size), same | using(child, parent))
            for size, child in children.items()
        ]
        provider.wait_for_held(3)
    assert not any(isinstance(call(), Exception) for call in calls)
    assert [child.tracker.usage.input_tokens for child in children.values()] == list(children)
    assert_exact(parent, provider, calls=3)


def test_a_reused_run_id_does_not_get_past_the_cap(provider, model):
    handler = make_handler(max_cost=0.3, stop="next_call")
    config = {"run_id": uuid.uuid4()} | using(handler)
    for call in [in_thread(model.invoke, "Hi", config) for _ in range(8)]:
        call()
    assert_exact(handler, provider, calls=3)


def test_a_run_id_may_be_a_string(provider, model):
    handler = make_handler()
    model.invoke("Hi", {"run_id": str(uuid.uuid4())} | using(handler))
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_a_model_stays_under_the_same_cap(duplicate):
    handler = make_handler(max_cost=1)
    copied = duplicate(FakeListChatModel(responses=["Hi"], callbacks=[handler]))
    with pytest.raises(BudgetExceededError):
        handler.tracker.charge(1)
    with pytest.raises(BudgetExceededError):
        copied.invoke("Hi")


def test_a_pickled_handler_counts_in_its_stored_budget(provider, model, sqlite_url):
    handler = make_handler(CostTracker(name="job", store=sqlite_url))
    with handler:
        model.invoke("Hi")
        copied = pickle.loads(pickle.dumps(handler))
    model.invoke("Hi", using(copied))
    assert_exact(handler, provider, calls=2)
    handler.tracker.close()


@pytest.mark.parametrize("mode", BOTH)
def test_a_call_is_reported_under_its_agent_tool_or_node(provider, model, mode):
    def only_asks(tool_name, **options):
        helper = make_agent(model, tools=[make_tool(return_direct=True)], **options)
        return make_tool(lambda: str(helper.invoke(QUESTION)), tool_name, return_direct=True)

    handler, records = make_handler(), []
    handler.tracker.subscribe(records.append)
    for tool in (only_asks("search"), only_asks("delegate", name="helper")):
        run(mode, make_agent(model, tools=[tool], name="boss"), QUESTION, using(handler))
    run(mode, make_graph(as_node(model)), QUESTION, using(handler))
    run(mode, model, "Hi", {"run_name": "greeting"} | using(handler))
    run(mode, model, "Hi", using(handler))
    steps = ["boss", "search", "boss", "helper", "node0", "greeting", ""]
    assert [record.step for record in records] == steps


def test_a_call_has_the_users_tags_and_not_langchains(model):
    handler, records = make_handler(), []
    handler.tracker.subscribe(records.append)
    chain = {"a": model.with_retry()} | RunnableLambda(str) | model
    chain.invoke("Hi", {"tags": ["nightly"]} | using(handler))
    assert [record.tags for record in records] == [("nightly",), ("nightly",)]


def test_only_the_open_blocks_of_generators_count(model):
    def calls(handler, count):
        with handler:
            for _ in range(count):
                yield model.invoke("Hi")

    first, second = make_handler(), make_handler()
    early, late = calls(first, 1), calls(second, 3)
    next(early), next(late), next(early, None)
    spent = first.tracker.total_cost
    list(late)
    model.invoke("Hi")
    assert (first.tracker.total_cost, second.tracker.total_cost) == (spent, 0.3)
