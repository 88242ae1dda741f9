"""What a report by call, step or label says of each framework's calls."""

import pytest
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnableParallel

from executionkit_integrations import CostTracker
from tests.answers import agents
from tests.core.clients import RATES, LangChain, frameworks
from tests.loopback import Reply, ToolCall
from tests.wire.helpers import CHAT, openai_client


@frameworks
def test_a_handlers_labels_are_on_its_calls_and_the_innermost_win(provider, framework):
    tracker = CostTracker()
    with (
        framework.Handler(tracker, **RATES, labels={"team": "a", "feature": "chat"}),
        framework.Handler(tracker, **RATES, labels={"feature": "search"}),
    ):
        framework(provider).ask()
        openai_client(provider).chat.completions.create(**CHAT)
    assert [call.labels for call in tracker.calls()] == [{"team": "a", "feature": "search"}] * 2


def test_in_langchain_labels_may_come_from_the_config(provider):
    handler = LangChain.Handler(**RATES, labels=lambda config: config["configurable"]["labels"])
    model = LangChain(provider).model.with_config(callbacks=[handler])
    model.invoke("Hi", {"configurable": {"labels": {"feature": "search"}}})
    with pytest.raises(TypeError, match="must be a str"):
        model.invoke("Hi", {"configurable": {"labels": {"feature": 7}}})
    assert [call.labels for call in handler.tracker.calls()] == [{"feature": "search"}]
    assert len(provider.requests) == 1


@frameworks
def test_bad_labels_are_refused_at_once(framework):
    with pytest.raises(ValueError, match="at most 16"):
        framework.Handler(**RATES, labels={str(n): "x" for n in range(17)})


@pytest.mark.parametrize("mode", ["invoke", "stream"])
def test_the_steps_of_a_plain_chain_have_names(provider, mode):
    model, handler = LangChain(provider).model, LangChain.Handler(**RATES)
    prompt = ChatPromptTemplate.from_template("{topic}")

    def review(reply):
        return model.invoke("Review.")

    chain = (
        prompt
        | model
        | RunnableLambda(review)
        | RunnableLambda(lambda _: {"topic": "foxes"})
        | RunnableParallel(title=prompt | model)
        | RunnableLambda(lambda _: {"topic": "foxes"})
        | (prompt | model).with_config(run_name="polish")
    )
    list(getattr(chain, mode)({"topic": "foxes"}, {"callbacks": [handler]}))
    steps = [call.step for call in handler.tracker.calls()]
    assert steps == ["chain step 2", "review", "title", "polish"]


@pytest.mark.parametrize("kind", [agents.LangChain, agents.Function, agents.ReAct])
async def test_a_call_names_the_tools_whose_results_were_new_in_it(provider, kind):
    action = Reply("Thought: More.\nAction: search\nAction Input: {}")
    provider.script(action if kind is agents.ReAct else Reply(tool_calls=[ToolCall()]))
    tracker, model = CostTracker(), kind.models.openai_chat(provider)
    await kind.start(model, [kind.tool(lambda: "A page.")], tracker, "raise")()
    assert [call.after for call in tracker.calls()] == [(), ("search",)]
