"""The caller gets BudgetExceededError from everything, once, and nothing is sent after it."""

import asyncio
import inspect
import json

import pytest
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.chat_engine import SimpleChatEngine, context
from llama_index.core.extractors import KeywordExtractor
from llama_index.core.ingestion import IngestionPipeline
from llama_index.core.query_engine import RouterQueryEngine, SubQuestionQueryEngine
from llama_index.core.question_gen import LLMQuestionGenerator
from llama_index.core.schema import TextNode
from llama_index.core.selectors import LLMSingleSelector
from llama_index.core.tools import QueryEngineTool
from llama_index.core.workflow import Context, Event, StartEvent, StopEvent, Workflow, step
from workflows.retry_policy import retry_policy, stop_after_attempt, wait_fixed

from executionkit_integrations import BudgetExceededError
from tests.llama_index.helpers import (
    CALL,
    METHODS,
    REPLY,
    City,
    add,
    assert_exact,
    call,
    finish,
    make_handler,
    make_index,
)
from tests.loopback import Reply, ToolCall, react_runaway, runaway

# A chat engine's thread hands the error to its reader, and then dies of it too.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


def query_engine(llm, **options):
    return make_index().as_query_engine(llm=llm, **options)


def router(llm):
    tools = [QueryEngineTool.from_defaults(query_engine(llm))]
    return RouterQueryEngine(LLMSingleSelector.from_defaults(llm=llm), tools, llm=llm)


async def read(response):
    if inspect.iscoroutine(response):
        return await finish((await response).async_response_gen())
    return list(response.response_gen)


class Ask(Workflow):
    def __init__(self, ask):
        super().__init__()
        self.ask = ask

    @step
    async def answer(self, ev: StartEvent) -> StopEvent:
        return StopEvent(await finish(self.ask()))


class AskInSyncStep(Ask):
    @step
    def answer(self, ev: StartEvent) -> StopEvent:
        return StopEvent(self.ask())


class AskAgain(Ask):
    @step(retry_policy=retry_policy(wait=wait_fixed(0), stop=stop_after_attempt(3)))
    async def answer(self, ev: StartEvent) -> StopEvent:
        return StopEvent(await self.ask())


RUNS = {
    "query": lambda llm: query_engine(llm).query("Where?"),
    "aquery": lambda llm: query_engine(llm).aquery("Where?"),
    "streamed query": lambda llm: read(query_engine(llm, streaming=True).query("Where?")),
    "streamed aquery": lambda llm: read(query_engine(llm, streaming=True).aquery("Where?")),
    "query over async code": lambda llm: query_engine(
        llm, response_mode="accumulate", use_async=True
    ).query("Where?"),
    "router": lambda llm: router(llm).query("Where?"),
    "async router": lambda llm: router(llm).aquery("Where?"),
    "extractor": lambda llm: KeywordExtractor(llm=llm, show_progress=False)([TextNode(text="a")]),
    "workflow": lambda llm: Ask(lambda: llm.acomplete("Hello")).run(),
    "workflow that streams": lambda llm: Ask(lambda: llm.astream_complete("Hello")).run(),
    "workflow with a sync step": lambda llm: AskInSyncStep(lambda: llm.complete("Hello")).run(),
    "workflow with retries": lambda llm: AskAgain(lambda: llm.acomplete("Hello")).run(),
}
CHAT_ENGINES = {
    "simple": lambda llm: SimpleChatEngine.from_defaults(llm=llm),
    "context": lambda llm: make_index().as_chat_engine("context", llm=llm),
    "condense": lambda llm: make_index().as_chat_engine("condense_question", llm=llm),
    "default": lambda llm: make_index().as_chat_engine(llm=llm),
}
for name, make in CHAT_ENGINES.items():
    RUNS |= {
        f"{name} chat": lambda llm, make=make: make(llm).chat("Where?"),
        f"{name} achat": lambda llm, make=make: make(llm).achat("Where?"),
        f"{name} stream_chat": lambda llm, make=make: read(make(llm).stream_chat("Where?")),
        f"{name} astream_chat": lambda llm, make=make: read(make(llm).astream_chat("Where?")),
    }


@pytest.mark.parametrize("run", RUNS)
async def test_the_error_arrives_once_at_the_cap_and_at_each_later_call(run, provider, llm):
    async def attempt():
        await finish(RUNS[run](llm))

    handler = make_handler(max_cost=CALL, embedding_rate=0)
    for _ in range(2):
        with handler, pytest.raises(BudgetExceededError) as caught:
            await attempt()
        assert type(caught.value) is BudgetExceededError
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("run", RUNS)
async def test_a_refusal_at_the_models_start_arrives_too(run, provider, llm):
    make_handler(max_cost=0).attach(llm)
    with make_handler(embedding_rate=0), pytest.raises(BudgetExceededError):
        await finish(RUNS[run](llm))
    assert provider.requests == []


def test_a_chat_engines_thread_that_is_refused_early_raises_once(llm, monkeypatch):
    class Prompt(context.Thread):
        def start(self):
            super().start()
            self.join()

    monkeypatch.setattr(context, "Thread", Prompt)
    make_handler(max_cost=0).attach(llm)
    with make_handler(embedding_rate=0):
        response = CHAT_ENGINES["context"](llm).stream_chat("Where?")
        with pytest.raises(BudgetExceededError):
            list(response.response_gen)


@pytest.mark.parametrize("method", METHODS)
async def test_the_error_of_the_call_that_paid_carries_its_reply(method, provider, llm):
    provider.reply = Reply("Paid for", **REPLY)
    with make_handler(max_cost=CALL), pytest.raises(BudgetExceededError) as caught:
        await call(llm, method)
    assert "Paid for" in str(caught.value.response)
    assert (caught.value.spent, caught.value.max_cost) == (CALL, CALL)


AGENTS = {
    "FunctionAgent": (runaway, lambda **options: FunctionAgent(**options)),
    "ReActAgent": (react_runaway, lambda **options: ReActAgent(**options)),
    "AgentWorkflow": (runaway, lambda **options: AgentWorkflow([FunctionAgent(**options)])),
}


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("stop", ["at_limit", "next_call"])
@pytest.mark.parametrize("agent", AGENTS)
async def test_a_runaway_agent_stops_within_one_call(agent, stop, streaming, provider, llm):
    reply, make = AGENTS[agent]
    provider.reply, llm.max_tokens = reply(**REPLY), None
    with (
        make_handler(max_cost=2.5 * CALL, stop=stop) as handler,
        pytest.raises(BudgetExceededError),
    ):
        await make(tools=[add], llm=llm, streaming=streaming).run("Go")
    assert_exact(handler, provider, calls=3)


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_block_raises_when_an_agents_events_just_end(agent, provider, llm):
    reply, make = AGENTS[agent]
    provider.reply, llm.max_tokens = reply(**REPLY), None
    with pytest.raises(BudgetExceededError), make_handler(max_cost=2 * CALL) as handler:
        await finish(make(tools=[add], llm=llm).run("Go").stream_events())
    assert_exact(handler, provider, calls=2)


async def test_an_agent_that_is_streamed_and_then_awaited_raises_once(llm):
    with make_handler(max_cost=CALL):
        run = FunctionAgent(llm=llm).run("Go")
        await finish(run.stream_events())
        with pytest.raises(BudgetExceededError):
            await asyncio.wait_for(run, 30)


@pytest.mark.parametrize("return_direct", [False, True])
async def test_a_query_engine_tool_is_no_way_round(return_direct, provider, llm):
    provider.reply = runaway(**REPLY)
    tool = QueryEngineTool.from_defaults(query_engine(llm), return_direct=return_direct)
    handler = make_handler(max_cost=2 * CALL, embedding_rate=0)
    with pytest.raises(BudgetExceededError), handler:
        await FunctionAgent(tools=[tool], llm=llm).run("Go")
    assert_exact(handler, provider, calls=2)


async def test_an_agent_inside_a_tool_is_no_way_round(provider, llm):
    async def delegate() -> str:
        """Ask a colleague."""
        return str(await FunctionAgent(tools=[add], llm=llm).run("Go"))

    provider.reply = runaway(**REPLY)
    with make_handler(max_cost=3 * CALL) as handler, pytest.raises(BudgetExceededError):
        await FunctionAgent(tools=[delegate], llm=llm).run("Go")
    assert_exact(handler, provider, calls=3)


def sub_question_engine(provider, llm, **options):
    questions = [{"sub_question": f"Part {n}?", "tool_name": "facts"} for n in range(4)]
    provider.script(Reply(json.dumps(questions), **REPLY))
    llm.max_tokens = None
    return SubQuestionQueryEngine.from_defaults(
        [QueryEngineTool.from_defaults(query_engine(llm), name="facts")],
        llm=llm,
        question_gen=LLMQuestionGenerator.from_defaults(llm=llm),
        verbose=False,
        **options,
    )


@pytest.mark.parametrize(("method", "use_async"), [("query", 0), ("query", 1), ("aquery", 1)])
async def test_a_block_raises_what_a_sub_question_engine_swallowed(
    method, use_async, provider, llm
):
    engine = sub_question_engine(provider, llm, use_async=use_async)
    handler = make_handler(max_cost=2 * CALL, embedding_rate=0)
    answers = []
    with pytest.raises(BudgetExceededError), handler:
        answers.append(str(await finish(getattr(engine, method)("Why?"))))
    assert answers == ["Empty Response"]
    assert_exact(handler, provider, calls=2)


def test_raise_on_exit_can_be_turned_off(provider, llm):
    engine = sub_question_engine(provider, llm, use_async=False)
    with make_handler(max_cost=2 * CALL, embedding_rate=0, raise_on_exit=False):
        assert str(engine.query("Why?")) == "Empty Response"


def test_a_swallowed_error_is_raised_by_the_block_whose_cap_it_was(provider, llm):
    engine, answers = sub_question_engine(provider, llm, use_async=False), []
    with pytest.raises(BudgetExceededError), make_handler(max_cost=2 * CALL, embedding_rate=0):  # noqa: PT012
        with make_handler(embedding_rate=0):
            engine.query("Why?")
        answers.append("The inner block ended.")
    assert answers


def test_a_swallowed_error_is_not_raised_once_the_caller_has_had_another(provider, llm):
    engine = sub_question_engine(provider, llm, use_async=False)
    with make_handler(max_cost=2 * CALL, embedding_rate=0):
        engine.query("Why?")
        with pytest.raises(BudgetExceededError):
            llm.complete("Hello")


def test_a_swallowed_error_does_not_replace_the_users_own(provider, llm):
    engine = sub_question_engine(provider, llm, use_async=False)
    with pytest.raises(KeyError), make_handler(max_cost=2 * CALL, embedding_rate=0):
        {}[str(engine.query("Why?"))]


async def test_a_tools_own_cap_does_not_fail_the_run_around_it(provider, llm):
    async def research() -> str:
        """Look it up."""
        async with make_handler(max_cost=0):
            return (await llm.acomplete("Hello")).text

    provider.script(Reply(tool_calls=[ToolCall()], **REPLY))
    with make_handler(max_cost=1) as handler:
        await FunctionAgent(tools=[research], llm=llm).run("Go")
    assert_exact(handler, provider, calls=2)


@pytest.mark.filterwarnings("ignore:There was a problem with the generation of the structured")
async def test_a_block_raises_what_an_agents_output_step_swallowed(provider, llm):
    handler = make_handler(max_cost=CALL, stop="next_call")
    with pytest.raises(BudgetExceededError), handler:
        await FunctionAgent(llm=llm, output_cls=City).run("Go")
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("method", ["run", "arun"])
async def test_a_block_raises_what_an_extractor_swallowed(method, provider, llm):
    extractor = KeywordExtractor(llm=llm, show_progress=False, raise_on_error=False)
    pipeline = IngestionPipeline(transformations=[extractor], disable_cache=True)
    with pytest.raises(BudgetExceededError), make_handler(max_cost=0):
        await finish(getattr(pipeline, method)(nodes=[TextNode(text="Paris")]))
    assert provider.requests == []


async def test_parallel_refusals_behind_one_that_was_caught_are_not_raised_again(provider, llm):
    extractor = KeywordExtractor(llm=llm, show_progress=False)
    pipeline = IngestionPipeline(transformations=[extractor], disable_cache=True)
    before = asyncio.all_tasks()
    with make_handler(max_cost=2 * CALL) as handler:
        with pytest.raises(BudgetExceededError):
            await pipeline.arun(nodes=[TextNode(text=str(n)) for n in range(8)])
        await asyncio.gather(*asyncio.all_tasks() - before, return_exceptions=True)
    assert_exact(handler, provider, calls=2)


def test_calls_go_on_once_the_cap_is_raised(provider, llm):
    with make_handler(max_cost=0) as handler:
        with pytest.raises(BudgetExceededError):
            llm.complete("Hello")
        handler.max_cost = 1
        llm.complete("Hello")
    assert_exact(handler, provider, calls=1)


async def test_a_run_whose_parallel_steps_are_all_refused_raises_once(provider, llm):
    class Part(Event):
        pass

    class FanOut(Workflow):
        @step
        async def split(self, ctx: Context, ev: StartEvent) -> Part | None:
            for _ in range(4):
                ctx.send_event(Part())

        @step(num_workers=4)
        async def work(self, ev: Part) -> StopEvent:
            return StopEvent(await llm.acomplete("Hello"))

    with make_handler(max_cost=0), pytest.raises(BudgetExceededError):
        await FanOut().run()
    with pytest.raises(BudgetExceededError), make_handler(max_cost=0):
        await finish(FanOut().run().stream_events())
    assert provider.requests == []
