"""deepagents summarizes in middleware around ours, and runs its sub-agents without ours."""

import pytest
from deepagents import create_deep_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler
from tests.answers import agents
from tests.langchain.helpers import BOTH, assert_valid, bill, kinds, make_handler, reply, run
from tests.loopback import Reply, ToolCall, langchain_models

pytestmark = pytest.mark.parametrize("mode", BOTH)

ANN = {"configurable": {"thread_id": "1", "user_id": "ann"}}
LONG = {"messages": [(role, "word " * 2000) for role in ["user", "ai"] * 10] + [("user", "Go")]}


@pytest.fixture
def ann():
    return CostTracker(name="acme").child("ann", max_cost=0)


@pytest.fixture
def build(provider, ann):
    def build(on_limit):
        provider.reply = reply(text="Done.")
        model = langchain_models.openai_chat(provider, profile={"max_input_tokens": 50_000})
        handler = make_handler(lambda config: {"ann": ann}[config["configurable"]["user_id"]])
        middleware = [BudgetMiddleware(handler, on_limit, message="Spent.")]
        agent = create_deep_agent(model, middleware=middleware, checkpointer=InMemorySaver())
        return agent.with_config(callbacks=[handler])

    return build


def texts(agent):
    return [message.text for message in agent.get_state(ANN).values["messages"]]


HISTORY = [text for _, text in LONG["messages"]]


def test_a_refused_summary_raises(provider, build, mode):
    agent = build("raise")
    with pytest.raises(BudgetExceededError):
        run(mode, agent, LONG, ANN)
    assert (texts(agent), provider.requests) == (HISTORY, [])


def test_a_refused_summary_ends(provider, build, mode):
    agent = build("end")
    run(mode, agent, LONG, ANN)
    assert (texts(agent), provider.requests) == ([*HISTORY, "Spent."], [])


def test_a_refused_summary_pauses(provider, build, ann, mode):
    agent = build("interrupt")
    for question in (LONG, Command(resume=True)):
        [pause] = run(mode, agent, question, ANN)["__interrupt__"]
        assert (pause.value["budget"], texts(agent)) == ("ann", HISTORY)
    ann.credit(1)
    run(mode, agent, Command(resume=True), ANN)
    assert texts(agent) == [*HISTORY, "Done."]
    assert ann.total_cost == bill(provider) == 0.2


@pytest.mark.parametrize("on_limit", ["raise", "end", "interrupt"])
def test_a_refused_sub_agent(provider, build, ann, mode, on_limit):
    agent = build(on_limit)
    task = ToolCall("task", {"description": "Look.", "subagent_type": "general-purpose"})
    provider.script(reply(tool_calls=[task]), reply(tool_calls=[ToolCall("ls", {"path": "/"})]))
    ann.credit(0.2)
    question = {"messages": [("user", "Go")]}
    if on_limit == "raise":
        with pytest.raises(BudgetExceededError):
            run(mode, agent, question, ANN)
    elif on_limit == "end":
        assert kinds(run(mode, agent, question, ANN)) == ["human", "ai", "tool", "ai"]
        assert texts(agent)[-1] == "Spent."
    else:
        assert run(mode, agent, question, ANN)["__interrupt__"]
        ann.credit(1)
        assert run(mode, agent, Command(resume=True), ANN)["messages"][-1].text == "Done."
    assert_valid(agent.get_state(ANN).values["messages"])
    assert ann.total_cost == bill(provider) == (0.4 if on_limit == "interrupt" else 0.2)


def test_a_sub_agent_that_runs_away_leaves_room_for_the_answer(provider, mode):
    task = ToolCall("task", {"description": "Look.", "subagent_type": "general-purpose"})
    provider.script(Reply("I will send a helper.", tool_calls=[task]))
    provider.reply = agents.researcher(tool_name="search")
    handler = LangChainCostHandler(max_cost=0.4, **agents.RATES)
    agent = create_deep_agent(
        langchain_models.openai_chat(provider),
        [agents.LangChain.tool(lambda: agents.page(20_000))],
        middleware=[BudgetMiddleware(handler, "answer")],
    )
    messages = run(mode, agent, {"messages": [("user", "Go")]}, {})["messages"]
    assert_valid(messages)
    assert messages[-1].text == agents.ANSWER
    assert 0.1 < handler.tracker.total_cost == agents.bill(provider) <= 0.4


def test_a_parent_that_ends_gets_what_its_parallel_sub_agents_said_and_found(provider, mode):
    task = ToolCall("task", {"description": "Look.", "subagent_type": "general-purpose"})
    provider.script(Reply(tool_calls=[task] * 2))
    provider.reply = Reply("A fox, I think.", tool_calls=[ToolCall("search")])
    agent = create_deep_agent(
        langchain_models.openai_chat(provider, max_tokens=50),
        [agents.LangChain.tool(lambda: "Clue 17.")],
        middleware=[BudgetMiddleware(LangChainCostHandler(max_cost=0.1, **agents.RATES), "end")],
    )
    messages = run(mode, agent, {"messages": [("user", "Go")]}, {})["messages"]
    assert [each.text[:25] for each in messages[2:4]] == ["A fox, I think.\n\nClue 17."] * 2


def test_a_refused_summary_is_followed_by_the_answer(provider, mode):
    research = agents.researcher(tool_name="search")
    provider.reply = lambda request: research(request) if request.tools else Reply("A summary.")
    handler = LangChainCostHandler(max_cost=0.4, **agents.RATES)
    agent = create_deep_agent(
        langchain_models.openai_chat(provider, profile={"max_input_tokens": 25_000}),
        [agents.LangChain.tool(lambda: agents.page(20_000))],
        middleware=[BudgetMiddleware(handler, "answer")],
    )
    messages = run(mode, agent, {"messages": [("user", "Go")]}, {})["messages"]
    assert_valid(messages)
    assert messages[-1].text == agents.ANSWER
    assert handler.tracker.total_cost == agents.bill(provider) <= 0.4
