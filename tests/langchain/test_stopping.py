"""One error type stops every kind of run at its cap."""

import pickle

import pytest
from langchain_classic.agents import AgentExecutor, create_tool_calling_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from executionkit_integrations import BudgetExceededError, CostTracker, Rates, UnknownModelError
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import langchain_models

from .helpers import (
    BOTH,
    MODES,
    QUESTION,
    THREAD,
    V3_MODES,
    as_node,
    assert_exact,
    bill,
    make_agent,
    make_handler,
    make_tool,
    reply,
    run,
    using,
)


def chain(model):
    step = model | StrOutputParser()
    return step | step | step | step, "Go"


def agent(model):
    return make_agent(model), QUESTION


def graph(model):
    builder = StateGraph(MessagesState).add_node("think", as_node(model))
    return builder.add_edge(START, "think").add_edge("think", "think").compile(), QUESTION


def executor(model):
    prompt = ChatPromptTemplate([("user", "{input}"), ("placeholder", "{agent_scratchpad}")])
    tools = [make_tool()]
    planner = create_tool_calling_agent(model, tools, prompt)
    return AgentExecutor(agent=planner, tools=tools), {"input": "Go"}


RUNS = [(build, mode) for build in (chain, agent, graph, executor) for mode in MODES]
RUNS += [(build, mode) for build in (agent, graph) for mode in V3_MODES]


@pytest.mark.parametrize(("build", "mode"), RUNS)
def test_a_runaway_stops_less_than_one_call_past_the_cap(provider, model, build, mode):
    handler = make_handler(max_cost=0.15)
    with pytest.raises(BudgetExceededError) as caught:
        run(mode, *build(model), using(handler))
    assert_exact(handler, provider, calls=2)
    assert (caught.value.spent, caught.value.max_cost) == (0.2, 0.15)


@pytest.mark.parametrize(("build", "mode"), RUNS)
def test_a_refusal_in_a_block_reaches_the_caller_once(provider, model, build, mode):
    with make_handler(max_cost=0.1, stop="next_call") as handler:  # noqa: SIM117
        with pytest.raises(BudgetExceededError, match=r"was not (sent|run)"):
            run(mode, *build(model))
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("mode", MODES + V3_MODES)
def test_a_cap_of_zero_sends_nothing(provider, model, mode):
    with pytest.raises(BudgetExceededError):
        run(mode, model, "Hi", using(make_handler(max_cost=0)))
    assert not provider.requests


@pytest.mark.parametrize("mode", BOTH)
def test_the_call_that_reaches_the_cap_leaves_its_reply_on_the_error(provider, model, mode):
    handler = make_handler(CostTracker(name="nightly", max_cost=0.1))
    with pytest.raises(BudgetExceededError) as paid:
        run(mode, model, "Hi", using(handler))
    with pytest.raises(BudgetExceededError) as refused:
        run(mode, model, "Hi", using(handler))
    assert paid.value.response.generations[0][0].text.startswith("The quick")
    assert refused.value.response is None
    copy = pickle.loads(pickle.dumps(paid.value))
    assert (type(copy), copy.budget, copy.response) == (BudgetExceededError, "nightly", None)
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("mode", BOTH)
def test_langchain_logs_no_refusal_of_ours(model, mode, caplog):
    with make_handler(max_cost=0.1) as handler:
        for runnable, config in [(model, None), (model, using(handler)), (make_tool(), None)]:
            with pytest.raises(BudgetExceededError):
                run(mode, runnable, "Hi", config)
    assert caplog.messages == []


@pytest.mark.parametrize("mode", BOTH)
def test_langchain_still_logs_other_errors_in_callbacks(model, mode, caplog):
    class Theirs(BaseCallbackHandler):
        def on_llm_end(self, *args, **kwargs):
            CostTracker(max_cost=1).charge(1)

    class Broken(LangChainCostHandler):
        def on_llm_end(self, *args, **kwargs):
            super().on_llm_end(*args, **kwargs)
            raise KeyError("oops")

    run(mode, model, "Hi", using(Theirs()))
    with pytest.raises(KeyError):
        run(mode, model, "Hi", using(Broken(input_rate=0, output_rate=0)))
    logged = [message.split("(")[0] for message in caplog.messages]
    assert logged == [
        "Error in Theirs.on_llm_end callback: BudgetExceededError",
        "Error in Broken.on_llm_end callback: KeyError",
    ]


@pytest.mark.parametrize("include_raw", [False, True])
def test_structured_output_does_not_hide_the_error(provider, model, include_raw):
    class Answer(BaseModel):
        text: str

    structured = model.with_structured_output(Answer, include_raw=include_raw)
    handler = make_handler(max_cost=0.1)
    with pytest.raises(BudgetExceededError):
        structured.invoke("Hi", using(handler))
    assert_exact(handler, provider, calls=1)


def test_a_checkpointed_agent_resumes_without_paying_twice(provider, model):
    handler = make_handler(max_cost=0.1, stop="next_call")
    runaway = make_agent(model, checkpointer=InMemorySaver())
    with pytest.raises(BudgetExceededError):
        runaway.invoke(QUESTION, THREAD | using(handler))
    handler.max_cost = 0.2
    with pytest.raises(BudgetExceededError):
        runaway.invoke(None, THREAD | using(handler))
    kinds = [message.type for message in runaway.get_state(THREAD).values["messages"]]
    assert kinds == ["human", "ai", "tool", "ai"]
    assert_exact(handler, provider, calls=2)


def test_a_model_without_a_rate_is_refused_with_the_line_to_add(provider, model):
    handler = LangChainCostHandler(rates={"o3": Rates(input=1e-6, output=1e-6)})
    with pytest.raises(UnknownModelError, match=r"rates\['gpt-4o'\]"):
        model.invoke("Hi", using(handler))
    with pytest.raises(UnknownModelError, match="my-deployment"):
        langchain_models.azure(provider).invoke("Hi", using(handler))
    assert not provider.requests


def test_before_limit_never_passes_the_cap(provider, model):
    handler = make_handler(max_cost=0.35, stop="before_limit")
    with pytest.raises(BudgetExceededError, match="could cost"):
        make_agent(model).invoke(QUESTION, using(handler))
    assert_exact(handler, provider, calls=3)


@pytest.mark.parametrize("mode", ["invoke", "astream"])
@pytest.mark.parametrize("watch", ["all", "off"])
@pytest.mark.parametrize("factory", ["openai_chat", "openai_responses", "ollama", "bedrock"])
def test_before_limit_gives_a_call_a_limit_that_fits(provider, factory, watch, mode):
    provider.reply = reply(output_tokens=1000)
    model = getattr(langchain_models, factory)(provider)
    handler = make_handler(max_cost=0.5, stop="before_limit", watch=watch)
    run(mode, model, "Hi", using(handler))
    assert provider.requests[0].limit == 98
    assert handler.tracker.total_cost == bill(provider) < 0.5


def test_before_limit_says_how_to_give_a_limit_to_a_model_that_takes_none():
    handler = make_handler(max_cost=100, stop="before_limit")
    with pytest.raises(BudgetExceededError, match="Give the model max_tokens"):
        FakeListChatModel(responses=["Hello"]).invoke("Hi", using(handler))


@pytest.mark.parametrize(
    ("factory", "options", "bound"),
    [
        ("openai_chat", {"max_tokens": 9}, {"max_completion_tokens": 200}),
        ("openai_chat", {"max_tokens": 9, "extra_body": {"max_tokens": 200}}, {}),
        ("openai_chat", {"max_tokens": 20, "n": 10}, {}),
        ("openai_completions", {"max_tokens": 9}, {"max_tokens": 200}),
        ("ollama", {"num_predict": 200}, {}),
        ("bedrock", {"max_tokens": 200}, {}),
    ],
)
def test_before_limit_bounds_a_call_by_the_limit_that_is_sent(provider, factory, options, bound):
    model = getattr(langchain_models, factory)(provider, **options).bind(**bound)
    handler = make_handler(max_cost=0.99, stop="before_limit")
    provider.reply = reply(output_tokens=1000)
    model.invoke("Hi", using(handler))
    assert handler.tracker.total_cost == bill(provider) <= 0.99


def test_before_limit_sees_a_limit_given_to_a_text_models_generate(provider):
    model = langchain_models.openai_completions(provider, max_tokens=9)
    handler = make_handler(max_cost=0.5, stop="before_limit")
    model.generate(["Hi"], callbacks=[handler], max_tokens=200)
    assert provider.requests[0].limit == 98


@pytest.mark.parametrize("mode", BOTH)
def test_tools_are_refused_once_the_cap_is_reached(mode):
    ran = []
    tool = make_tool(lambda: ran.append(1))
    with pytest.raises(BudgetExceededError, match="The tool 'ping' was not run"):
        run(mode, tool, {}, using(make_handler(max_cost=0)))
    run(mode, tool, {}, using(make_handler(max_cost=1)))
    assert ran == [1]


@pytest.mark.parametrize("mode", BOTH)
def test_a_paid_tool_shares_the_agents_budget(provider, model, mode):
    handler = make_handler(max_cost=1)
    search = make_tool(lambda: handler.tracker.charge(0.4, step="search"))
    with pytest.raises(BudgetExceededError, match="charge that got there was recorded"):
        run(mode, make_agent(model, tools=[search]), QUESTION, using(handler))
    assert (handler.tracker.total_cost, len(provider.bill)) == (1, 2)


@pytest.mark.parametrize(("child_cap", "named", "calls"), [(0.1, "child", 2), (5, "team", 3)])
def test_the_tightest_cap_stops_a_sub_agent_and_is_named(provider, model, child_cap, named, calls):
    team = CostTracker(name="team", max_cost=0.3)
    child = team.child("child", max_cost=child_cap)

    def delegate():
        with make_handler(child):
            return make_agent(model).invoke(QUESTION)

    handler = make_handler(team)
    with pytest.raises(BudgetExceededError) as caught:
        make_agent(model, tools=[make_tool(delegate)]).invoke(QUESTION, using(handler))
    assert caught.value.budget == named
    assert child.usage.llm_calls == calls - 1
    assert_exact(handler, provider, calls)
