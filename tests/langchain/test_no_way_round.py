"""Whatever retries or swallows a refusal sends nothing, and a block still tells the caller."""

import asyncio

import pytest
from langchain.agents import middleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda, RunnableParallel
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy
from llama_index.core.async_utils import asyncio_run

from executionkit_integrations import BudgetExceededError, Rates, UnknownModelError
from executionkit_integrations.langchain import LangChainCostHandler

from .helpers import (
    BOTH,
    QUESTION,
    as_node,
    assert_exact,
    auntil,
    make_agent,
    make_graph,
    make_handler,
    make_tool,
    run,
    using,
)


def sub_agent(model, **options):
    return make_tool(lambda: str(make_agent(model).invoke(QUESTION)), "delegate", **options)


def swallowing(runnable):
    return runnable.with_fallbacks([RunnableLambda(lambda _: "Sorry.")])


def thrice(runnable):
    return (lambda _: "Hi") | runnable | (lambda _: "Hi") | runnable | (lambda _: "Hi") | runnable


def with_retry(model):
    return thrice(model.with_retry(wait_exponential_jitter=False))


def fallback_model(model):
    return thrice(model.with_fallbacks([model, model]))


def fallback_text(model):
    return thrice(swallowing(model))


def fallback_middleware(model):
    return make_agent(model, middleware.ModelFallbackMiddleware(model, model))


def tool_retry_middleware(model):
    retry = middleware.ToolRetryMiddleware(initial_delay=0, jitter=False)
    return make_agent(model, retry, tools=[sub_agent(model, return_direct=True)])


def node_retry_policy(model):
    return make_graph(thrice(model), retry_policy=RetryPolicy(initial_interval=0, jitter=False))


def node_error_handler(model):
    return make_graph(thrice(model), error_handler=lambda state: {"messages": ["Sorry."]})


def sub_agent_in_a_tool(model):
    return make_agent(model, tools=[sub_agent(model)])


def tool_node_that_handles_errors(model):
    tool = sub_agent(model)
    node = ToolNode([tool], handle_tool_errors=True)
    return as_node(model.bind_tools([tool])) | make_graph(node)


def summarization_middleware(model):
    options = {"trigger": ("messages", 2), "keep": ("messages", 2)}
    return make_agent(model, middleware.SummarizationMiddleware(model, **options))


def model_retry_middleware(model):
    return make_agent(model, middleware.ModelRetryMiddleware(initial_delay=0, jitter=False))


def tool_error_middleware(model):
    errors = middleware.ToolErrorMiddleware(lambda error, request: "It failed.")
    return make_agent(model, errors, tools=[sub_agent(model)])


WAYS = [
    *(with_retry, fallback_model, fallback_text, fallback_middleware, tool_retry_middleware),
    *(node_retry_policy, sub_agent_in_a_tool, tool_node_that_handles_errors),
    *(summarization_middleware, model_retry_middleware, node_error_handler),
    *[tool_error_middleware] * hasattr(middleware, "ToolErrorMiddleware"),
]


@pytest.mark.parametrize(("mode", "stop"), [("invoke", "at_limit"), ("ainvoke", "next_call")])
@pytest.mark.parametrize("build", WAYS)
def test_nothing_is_sent_past_the_cap_and_the_caller_learns_once(
    provider, model, build, mode, stop
):
    handler, learnt = make_handler(max_cost=0.2, stop=stop), []
    try:
        with handler:
            try:
                run(mode, build(model), QUESTION)
            except BudgetExceededError as error:
                learnt.append(error)
    except BudgetExceededError as error:
        learnt.append(error)
    assert len(learnt) == 1
    assert len(provider.requests) == 2
    assert_exact(handler, provider, calls=2)


def test_langgraph_does_not_retry_a_refusal(model):
    tries = []
    node = RunnableLambda(tries.append) | (lambda _: "Hi") | model
    graph = make_graph(node, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    with pytest.raises(BudgetExceededError):
        graph.invoke(QUESTION, using(make_handler(max_cost=0)))
    assert len(tries) == 1


def test_llama_indexs_sync_wrapper_passes_a_nodes_refusal_on(model):
    graph = make_graph(lambda state: asyncio_run(model.ainvoke("Hi")))
    with pytest.raises(BudgetExceededError):
        graph.invoke(QUESTION, using(make_handler(max_cost=0)))


def test_a_block_can_be_told_not_to_raise_what_was_swallowed(model):
    with make_handler(max_cost=0, raise_on_exit=False):
        assert swallowing(model).invoke("Hi") == "Sorry."


def test_an_error_handed_over_as_a_value_is_not_raised_again(model):
    with make_handler(max_cost=0):
        results = model.batch(["a", "b"], return_exceptions=True)
        results += thrice(model).batch(["a", "b"], return_exceptions=True)
    assert [isinstance(each, BudgetExceededError) for each in results] == [True] * 4


def test_a_swallowed_charge_is_raised_by_the_block():
    handler = make_handler(max_cost=1)
    paid = swallowing(make_tool(lambda: handler.tracker.charge(1)))
    with pytest.raises(BudgetExceededError, match="charge"), handler:
        assert paid.invoke({}) == "Sorry."


def test_a_swallowed_missing_rate_is_raised_by_the_block(model):
    handler = LangChainCostHandler(rates={"o3": Rates(input=0, output=0)})
    with pytest.raises(UnknownModelError), handler:
        assert swallowing(model).invoke("Hi") == "Sorry."


def test_nested_blocks_under_one_cap_raise_a_swallowed_refusal_once(model):
    outer = make_handler(max_cost=0)
    with outer, pytest.raises(BudgetExceededError), make_handler(outer.tracker.child()):
        swallowing(model).invoke("Hi")


def test_of_unrelated_blocks_the_one_whose_cap_it_was_raises(model):
    with pytest.raises(BudgetExceededError), make_handler(max_cost=0):  # noqa: PT012
        with make_handler():
            answer = swallowing(model).invoke("Hi")
        answer += " Bye."
    assert answer == "Sorry. Bye."


@pytest.mark.parametrize("mode", [*BOTH, "stream", "astream", "batch", "abatch"])
@pytest.mark.parametrize("build", [lambda model: model, thrice])
def test_a_block_raises_what_a_fallback_swallowed_in_a_run_with_callbacks(model, build, mode):
    with pytest.raises(BudgetExceededError), make_handler(max_cost=0):
        answer = run(mode, swallowing(build(model)), "Hi", using(BaseCallbackHandler()))
    assert "Sorry." in answer


def test_a_block_does_not_raise_for_another_handlers_cap(provider, model):
    capped = model.with_config(callbacks=[make_handler(max_cost=0)])
    with make_handler(max_cost=5) as handler:
        capped.with_fallbacks([model]).invoke("Hi")
    assert_exact(handler, provider, calls=1)


async def test_a_refusal_in_a_branch_that_outlives_the_error_is_not_raised_again(model):
    go_on, done = asyncio.Event(), []

    async def late(text):
        await go_on.wait()
        done.append(await swallowing(model).ainvoke(text))
        await asyncio.Event().wait()

    with make_handler(max_cost=0):
        with pytest.raises(BudgetExceededError):
            await RunnableParallel(a=model, b=late).ainvoke("Hi")
        go_on.set()
        await auntil(lambda: done)
    assert done == ["Sorry."]


@pytest.mark.parametrize("mode", BOTH)
def test_a_block_inside_a_tool_raises_what_was_swallowed_in_it(model, mode):
    def body():
        with make_handler(max_cost=0):
            return swallowing(model).invoke("Hi")

    with make_handler(), pytest.raises(BudgetExceededError):
        run(mode, make_tool(body), {})
