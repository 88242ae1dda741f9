"""What an agent leaves when it is refused, wherever in it that happens."""

import json

import pytest
from langchain.agents.middleware import (
    LLMToolEmulator,
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    SummarizationMiddleware,
    after_model,
    before_agent,
    wrap_model_call,
)
from langchain_core.caches import InMemoryCache
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from executionkit_integrations import BudgetExceededError, CostTracker, Rates, UnknownModelError
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler
from tests.loopback import ToolCall, langchain_models

from .helpers import (
    BOTH,
    INPUT_RATE,
    MODES,
    OUTPUT_RATE,
    QUESTION,
    THREAD,
    Diary,
    assert_exact,
    assert_valid,
    kinds,
    make_agent,
    make_handler,
    make_tool,
    reply,
    run,
    using,
)

sync_and_async = pytest.mark.parametrize("mode", BOTH)
either_order = pytest.mark.parametrize("order", [1, -1])
HISTORY = {"messages": [("user", "a"), ("ai", "b"), ("user", "c")]}
RESUME = Command(resume=True)
RATES = {"gpt-4o": Rates(input=INPUT_RATE, output=OUTPUT_RATE), "free": Rates(input=0, output=0)}


def served(model, handler, *middleware, **options):
    agent = make_agent(model, *middleware, checkpointer=InMemorySaver(), **options)
    return agent.with_config(callbacks=[handler])


def saved(agent):
    return agent.get_state(THREAD).values["messages"]


def texts(messages):
    return [message.text for message in messages]


def summarizing(model):
    return SummarizationMiddleware(model, trigger=("messages", 3), keep=("messages", 1))


def screening(model):
    return before_agent(lambda state, runtime: model.invoke("Safe?") and None, name="Screen")


def routing(model):
    @wrap_model_call
    def route(request, handler):
        model.invoke("Which model?")
        return handler(request)

    return route


OTHERS = [
    (summarizing, "invoke"),
    (summarizing, "ainvoke"),
    (screening, "ainvoke"),
    (routing, "invoke"),
]


@either_order
@pytest.mark.parametrize(("other", "mode"), OTHERS)
class TestAnotherMiddlewaresOwnCall:
    @pytest.fixture
    def build(self, provider, model, other, order):
        provider.reply = reply(text="Done.")

        def build(handler, on_limit):
            stack = [other(model), BudgetMiddleware(handler, on_limit, message="Spent.")]
            return served(model, handler, *stack[::order])

        return build

    def test_raises(self, provider, build, mode):
        agent = build(make_handler(max_cost=0), "raise")
        with pytest.raises(BudgetExceededError):
            run(mode, agent, HISTORY, THREAD)
        assert (texts(saved(agent)), provider.requests) == (["a", "b", "c"], [])

    def test_ends(self, provider, build, mode, caplog):
        handler, diary = make_handler(max_cost=0), Diary()
        with handler:
            state = run(mode, build(handler, "end"), HISTORY, THREAD | using(diary))
        assert texts(state["messages"]) == ["a", "b", "c", "Spent."]
        assert "budget_exceeded" in state["messages"][-1].response_metadata
        assert (provider.requests, caplog.messages) == ([], [])
        diary.assert_all_ended_once()

    def test_pauses_until_there_is_money(self, provider, build, mode):
        handler = make_handler(max_cost=0)
        agent = build(handler, "interrupt")
        with handler:
            for question in (HISTORY, RESUME, RESUME):
                [pause] = run(mode, agent, question, THREAD)["__interrupt__"]
                assert (pause.value["reason"], texts(saved(agent))) == ("Spent.", ["a", "b", "c"])
            handler.max_cost = 1
            assert run(mode, agent, RESUME, THREAD)["messages"][-1].text == "Done."
        assert_exact(handler, provider, calls=2)

    def test_keeps_its_reply_if_it_reaches_the_cap(self, provider, build, mode, other):
        handler = make_handler(max_cost=0.1)
        messages = run(mode, build(handler, "end"), HISTORY, THREAD)["messages"]
        assert messages[-1].text == "Spent."
        assert ("Done." in messages[0].text) == (other is summarizing)
        assert_exact(handler, provider, calls=1)


def test_the_graphs_handler_is_kept_beside_a_runs_own(provider, model):
    handler = make_handler(max_cost=0)
    agent = served(model, handler, summarizing(model), BudgetMiddleware(handler, "end"))
    assert kinds(agent.invoke(HISTORY, THREAD | using(Diary())))[-1] == "ai"
    assert not provider.requests


def test_the_model_is_not_called_once_a_step_before_it_was_refused(provider, model):
    handler = make_handler(max_cost=1, stop="before_limit")
    dear = langchain_models.openai_chat(provider, n=1000)
    agent = served(model, handler, screening(dear), BudgetMiddleware(handler, "end"))
    assert kinds(agent.invoke(QUESTION, THREAD)) == ["human", "ai"]
    assert not provider.requests


@sync_and_async
@either_order
def test_tools_do_not_run_once_a_step_after_the_model_was_refused(provider, model, mode, order):
    handler, ran = make_handler(max_cost=0.1), []
    review = after_model(lambda state, runtime: model.invoke("Safe?") and None, name="Review")
    stack = [review, BudgetMiddleware(handler, "end")][::order]
    agent = served(model, handler, *stack, tools=[make_tool(lambda: ran.append(1))])
    state = run(mode, agent, QUESTION, THREAD)
    assert (kinds(state), ran) == (["human", "ai", "tool", "ai"], [])
    assert_valid(state["messages"])


@either_order
def test_a_later_step_does_not_repeat_the_last_message(model, order):
    handler = make_handler(max_cost=0)
    review = after_model(lambda state, runtime: model.invoke("Safe?") and None, name="Review")
    agent = served(model, handler, *[review, BudgetMiddleware(handler, "end")][::order])
    assert kinds(agent.invoke(QUESTION, THREAD)) == ["human", "ai"]


@sync_and_async
@either_order
def test_a_refused_call_of_a_tools_middleware_is_answered(model, mode, order):
    handler = make_handler(max_cost=0.1)
    stack = [LLMToolEmulator(model=model), BudgetMiddleware(handler, "end")][::order]
    state = run(mode, served(model, handler, *stack), QUESTION, THREAD)
    assert kinds(state) == ["human", "ai", "tool", "ai"]


@pytest.mark.parametrize("other", [summarizing, routing])
def test_the_last_message_is_streamed(model, other):
    handler = make_handler(max_cost=0)
    agent = served(model, handler, other(model), BudgetMiddleware(handler, "end", message="Spent."))
    stream = agent.stream(HISTORY, THREAD, stream_mode="messages")
    assert [message.text for message, _ in stream] == ["Spent."]


@pytest.mark.parametrize("message", ["Spent.", lambda error: "Spent." if error.spent else ""])
def test_the_message_and_the_reset_time_are_plain_data(model, message):
    tracker = CostTracker(name="ann", max_cost=0.1, per="day")
    handler, resets_at = make_handler(tracker), tracker.status().resets_at.isoformat()
    figures = {"budget": "ann", "spent": 0.1, "max_cost": 0.1, "resets_at": resets_at}
    ending = served(model, handler, BudgetMiddleware(handler, "end", message=message))
    *_, answer, last = ending.invoke(QUESTION, THREAD)["messages"]
    assert (answer.text, last.text) == ("Spent.", "Spent.")
    assert last.response_metadata == {"budget_exceeded": figures}
    pausing = served(model, handler, BudgetMiddleware(handler, "interrupt", message=message))
    [pause] = pausing.invoke(QUESTION, THREAD)["__interrupt__"]
    assert json.loads(json.dumps(pause.value)) == {"reason": "Spent.", **figures}


def test_a_bad_message_is_named(model):
    handler = make_handler(max_cost=0)
    with pytest.raises(TypeError, match="message must be a string or a function"):
        BudgetMiddleware(handler, message=5)
    agent = make_agent(model, BudgetMiddleware(handler, "end", message=lambda error: None))
    with pytest.raises(TypeError, match="must return a string, not NoneType"):
        agent.invoke(QUESTION)


@pytest.mark.parametrize("mode", [*BOTH, "v2", "v3"])
def test_each_reply_carries_its_cost(provider, model, mode):
    provider.script(reply(tool_calls=[ToolCall()]), reply(output_tokens=10))
    agent = make_agent(model, BudgetMiddleware(make_handler()), checkpointer=InMemorySaver())
    run(mode, agent, QUESTION, THREAD)
    costs = [each.response_metadata["budget"] for each in saved(agent) if each.type == "ai"]
    assert costs == [{"cost": 0.1, "estimated": False}, {"cost": 0.0505, "estimated": False}]


def test_a_cached_reply_carries_no_cost_and_leaves_the_paid_one_its_own(provider):
    model = langchain_models.openai_chat(provider, cache=InMemoryCache())
    agent = make_agent(model, BudgetMiddleware(make_handler()), tools=[])
    replies = [agent.invoke(QUESTION)["messages"][-1] for _ in range(2)]
    assert [each.response_metadata["budget"]["cost"] for each in replies] == [0.1, 0]


@sync_and_async
@pytest.mark.parametrize("return_direct", [False, True])
def test_after_raise_the_thread_is_valid_and_goes_on(provider, model, mode, return_direct):
    provider.script(reply(tool_calls=[ToolCall()] * 3), reply(text="Done."))
    handler = make_handler(max_cost=0.1)
    tools = [make_tool(return_direct=return_direct)]
    agent = served(model, handler, BudgetMiddleware(handler), tools=tools)
    with handler, pytest.raises(BudgetExceededError, match="The tool 'ping' was not run"):
        run(mode, agent, QUESTION, THREAD)
    assert_valid(saved(agent))
    handler.max_cost = 1
    assert run(mode, agent, None, THREAD)["messages"][-1].text == "Done."


@pytest.mark.parametrize("on_limit", ["raise", "end", "interrupt"])
def test_the_thread_is_valid_after_a_refusal_that_is_not_for_money(provider, model, on_limit):
    handler = LangChainCostHandler(rates=RATES)
    unknown = langchain_models.openai_chat(provider, model="unknown")
    tools = [make_tool(lambda: unknown.invoke("Hi"))]
    agent = served(model, handler, BudgetMiddleware(handler, on_limit), tools=tools)
    with pytest.raises(UnknownModelError):
        agent.invoke(QUESTION, THREAD)
    assert_valid(saved(agent))


def test_a_paused_thread_takes_a_new_question(provider, model):
    provider.script(reply(tool_calls=[ToolCall()] * 2), reply(text="Done."))
    handler = make_handler(max_cost=0.1)
    agent = served(model, handler, BudgetMiddleware(handler, "interrupt"))
    assert agent.invoke(QUESTION, THREAD)["__interrupt__"]
    handler.max_cost = 1
    agent.invoke(QUESTION, THREAD)
    roles = [each["role"] for each in provider.requests[-1]["messages"]]
    assert roles == ["user", "assistant", "tool", "tool", "user"]


@sync_and_async
@pytest.mark.parametrize("inner", [None, "raise", "end"])
def test_a_supervisor_ends_when_its_sub_agent_is_refused(provider, model, mode, inner):
    handler = make_handler(max_cost=0.2)
    helper = make_agent(model, *[BudgetMiddleware(handler, inner)] if inner else [])
    delegate = make_tool(lambda: helper.invoke(QUESTION)["messages"][-1].text)
    middleware = BudgetMiddleware(handler, "end", message="Spent.")
    with handler:
        state = run(mode, served(model, handler, middleware, tools=[delegate]), QUESTION, THREAD)
    assert (kinds(state), state["messages"][-1].text) == (["human", "ai", "tool", "ai"], "Spent.")
    assert_exact(handler, provider, calls=2)


@sync_and_async
def test_several_pauses_are_resumed_at_once(provider, model, mode):
    provider.script(reply(tool_calls=[ToolCall()] * 3))
    provider.reply = reply(text="Done.")
    handler, helper = make_handler(max_cost=0.15, stop="before_limit"), make_agent(model, tools=[])
    delegate = make_tool(lambda: helper.invoke(QUESTION)["messages"][-1].text)
    agent = served(model, handler, BudgetMiddleware(handler, "interrupt"), tools=[delegate])
    state = run(mode, agent, QUESTION, THREAD)
    for cap in (0.15, 1):
        assert len(state["__interrupt__"]) == 3
        handler.max_cost = cap
        resume = Command(resume={pause.id: True for pause in state["__interrupt__"]})
        state = run(mode, agent, resume, THREAD)
    assert texts(state["messages"][2:]) == ["Done."] * 4
    assert_exact(handler, provider, calls=5)


class TestAFreeFallback:
    @pytest.fixture
    def free(self, provider):
        provider.reply = lambda request: reply(text=request["model"])
        return langchain_models.openai_chat(provider, model="free", stream_usage=True)

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("in_chains", [False, True])
    def test_answers_and_the_block_does_not_raise(self, provider, model, free, mode, in_chains):
        paid, free = (RunnableLambda(str) | each if in_chains else each for each in (model, free))
        with LangChainCostHandler(rates=RATES, max_cost=0):
            run(mode, paid.with_fallbacks([paid, free]), "Hi", using(Diary()))
            run(mode, RunnableLambda(str) | paid.with_fallbacks([free]), "Hi")
        assert [request["model"] for request in provider.requests] == ["free"] * 2

    def test_does_not_excuse_a_refusal_that_something_else_swallowed(self, model, free):
        chain = model.with_fallbacks([RunnableLambda(lambda _: "Sorry.")]) | free
        with pytest.raises(BudgetExceededError), LangChainCostHandler(rates=RATES, max_cost=0):
            answer = chain.invoke("Hi")
        assert answer.text == "free"

    @sync_and_async
    @either_order
    @pytest.mark.parametrize("on_limit", ["raise", "end", "interrupt"])
    def test_answers_under_the_middleware(self, model, free, mode, order, on_limit):
        handler = LangChainCostHandler(rates=RATES, max_cost=0)
        stack = [ModelFallbackMiddleware(free), BudgetMiddleware(handler, on_limit)][::order]
        with handler:
            state = run(mode, served(model, handler, *stack), QUESTION, THREAD)
        assert texts(state["messages"]) == ["Go", "free"]

    @sync_and_async
    def test_that_is_only_in_the_rates_changes_no_ending(self, model, mode):
        handler = LangChainCostHandler(rates=RATES, max_cost=0)
        agent = served(model, handler, BudgetMiddleware(handler, "end", message="Spent."))
        assert texts(run(mode, agent, QUESTION, THREAD)["messages"]) == ["Go", "Spent."]


@sync_and_async
def test_an_observer_changes_nothing(provider, model, mode):
    provider.script(reply(tool_calls=[ToolCall()]), reply(text="Done."))
    handler, refusals = make_handler(max_cost=0, stop="never"), []
    handler.tracker.on_refusal(refusals.append)
    state = run(mode, served(model, handler, BudgetMiddleware(handler, "end")), QUESTION, THREAD)
    assert texts(state["messages"][2:]) == ["pong", "Done."]
    assert len(refusals) == 3
    assert_exact(handler, provider, calls=2)


@sync_and_async
@either_order
def test_a_tools_refusal_is_raised_though_another_middleware_ends_the_agent(model, mode, order):
    handler = make_handler(max_cost=0.1)
    stack = [ModelCallLimitMiddleware(run_limit=1), BudgetMiddleware(handler)][::order]
    agent = served(model, handler, *stack)
    with pytest.raises(BudgetExceededError, match="The tool 'ping' was not run"):
        run(mode, agent, QUESTION, THREAD)
    assert_valid(saved(agent))


@sync_and_async
def test_the_middleware_alone_covers_other_middlewares_calls(provider, model, mode):
    handler = make_handler(max_cost=0.3)
    agent = make_agent(
        model,
        routing(model) if mode == "invoke" else screening(model),
        BudgetMiddleware(handler, "end"),
    )
    run(mode, agent, QUESTION)
    assert_exact(handler, provider, calls=3)
