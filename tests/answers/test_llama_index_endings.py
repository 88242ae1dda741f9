"""LlamaIndex's agents end, pause or raise at the cap, and lose no paid work."""

import json
from contextlib import suppress

import pytest
from llama_index.core.agent.workflow import AgentStream
from llama_index.core.extractors import KeywordExtractor, QuestionsAnsweredExtractor
from llama_index.core.ingestion import IngestionPipeline
from llama_index.core.schema import TextNode
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from pydantic import BaseModel

from executionkit_integrations import BudgetExceededError, CostTracker, Rates
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import Reply, ToolCall, llama_index_models, runaway

from .agents import Function, ReAct, Workflow

each_kind = pytest.mark.parametrize("kind", [Function, ReAct, Workflow])


def handler_of(tracker, **options):
    """Every call costs 0.1."""
    return LlamaIndexCostHandler(
        tracker, rates=Rates(input=0, output=0, per_request=0.1), **options
    )


@pytest.fixture
def llm(provider):
    return llama_index_models.openai_chat(provider)


@each_kind
@pytest.mark.parametrize(
    "options", [{}, {"stop": "next_call"}, {"on_limit": "end"}, {"on_limit": "answer"}]
)
async def test_a_stopped_question_leaves_the_memory_in_order(provider, llm, kind, options):
    agent, tracker = kind.agent(llm, [kind.tool(lambda: "Clue 17.")]), CostTracker(max_cost=0.2)
    context = Context(agent)
    with suppress(BudgetExceededError), handler_of(tracker, **options):
        await agent.run("First question.", ctx=context)
    provider.reply = Reply("Done.")
    assert str(await agent.run("Second question.", ctx=context)) == "Done."
    sent = provider.requests[-1]
    assert sent["messages"][-1]["content"] == "Second question."
    assert sent.text.index("First question.") < sent.text.index("Clue 17.")
    assert "budget_exceeded" not in json.dumps(sent)


@each_kind
async def test_end_streams_and_returns_its_message(provider, llm, kind):
    agent = kind.agent(llm, [kind.tool(lambda: "A page.")])
    with handler_of(
        CostTracker(max_cost=0.3), on_limit="end", message=lambda e: f"Spent {e.spent}."
    ):
        running = agent.run("Go.")
        deltas = [
            each.delta async for each in running.stream_events() if isinstance(each, AgentStream)
        ]
        result = kind.result(await running)
    assert (result.text, deltas[-1], result.figures["spent"]) == ("Spent 0.3.", "Spent 0.3.", 0.3)


@pytest.mark.parametrize("on_limit", ["raise", "end"])
async def test_a_tool_whose_charge_reaches_the_cap_keeps_its_result(provider, llm, on_limit):
    tracker = CostTracker(max_cost=0.5)
    agent = Function.agent(llm, [Function.tool(lambda: tracker.charge(1) or "Clue 17.")])
    context = Context(agent)
    with suppress(BudgetExceededError), handler_of(tracker, on_limit=on_limit, message="Spent."):
        await agent.run("Go.", ctx=context)
    memory = await context.store.get("memory")
    assert [each.content for each in await memory.aget() if each.role == "tool"] == ["Clue 17."]


async def test_a_parent_that_ends_keeps_what_its_sub_agent_found(provider, llm):
    sub_agent = Function.agent(llm, [Function.tool(lambda: "Clue 17.")])

    async def delegate():
        """Asks a colleague."""
        return str(await sub_agent.run("Dig."))

    with handler_of(CostTracker(max_cost=0.4), on_limit="end"):
        output = await Function.agent(llm, [delegate]).run("Go.")
    assert "Clue 17." in str(output.tool_calls[0].tool_output)


async def until_it_pauses(running):
    async for event in running.stream_events():
        if isinstance(event, InputRequiredEvent):
            return event
    return None


@each_kind
@pytest.mark.parametrize("spent_by", ["the model", "a tool"])
async def test_a_pause_survives_saving_and_loading_the_context(provider, llm, kind, spent_by):
    tracker, ran = CostTracker(max_cost=0.2), []
    fee = 0.1 if spent_by == "a tool" else 0
    agent = kind.agent(llm, [kind.tool(lambda: ran.append(tracker.charge(fee)) or "A page.")])
    handler = handler_of(tracker, on_limit="interrupt", message="Pay first.")
    with handler:
        running = agent.run("Go.")
        pause = await until_it_pauses(running)
        saved = json.dumps(running.ctx.to_dict())
        await running.cancel_run()
    assert (pause.prefix, pause.spent, pause.max_cost) == ("Pay first.", 0.2, 0.2)
    paid = len(provider.requests)
    provider.reply = Reply("Done.")
    with handler:
        running = agent.run(ctx=Context.from_dict(agent, json.loads(saved)))
        running.ctx.send_event(HumanResponseEvent(response="Not yet."))
        assert await until_it_pauses(running)  # The cap has not been raised.
        tracker.max_cost = 1
        running.ctx.send_event(HumanResponseEvent(response="Paid."))
        assert str(await running) == "Done."
    assert (len(provider.requests), len(ran)) == (paid + 1, paid)


@each_kind
async def test_a_new_question_takes_the_place_of_a_pause(provider, llm, kind):
    tracker, ran = CostTracker(max_cost=0.2), []
    agent = kind.agent(llm, [kind.tool(lambda: ran.append(1) or "Clue 17.")])
    context = Context(agent)
    with handler_of(tracker, on_limit="interrupt"):
        running = agent.run("First question.", ctx=context)
        await until_it_pauses(running)
        await running.cancel_run()
        running = agent.run("Second question.", ctx=context)
        await until_it_pauses(running)
        tracker.max_cost, provider.reply = 1, Reply("Done.")
        running.ctx.send_event(HumanResponseEvent(response="Paid."))
        assert str(await running) == "Done."
    sent = provider.requests[-1]
    assert (len(provider.requests), len(ran)) == (3, 1)
    assert sent["messages"][-1]["content"] == "Second question."
    assert sent.text.index("First question.") < sent.text.index("Clue 17.")


class Finding(BaseModel):
    animal: str


async def test_an_output_class_that_the_budget_cannot_fill_in_does_not_make_end_raise(llm):
    agent = Function.agent(llm, [Function.tool(lambda: "A page.")], output_cls=Finding)
    with (
        pytest.warns(UserWarning, match="structured output"),
        handler_of(CostTracker(max_cost=0.2), on_limit="end", message="Spent."),
    ):
        output = await agent.run("Go.")
    assert (str(output), output.structured_response) == ("Spent.", None)


async def test_it_pauses_before_it_fills_in_an_output_class(provider, llm):
    provider.reply, tracker = Reply(), CostTracker(max_cost=0.1)
    with handler_of(tracker, on_limit="interrupt"):
        running = Function.agent(llm, [], output_cls=Finding).run("Go.")
        assert await until_it_pauses(running)
        tracker.max_cost = 1
        running.ctx.send_event(HumanResponseEvent(response="Paid."))
        assert (await running).structured_response.keys() == {"animal"}


async def test_one_response_resumes_parallel_tools_and_a_later_pause_repeats_nothing(provider, llm):
    provider.reply = Reply(tool_calls=[ToolCall()] * 3)
    tracker, ran = CostTracker(max_cost=0.1), []
    agent = Function.agent(llm, [Function.tool(lambda: ran.append(1))])
    with handler_of(tracker, on_limit="interrupt"):
        running, pauses = agent.run("Go."), 0
        async for event in running.stream_events():
            if isinstance(event, InputRequiredEvent):
                pauses += 1
                tracker.max_cost = 0.1 + pauses / 10
                provider.reply = Reply("Done.") if pauses == 2 else provider.reply
                running.ctx.send_event(HumanResponseEvent(response="Paid."))
        assert str(await running) == "Done."
    assert (pauses, len(ran), len(provider.requests)) == (2, 6, 3)


async def test_outside_an_agent_it_raises(llm):
    with pytest.raises(BudgetExceededError), handler_of(CostTracker(max_cost=0), on_limit="answer"):
        llm.complete("Hello")


@pytest.mark.parametrize("method", ["run", "arun"])
async def test_a_refusal_is_never_cached_as_an_extractors_result(provider, llm, method):
    provider.reply = runaway()
    options = {"llm": llm, "raise_on_error": False, "show_progress": False, "max_retries": 2}
    pipeline = IngestionPipeline(
        transformations=[KeywordExtractor(**options), QuestionsAnsweredExtractor(**options)]
    )
    tracker = CostTracker(max_cost=0.8)

    async def ingest():
        documents = [TextNode(text=f"Text {n}", id_=str(n)) for n in range(5)]
        with handler_of(tracker):
            nodes = getattr(pipeline, method)(nodes=documents)
            return await nodes if method == "arun" else nodes

    with pytest.raises(BudgetExceededError):
        await ingest()
    tracker.max_cost = 10
    assert [len(node.metadata) for node in await ingest()] == [2] * 5
    assert {call.step for call in tracker.calls()} == {
        "KeywordExtractor",
        "QuestionsAnsweredExtractor",
    }


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"on_limit": "stop"}, ValueError),
        ({"message": 5}, TypeError),
        ({"final_prompt": 5}, TypeError),
    ],
)
def test_a_bad_argument_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        handler_of(None, **options)
