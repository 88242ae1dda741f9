"""BudgetMiddleware."""

import copy

import pytest
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
)
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import BudgetMiddleware, MeteredEmbeddings
from tests.loopback import Reply, ToolCall, langchain_models

from .helpers import (
    BOTH,
    HAS_GEMINI,
    QUESTION,
    THREAD,
    assert_exact,
    bill,
    kinds,
    make_agent,
    make_handler,
    make_tool,
    reply,
    run,
    using,
)

sync_and_async = pytest.mark.parametrize("mode", BOTH)
RESUME = Command(resume=True)


def pausing(model, handler, **options):
    middleware = BudgetMiddleware(handler, on_limit="interrupt")
    return make_agent(model, middleware, checkpointer=InMemorySaver(), **options)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="on_limit must be"):
        BudgetMiddleware(make_handler(), on_limit="stop")
    with pytest.raises(TypeError, match="handler must be a LangChainCostHandler, not CostTracker"):
        BudgetMiddleware(CostTracker())


@sync_and_async
def test_raise_keeps_every_paid_reply(provider, model, mode):
    handler = make_handler(max_cost=0.15)
    agent = make_agent(model, BudgetMiddleware(handler), checkpointer=InMemorySaver())
    with pytest.raises(BudgetExceededError):
        run(mode, agent, QUESTION, THREAD)
    assert kinds(agent.get_state(THREAD).values) == ["human", "ai", "tool", "ai", "tool"]
    assert_exact(handler, provider, calls=2)


@sync_and_async
def test_end_returns_the_work_with_every_parallel_tool_call_answered(provider, model, mode):
    provider.reply = reply(tool_calls=[ToolCall()] * 3)
    handler, ran = make_handler(max_cost=0.15), []
    tools = [make_tool(lambda: ran.append(1))]
    agent = make_agent(model, BudgetMiddleware(handler, "end"), tools=tools)
    with handler:
        messages = run(mode, agent, QUESTION, using(handler))["messages"]
    asked = [call["id"] for each in messages if each.type == "ai" for call in each.tool_calls]
    assert sorted(asked) == sorted(each.tool_call_id for each in messages if each.type == "tool")
    assert (len(asked), len(ran)) == (6, 3)
    figures = {"budget": None, "spent": 0.2, "max_cost": 0.15, "resets_at": None}
    assert messages[-1].response_metadata == {"budget_exceeded": figures}
    assert_exact(handler, provider, calls=2)


class Answer(BaseModel):
    text: str


@sync_and_async
@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
@pytest.mark.parametrize("tools", [[], [make_tool()]])
def test_end_ends_an_agent_that_owes_a_structured_response(provider, model, mode, strategy, tools):
    middleware = BudgetMiddleware(make_handler(max_cost=0), "end")
    agent = make_agent(model, middleware, tools=tools, response_format=strategy(Answer))
    state = run(mode, agent, QUESTION, {"recursion_limit": 9})
    assert kinds(state) == ["human", "ai"]
    assert state.get("structured_response") is None


def test_a_structured_response_that_reaches_the_cap_is_delivered(provider, model):
    provider.reply = reply(tool_calls=[ToolCall("Answer", {"text": "Yes"})])
    agent = pausing(model, make_handler(max_cost=0.1), response_format=ToolStrategy(Answer))
    state = agent.invoke(QUESTION, THREAD)
    assert state["structured_response"] == Answer(text="Yes")
    assert "__interrupt__" not in state


def test_an_ended_thread_goes_on_once_the_cap_is_raised(provider, model):
    handler = make_handler(max_cost=0.1)
    agent = make_agent(model, BudgetMiddleware(handler, "end"), checkpointer=InMemorySaver())
    agent.invoke(QUESTION, THREAD)
    handler.max_cost = 1
    provider.reply = reply(text="Done.")
    assert agent.invoke(QUESTION, THREAD)["messages"][-1].text == "Done."


@sync_and_async
def test_interrupt_pauses_once_and_resumes_without_paying_twice(provider, model, mode):
    provider.script(reply(tool_calls=[ToolCall()] * 3), reply(text="Done."))
    handler, ran = make_handler(max_cost=0.1), []
    agent = pausing(model, handler, tools=[make_tool(lambda: ran.append(1))])
    with handler:
        for question in (QUESTION, RESUME, RESUME):  # Approval alone does not raise the cap.
            [pause] = run(mode, agent, question, THREAD)["__interrupt__"]
            assert (pause.value["spent"], pause.value["max_cost"], ran) == (0.1, 0.1, [])
        handler.max_cost = 0.2
        assert run(mode, agent, RESUME, THREAD)["messages"][-1].text == "Done."
    assert len(ran) == 3
    assert_exact(handler, provider, calls=2)


@sync_and_async
@pytest.mark.parametrize("on_limit", ["raise", "end", "interrupt"])
@pytest.mark.parametrize("order", [1, -1])
def test_retrying_middleware_on_either_side_sends_nothing_more(
    provider, model, on_limit, order, mode
):
    handler, at_once = make_handler(max_cost=0.25, stop="before_limit"), {"initial_delay": 0}
    stack = [
        ModelFallbackMiddleware(model),
        ModelRetryMiddleware(**at_once, on_failure="error"),
        ToolRetryMiddleware(**at_once),
        BudgetMiddleware(handler, on_limit),
    ]
    agent = make_agent(model, *stack[::order], checkpointer=InMemorySaver())
    try:
        state = run(mode, agent, QUESTION, THREAD)
    except BudgetExceededError:
        outcome = "raise"
    else:
        has_ended = "budget_exceeded" in state["messages"][-1].response_metadata
        outcome = "interrupt" if "__interrupt__" in state else "end" * has_ended
    assert outcome == on_limit
    assert_exact(handler, provider, calls=2)


@sync_and_async
def test_a_paused_sub_agent_resumes_where_it_stopped(provider, model, mode):
    asks = reply(tool_calls=[ToolCall()])
    provider.script(asks, asks, asks, asks, reply(text="Found."), reply(text="Done."))
    helper = make_agent(model)
    handler = make_handler(max_cost=0.22, stop="before_limit")
    delegate = make_tool(lambda: helper.invoke(QUESTION)["messages"][-1].text)
    agent = pausing(model, handler, tools=[delegate])
    assert run(mode, agent, QUESTION, THREAD)["__interrupt__"]
    handler.max_cost = 0.32
    assert run(mode, agent, RESUME, THREAD)["__interrupt__"]
    handler.max_cost = 1
    assert run(mode, agent, RESUME, THREAD)["messages"][-1].text == "Done."
    assert [len(each["messages"]) for each in provider.requests] == [1, 1, 3, 5, 7, 3]
    assert_exact(handler, provider, calls=6)


@sync_and_async
def test_a_sub_agent_is_capped_and_its_tool_call_answered(provider, model, mode):
    handler = make_handler(max_cost=0.3)
    delegate = make_tool(lambda: str(make_agent(model).invoke(QUESTION)))
    agent = make_agent(model, BudgetMiddleware(handler, "end"), tools=[delegate])
    state = run(mode, agent, QUESTION)
    assert kinds(state) == ["human", "ai", "tool", "ai"]
    assert state["messages"][2].status == "error"
    assert_exact(handler, provider, calls=3)


@sync_and_async
@pytest.mark.parametrize("pays_for", ["charge", "embeddings"])
def test_a_paid_tool_that_reaches_the_cap_is_not_run_again(provider, model, mode, pays_for):
    provider.script(reply(tool_calls=[ToolCall()]))
    provider.reply = reply(text="Done.")
    handler = make_handler(max_cost=0.5, embedding_rate=0.01)
    embeddings = MeteredEmbeddings(langchain_models.openai_embeddings(provider), handler)

    def search():
        handler.tracker.charge(1) if pays_for == "charge" else embeddings.embed_query("Hi")
        return "Found."

    agent = pausing(model, handler, tools=[make_tool(search)])
    assert run(mode, agent, QUESTION, THREAD)["__interrupt__"]
    handler.max_cost = 5
    assert run(mode, agent, RESUME, THREAD)["messages"][2].text == "Found."
    assert handler.tracker.total_cost == 1.2


def test_a_tool_that_keeps_charging_is_stopped(model):
    handler = make_handler(max_cost=0.5)
    crawl = make_tool(lambda: [handler.tracker.charge(1) for _ in range(100)])
    with pytest.raises(BudgetExceededError):
        make_agent(model, BudgetMiddleware(handler), tools=[crawl]).invoke(QUESTION)
    assert handler.tracker.total_cost == 2.1


@pytest.mark.parametrize("bind", [False, True])
def test_stream_usage_is_turned_on(provider, bind):
    model = langchain_models.openai_chat(provider)
    handler = make_handler(max_cost=0.15)
    agent = make_agent(model.bind(seed=1) if bind else model, BudgetMiddleware(handler, "end"))
    run("v2", agent, QUESTION)
    assert provider.requests[0].stream
    assert not model.stream_usage
    assert_exact(handler, provider, calls=2)


LIMITED = [
    ("openai_chat", {}),
    ("openai_chat", {"max_tokens": 900}),
    ("openai_chat", {"extra_body": {"max_tokens": 900}}),
    ("openai_responses", {"max_tokens": 900}),
    ("azure", {"max_tokens": 900}),
    ("anthropic", {}),
    ("bedrock", {}),
    ("ollama", {}),
    *[("gemini", {})] * HAS_GEMINI,
]


@sync_and_async
@pytest.mark.parametrize(("factory", "options"), LIMITED)
def test_before_limit_lowers_the_limit_and_changes_nothing_else(provider, factory, options, mode):
    provider.reply = Reply(output_tokens=900)
    model = getattr(langchain_models, factory)(provider, **copy.deepcopy(options))
    fields = {name: repr(getattr(model, name)) for name in type(model).model_fields}
    question = HumanMessage("Go", id="1")
    handler = make_handler(max_cost=0.5, stop="before_limit")
    run(mode, make_agent(model, BudgetMiddleware(handler)), {"messages": [question]})
    assert provider.requests[0].limit == 98
    assert 0.48 < handler.tracker.total_cost == bill(provider) <= 0.5
    assert question == HumanMessage("Go", id="1")
    assert fields == {name: repr(getattr(model, name)) for name in fields}


def test_before_limit_leaves_a_limit_that_fits(provider, model):
    provider.reply = reply()
    make_agent(model, BudgetMiddleware(make_handler(max_cost=5, stop="before_limit"))).invoke(
        QUESTION
    )
    assert provider.requests[0].limit == 20


@pytest.mark.parametrize(
    ("factory", "options", "cap"),
    [
        ("openai_responses", {}, 0.08),
        (
            "anthropic",
            {"max_tokens": 4000, "thinking": {"type": "enabled", "budget_tokens": 1024}},
            5,
        ),
    ],
)
def test_before_limit_refuses_below_the_providers_minimum(provider, factory, options, cap):
    model = getattr(langchain_models, factory)(provider, **options)
    handler = make_handler(max_cost=cap, stop="before_limit")
    with pytest.raises(BudgetExceededError, match="could cost"):
        make_agent(model, BudgetMiddleware(handler)).invoke(QUESTION)
    assert not provider.requests


def test_a_block_around_the_agent_adds_other_middlewares_calls(provider, model):
    provider.reply = reply()
    handler = make_handler()
    summarize = SummarizationMiddleware(model, trigger=("messages", 2), keep=("messages", 1))
    with handler:
        make_agent(model, summarize, BudgetMiddleware(handler)).invoke({"messages": ["a", "b"]})
    assert_exact(handler, provider, calls=2)
