"""Under on_limit="answer", an agent ends with its model's own answer, within the cap."""

import asyncio
import json
from dataclasses import replace

import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    dynamic_prompt,
)
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from llama_index.core.agent.workflow import AgentWorkflow
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from pydantic import BaseModel

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import BudgetMiddleware, LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import Reply, ToolCall

from .agents import (
    ANSWER,
    ASKED_TO_ANSWER,
    RATES,
    Function,
    FunctionWhole,
    LangChain,
    LangChainStreamed,
    LangChainSync,
    ReAct,
    Workflow,
    bill,
    page,
    researcher,
)

both = pytest.mark.parametrize("kind", [LangChain, Function])


def start(kind, provider, tracker, *, size=20_000, api="openai_chat", model=None, **options):
    llm = getattr(kind.models, api)(provider, **model or {})
    return kind.start(llm, [kind.tool(lambda: page(size))], tracker, **options)


def assert_answered(result, provider, tracker):
    assert result.text == ANSWER
    assert result.figures["max_cost"] == tracker.max_cost
    assert tracker.total_cost == bill(provider) <= tracker.max_cost
    assert (tracker.estimated_part, tracker.reserved) == (0, 0)


@pytest.mark.parametrize(
    ("kind", "api"),
    [
        *((kind, "openai_chat") for kind in (LangChainSync, LangChainStreamed, FunctionWhole)),
        *((kind, "openai_chat") for kind in (ReAct, Workflow)),
        *((LangChain, api) for api in ("openai_responses", "anthropic", "gemini", "bedrock")),
        *((Function, api) for api in ("openai_responses", "gemini", "bedrock")),
    ],
)
async def test_each_agent_answers_on_each_provider(provider, kind, api):
    tracker, refusals = CostTracker(max_cost=0.4), []
    tracker.on_refusal(refusals.append)
    assert_answered(await start(kind, provider, tracker, api=api)(), provider, tracker)
    last = provider.requests[-1]
    assert len(provider.requests) > 3
    assert len(refusals) == 1
    if api == "bedrock":  # Its Llama and Mistral reject a text in one message with tools' results.
        assert [list(block) for block in last["messages"][-1]["content"]] == [["text"]]
    if kind is not ReAct:
        assert last.tools
        assert last.forbids_tools == (api != "bedrock")


@both
@pytest.mark.parametrize(("max_tokens", "least"), [(500, 0.8), (128_000, 0.7), (None, 0.7)])
async def test_it_uses_the_budget(provider, kind, max_tokens, least):
    tracker = CostTracker(max_cost=1)
    result = await start(kind, provider, tracker, size=2000, model={"max_tokens": max_tokens})()
    assert_answered(result, provider, tracker)
    assert tracker.total_cost >= least


@pytest.mark.parametrize("kind", [LangChain, Function, ReAct])
async def test_a_result_that_is_larger_than_the_budget_is_shortened_only_in_the_request(
    provider, kind
):
    tracker = CostTracker(max_cost=0.2)
    provider.reply = lambda request: replace(researcher()(request), input_tokens=request.size)
    result = await start(kind, provider, tracker, size=500_000)()
    assert_answered(result, provider, tracker)
    assert 30_000 < provider.requests[-1].size < 70_000
    kept = (
        result.whole["messages"][-2].text
        if kind is LangChain
        else str(result.whole.tool_calls[0].tool_output)
    )
    assert len(kept) == 500_000


@both
async def test_replies_that_use_up_their_limit_and_dense_input_stay_within_the_cap(provider, kind):
    def at_its_worst(request):
        return replace(
            researcher(calls=3)(request), input_tokens=request.size, output_tokens=request.limit
        )

    provider.reply, tracker = at_its_worst, CostTracker(max_cost=0.5)
    assert_answered(await start(kind, provider, tracker, size=3000)(), provider, tracker)


THINKING = {"thinking": {"type": "enabled", "budget_tokens": 5000}, "max_tokens": 20_000}


@pytest.mark.parametrize(
    ("kind", "api", "model"),
    [
        (LangChain, "anthropic", THINKING),
        (Function, "bedrock", THINKING),
        (LangChain, "gemini", {"thinking_budget": 5000}),
    ],
)
async def test_a_thinking_model_has_room_to_think_and_to_answer(provider, kind, api, model):
    tracker = CostTracker(max_cost=0.6)
    assert_answered(await start(kind, provider, tracker, api=api, model=model)(), provider, tracker)
    assert min(request.limit for request in provider.requests) >= 5000 + 2048


@pytest.mark.parametrize(
    ("kind", "api", "model"),
    [
        (LangChainSync, "gemini", {}),
        (LangChain, "anthropic", {"thinking": {"type": "adaptive"}, "max_tokens": 20_000}),
        (Function, "openai_responses", {"model": "gpt-5"}),
        (Function, "gemini", {"max_tokens": 20_000}),  # It raises at a reply that was cut.
    ],
)
async def test_a_step_that_our_limit_cuts_in_its_thoughts_does_not_end_the_run(
    provider, kind, api, model
):
    provider.reply = lambda request: replace(researcher()(request), reasoning_tokens=4500)
    tracker = CostTracker(max_cost=0.8)
    assert_answered(await start(kind, provider, tracker, api=api, model=model)(), provider, tracker)
    assert [request.limit < 4500 for request in provider.requests].count(True) == 1
    assert len(provider.requests) > 3


async def test_a_reply_that_the_users_own_limit_cuts_is_left_alone(provider):
    provider.reply, tracker = Reply(reasoning_tokens=4500), CostTracker(max_cost=5)
    result = await start(LangChain, provider, tracker, model={"max_tokens": 3000})()
    assert (result.text, len(provider.requests)) == ("", 1)


async def test_several_runs_on_one_budget_each_answer(provider, store_url):
    tracker = CostTracker(name="acme", max_cost=1, store=store_url)
    asks = [start(kind, provider, tracker) for kind in (LangChain, LangChainSync, Function, ReAct)]
    results = await asyncio.gather(*(ask() for ask in asks))
    assert [result.text for result in results] == [ANSWER] * 4
    assert tracker.total_cost == bill(provider) <= 1
    assert tracker.reserved == 0
    tracker.close()


@both
async def test_an_answer_that_was_kept_back_is_sent_though_a_charge_has_passed_the_cap(
    provider, kind
):
    tracker = CostTracker(max_cost=0.5)
    paid = kind.tool(lambda: tracker.charge(5) or page(50_000))
    result = await kind.start(kind.models.openai_chat(provider), [paid], tracker)()
    assert (result.text, len(provider.requests)) == (ANSWER, 2)
    assert "The fox ran on." in provider.requests[-1].text


@both
async def test_an_agent_that_finishes_by_itself_is_left_alone(provider, kind):
    provider.script(Reply(tool_calls=[ToolCall()]), Reply("Done."))
    tracker = CostTracker(max_cost=10)
    result = await start(kind, provider, tracker, model={"max_tokens": 8000})()
    assert (result.text, result.figures, tracker.reserved) == ("Done.", None, 0)
    assert [request.limit for request in provider.requests] == [8000, 8000]


@both
async def test_a_budget_that_pays_for_one_short_answer_buys_it(provider, kind):
    tracker = CostTracker(max_cost=0.01)
    result = await start(kind, provider, tracker, final_prompt="Give a final answer now!")()
    assert_answered(result, provider, tracker)
    assert "Give a final answer now!" in provider.requests[0].text


@both
@pytest.mark.parametrize("cap", [0, 0.001])
async def test_it_ends_if_not_even_an_answer_fits(provider, kind, cap):
    result = await start(kind, provider, CostTracker(max_cost=cap), message="Spent.")()
    assert (result.text, result.figures["max_cost"], provider.requests) == ("Spent.", cap, [])


@pytest.mark.parametrize("kind", [LangChain, Function, ReAct])
async def test_it_ends_if_the_model_calls_a_tool_anyway(provider, kind):
    action = Reply("Thought: More.\nAction: search\nAction Input: {}")
    provider.reply = action if kind is ReAct else Reply(tool_calls=[ToolCall()])
    tracker = CostTracker(max_cost=0.2)
    result = await start(kind, provider, tracker, api="bedrock", message="Spent.")()
    assert result.text == "Spent."
    assert ["final answer" in request.text for request in provider.requests].count(True) == 1
    assert (tracker.total_cost, tracker.reserved) == (bill(provider), 0)


@both
async def test_what_was_kept_counts_as_taken_and_costs_nothing_if_the_run_fails(provider, kind):
    tracker, reserved = CostTracker(max_cost=1), []
    provider.script(Reply(tool_calls=[ToolCall()]), Reply(status=400))
    search = kind.tool(lambda: reserved.append(tracker.reserved))
    with pytest.raises(openai.BadRequestError):
        await kind.start(kind.models.openai_chat(provider), [search], tracker)()
    assert reserved[0] > 2048 * RATES["output_rate"]
    assert (tracker.total_cost, tracker.reserved) == (bill(provider), 0)


class Finding(BaseModel):
    animal: str


@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
async def test_langchains_response_format_is_filled_in(provider, strategy):
    provider.reply = lambda request: (
        Reply() if ASKED_TO_ANSWER in request.text else researcher()(request)
    )
    tracker = CostTracker(max_cost=0.3)
    result = await start(
        LangChain, provider, tracker, agent={"response_format": strategy(Finding)}
    )()
    assert isinstance(result.whole["structured_response"], Finding)
    assert result.figures
    assert tracker.total_cost == bill(provider) <= 0.3


async def test_it_ends_if_the_answer_is_cut_and_so_does_not_fit_the_response_format(provider):
    provider.reply, tracker = Reply('{"animal": "' + "fox " * 5000), CostTracker(max_cost=0.02)
    agent = {"response_format": ProviderStrategy(Finding)}
    result = await start(LangChain, provider, tracker, agent=agent, message="Spent.")()
    assert (result.text, len(provider.requests)) == ("Spent.", 1)


@pytest.mark.parametrize(
    ("kind", "size"), [(Function, 500_000), (Workflow, 20_000), (ReAct, 500_000)]
)
async def test_llama_indexs_output_class_is_filled_in(provider, kind, size):
    formats = "<current_conversation>"
    provider.reply = lambda request: Reply() if formats in request.text else researcher()(request)
    tracker = CostTracker(max_cost=0.4)
    result = await start(kind, provider, tracker, size=size, agent={"output_cls": Finding})()
    assert_answered(result, provider, tracker)
    assert result.whole.structured_response.keys() == {"animal"}
    assert ANSWER in provider.requests[-1].text


@both
async def test_parallel_tools_that_call_models_leave_the_answer(provider, kind):
    tracker, model = CostTracker(max_cost=0.5), kind.models.openai_chat(provider)
    provider.reply = lambda request: (
        researcher(calls=4)(request)
        if request.tools
        else Reply("A summary.", output_tokens=request.limit)
    )
    summarise = kind.tool(
        lambda: str((model.invoke if kind is LangChain else model.complete)("Sum up."))
    )
    assert_answered(await kind.start(model, [summarise], tracker)(), provider, tracker)
    assert tracker.total_cost > 0.35


@both
@pytest.mark.parametrize("inner", ["answer", "raise"])
async def test_a_sub_agent_leaves_its_parent_an_answer_and_its_work(provider, kind, inner):
    tracker, model = CostTracker(max_cost=0.5), kind.models.openai_chat(provider)
    search = kind.tool(lambda: "Clue 17. " + page(20_000))
    if kind is LangChain and inner == "raise":
        plain = create_agent(model, [search])
        delegate = kind.tool(lambda: plain.invoke({"messages": ["Dig."]}), "delegate")
    elif kind is LangChain:
        delegate = kind.tool(
            lambda: asyncio.run(kind.start(model, [search], tracker)()).text, "delegate"
        )
    else:
        sub_agent = kind.agent(model, [search])

        async def delegate():
            """Asks a colleague."""
            return str(await sub_agent.run("Dig."))

    assert_answered(await kind.start(model, [delegate], tracker)(), provider, tracker)
    gave_its_own = kind is Function or inner == "answer"
    assert (ANSWER if gave_its_own else "Clue 17.") in provider.requests[-1].text


THREAD = {"configurable": {"thread_id": "1"}}


def middleware_of(tracker):
    return BudgetMiddleware(LangChainCostHandler(tracker, **RATES), "answer")


@pytest.mark.parametrize("order", [1, -1])
def test_a_fallback_on_either_side_answers_and_the_thread_goes_on(provider, order):
    provider.reply = lambda request: (
        researcher()(request) if request.api == "anthropic" else Reply(status=400)
    )
    tracker = CostTracker(max_cost=0.25)
    fallback = ModelFallbackMiddleware(LangChain.models.anthropic(provider))
    agent = create_agent(
        LangChain.models.openai_chat(provider),
        [LangChain.tool(lambda: page(20_000))],
        middleware=[fallback, middleware_of(tracker)][::order],
        checkpointer=InMemorySaver(),
    )
    assert_answered(
        LangChain.result(agent.invoke({"messages": ["Go."]}, THREAD)), provider, tracker
    )
    assert provider.requests[-1].forbids_tools
    tracker.max_cost, provider.reply = 5, Reply("Done.")
    assert agent.invoke({"messages": ["And?"]}, THREAD)["messages"][-1].text == "Done."
    assert ANSWER in provider.requests[-1].text
    assert ASKED_TO_ANSWER not in provider.requests[-1].text


def test_it_allows_for_what_middleware_inside_it_adds(provider):
    tracker = CostTracker(max_cost=0.5)
    agent = create_agent(
        LangChain.models.openai_chat(provider, max_tokens=500),
        [LangChain.tool(lambda: "A page.")],
        middleware=[middleware_of(tracker), dynamic_prompt(lambda request: page(150_000))],
    )
    assert_answered(LangChain.result(agent.invoke({"messages": ["Go."]})), provider, tracker)


@both
async def test_a_paused_run_keeps_nothing_back_until_its_tools_go_on(provider, kind):
    tracker, model = CostTracker(max_cost=0.3), kind.models.openai_chat(provider)
    provider.reply = lambda request: (
        researcher()(request) if request.tools else Reply("More.", output_tokens=request.limit)
    )

    async def spend():
        while True:
            await (model.ainvoke if kind is LangChain else model.acomplete)("Write.")

    if kind is LangChain:
        middleware = [HumanInTheLoopMiddleware({"search": True}), middleware_of(tracker)]
        search = kind.tool(lambda: asyncio.run(spend()))
        agent = create_agent(model, [search], middleware=middleware, checkpointer=InMemorySaver())
        await agent.ainvoke({"messages": ["Go."]}, THREAD)
        assert tracker.reserved == 0
        approval = Command(resume={"decisions": [{"type": "approve"}]})
        result = await agent.ainvoke(approval, THREAD)
    else:

        async def search(context: Context):
            """Asks first."""
            asking = InputRequiredEvent(prefix="May I?")
            await context.wait_for_event(HumanResponseEvent, waiter_event=asking, waiter_id="1")
            await spend()

        async with LlamaIndexCostHandler(tracker, **RATES, on_limit="answer"):
            running = kind.agent(model, [search]).run("Go.")
            async for event in running.stream_events():
                if isinstance(event, InputRequiredEvent):
                    assert tracker.reserved == 0
                    running.ctx.send_event(HumanResponseEvent(response="Yes."))
            result = await running
    assert_answered(kind.result(result), provider, tracker)


async def test_a_stream_that_is_left_and_a_cancelled_run_keep_nothing_back(provider):
    tracker = CostTracker(max_cost=1)
    model, tools = LangChain.models.openai_chat(provider), [LangChain.tool(lambda: "A page.")]
    agent = create_agent(model, tools, middleware=[middleware_of(tracker)])
    steps = agent.stream({"messages": ["Go."]})
    next(steps)
    assert tracker.reserved > 0
    del steps
    assert tracker.reserved == 0
    in_a_tool = asyncio.Event()

    async def wait():
        """Waits."""
        in_a_tool.set()
        await asyncio.Event().wait()

    agent = create_agent(model, [wait], middleware=[middleware_of(tracker)])
    running = asyncio.create_task(agent.ainvoke({"messages": ["Go."]}))
    await in_a_tool.wait()
    running.cancel()
    await asyncio.wait([running])
    assert (tracker.total_cost, tracker.reserved) == (bill(provider), 0)


async def test_a_hand_off_keeps_the_promise(provider):
    model, search = Function.models.openai_chat(provider), Function.tool(lambda: page(20_000))
    agents = [
        Function.agent(model, [search], name=name, description=name) for name in ("lead", "helper")
    ]
    provider.script(
        Reply(tool_calls=[ToolCall("handoff", {"to_agent": "helper", "reason": "Dig."})])
    )
    provider.reply, tracker = researcher(tool_name="search"), CostTracker(max_cost=0.3)
    async with LlamaIndexCostHandler(tracker, **RATES, on_limit="answer"):
        output = await AgentWorkflow(agents, root_agent="lead").run("Research foxes.")
    assert_answered(Function.result(output), provider, tracker)
    assert output.current_agent_name == "helper"


@pytest.mark.parametrize("kind", [LangChain, Function])
async def test_before_limit_goes_by_the_earlier_calls_true_count(provider, kind):
    tracker, model = CostTracker(max_cost=1), kind.models.openai_chat(provider, max_tokens=500)
    tools = [kind.tool(lambda: page(20_000))]
    with pytest.raises(BudgetExceededError):  # noqa: PT012
        if kind is LangChain:
            handler = LangChainCostHandler(tracker, **RATES, stop="before_limit")
            create_agent(model, tools).invoke({"messages": ["Go."]}, {"callbacks": [handler]})
        else:
            await kind.start(model, tools, tracker, "raise", stop="before_limit")()
    assert 0.8 <= tracker.total_cost == bill(provider) <= 1


async def test_the_figures_are_plain_json(provider):
    result = await start(Function, provider, CostTracker(max_cost=0.1, per="day"))()
    assert json.loads(json.dumps(result.figures)).keys() == {
        "budget",
        "spent",
        "max_cost",
        "resets_at",
    }


@both
async def test_runs_take_their_answers_one_by_one_from_a_cap_that_holds_only_one(provider, kind):
    tracker = CostTracker(max_cost=0.008)
    provider.reply = Reply(ANSWER, input_tokens=100, output_tokens=20, delay=0.1)
    ask = start(kind, provider, tracker, model={"max_tokens": 50})
    assert [each.text for each in await asyncio.gather(ask(), ask())] == [ANSWER] * 2
    assert tracker.total_cost == bill(provider) <= 0.008
