"""Streams and calls that do not finish, and streams that outlive their block."""

import asyncio
import gc
import inspect

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from workflows.errors import WorkflowTimeoutError

from executionkit_integrations import BudgetExceededError, CostWarning
from tests.llama_index.helpers import (
    CALL,
    LONG_TOOL_CALL,
    MESSAGES,
    PROMPT,
    REPLY,
    WRITE,
    City,
    Local,
    assert_exact,
    finish,
    make_handler,
    make_index,
    until,
)
from tests.loopback import Reply
from tests.loopback import llama_index_models as models


def assert_estimated(handler, output_tokens):
    tracker = handler.tracker
    assert (tracker.usage.llm_calls, tracker.usage.output_tokens) == (1, output_tokens)
    assert tracker.estimated_part == tracker.total_cost
    assert tracker.reserved == 0


def read_words(stream, count):
    while count:
        count -= bool(next(stream).delta)


async def aread_words(stream, count):
    while count:
        count -= bool((await anext(stream)).delta)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_a_stream_left_half_way_is_charged_for_what_was_seen(closed, provider, llm):
    # No error may come from here, although the estimate passes the cap.
    with provider.hold(after_chunks=8), make_handler(max_cost=1e-6) as handler:
        stream = llm.stream_complete("Hello")
        read_words(stream, 5)
        assert handler.tracker.reserved > 0
        with pytest.warns(CostWarning, match="ended early"):  # noqa: PT031
            if closed:
                stream.close()
            del stream
        gc.collect()  # OpenAI's SDK 2.x leaves its stream in a cycle.
        provider.wait_idle()  # The connection has closed, so nothing of ours holds it.
    assert provider.bill.output_tokens < 20
    assert_estimated(handler, 5)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
async def test_an_async_stream_left_after_its_block_is_charged_to_it(closed, provider, llm):
    with make_handler() as handler:
        stream = await llm.astream_chat(MESSAGES)
        await aread_words(stream, 5)
    with pytest.warns(CostWarning, match="ended early"):  # noqa: PT031
        if closed:
            await stream.aclose()
        del stream
        await asyncio.sleep(0)
    assert_estimated(handler, 5)


def test_a_stream_left_after_its_usage_came_is_exact(provider, llm):
    with make_handler() as handler:
        for chunk in llm.stream_complete("Hello"):
            if chunk.raw.usage:
                break
    assert_exact(handler, provider, calls=1)


def test_a_stream_that_the_provider_broke_off_is_charged_for_what_was_seen(provider, llm):
    provider.reply = Reply(drop=True, **REPLY)
    with (
        make_handler() as handler,
        pytest.warns(CostWarning, match="ended early"),
        pytest.raises(Exception, match=r"(?i)connection"),
    ):
        list(llm.stream_complete("Hello"))
    provider.wait_idle()
    assert_estimated(handler, provider.bill.output_tokens)


@pytest.mark.parametrize("method", ["stream_chat", "astream_chat"])
@pytest.mark.parametrize(
    "make", [models.openai_chat, models.openai_responses, models.ollama, lambda _: Local()]
)
async def test_a_stream_that_is_never_read_and_never_sent_costs_nothing(make, method, provider):
    with make_handler(max_cost=1) as handler:
        stream = getattr(make(provider), method)(MESSAGES)
        if method == "astream_chat":
            stream = await stream
        assert handler.tracker.reserved > 0
        del stream
    assert_exact(handler, provider, calls=0)


def test_a_stream_that_is_sent_but_never_read_is_estimated(provider):
    llm = models.bedrock(provider, max_tokens=20)
    with make_handler() as handler, pytest.warns(CostWarning, match="ended early"):
        llm.stream_chat(MESSAGES)
    assert len(provider.requests) == 1
    assert_estimated(handler, 20)


async def test_bedrocks_thread_sends_an_async_stream_that_is_never_read(provider):
    llm = models.bedrock(provider, max_tokens=20)
    with provider.hold(), make_handler() as handler:
        stream = await llm.astream_chat(MESSAGES)
        await until(lambda: provider.requests)
        del stream
    await until(lambda: not handler.tracker.reserved)
    assert_exact(handler, provider, calls=1)


async def test_a_cancelled_call_is_charged_its_expected_cost(provider, llm):
    with provider.hold(), make_handler() as handler:
        task = asyncio.create_task(llm.acomplete("Hello"))
        await until(lambda: provider.requests)
        task.cancel()
        with pytest.warns(CostWarning, match="CancelledError"):
            await asyncio.wait([task])
    assert_estimated(handler, 20)


async def test_a_cancelled_agent_is_charged_for_what_was_seen(provider, llm):
    with provider.hold(after_chunks=5), make_handler() as handler:
        run = FunctionAgent(llm=llm).run("Hello")
        words = 0
        async for event in run.stream_events():
            if (words := words + bool(getattr(event, "delta", ""))) == 5:
                break
        with pytest.warns(CostWarning, match="ended early"):  # noqa: PT031
            await run.cancel_run()
            await until(lambda: not handler.tracker.reserved)
    assert_estimated(handler, 5)


async def test_an_agent_that_times_out_leaves_nothing_reserved(provider, llm):
    await FunctionAgent(llm=llm).run("Warm up")
    with provider.hold(), make_handler() as handler, pytest.warns(CostWarning):  # noqa: PT031
        with pytest.raises(WorkflowTimeoutError):
            await FunctionAgent(llm=llm, timeout=1).run("Hello")
        await until(lambda: not handler.tracker.reserved)
    assert_estimated(handler, 20)


def engine(llm):
    return make_index().as_query_engine(llm=llm, streaming=True)


async def response_of(made):
    response = await made
    return response.async_response_gen()


LATE = {
    "model": lambda llm: llm.stream_complete("Hello"),
    "async model": lambda llm: llm.astream_chat(MESSAGES),
    "prompt": lambda llm: llm.stream(PROMPT),
    "query engine": lambda llm: engine(llm).query("Where?").response_gen,
    "async query engine": lambda llm: response_of(engine(llm).aquery("Where?")),
    "chat engine": lambda llm: make_index().as_chat_engine(llm=llm).stream_chat("Hi").response_gen,
    "async chat engine": lambda llm: response_of(
        make_index().as_chat_engine(llm=llm).astream_chat("Hi")
    ),
    "structured": lambda llm: llm.stream_structured_predict(City, PROMPT),
    "async structured": lambda llm: llm.astream_structured_predict(City, PROMPT),
    "structured model": lambda llm: llm.as_structured_llm(City).astream_chat(MESSAGES),
}


@pytest.mark.parametrize("kind", LATE)
async def test_a_stream_made_in_a_block_counts_when_it_is_read_after_it(kind, provider, llm):
    with make_handler(embedding_rate=0) as handler:
        stream = LATE[kind](llm)
        if inspect.iscoroutine(stream):
            stream = await stream
    await finish(stream)
    llm.complete("Not in the block")
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (CALL, 0)
    assert handler.tracker.reserved == 0


async def test_a_late_stream_is_refused_in_another_thread_too(provider, llm):
    with make_handler(embedding_rate=0) as handler:
        response = engine(llm).query("Where?")
    handler.max_cost = 0
    with pytest.raises(BudgetExceededError):
        await asyncio.to_thread(list, response.response_gen)
    assert provider.requests == []


def test_a_call_between_two_chunks_is_not_taken_for_part_of_the_stream(provider, llm):
    with make_handler(embedding_rate=0) as handler:
        response = engine(llm).query("Where?")
    next(response.response_gen)
    llm.complete("Not in the block")
    list(response.response_gen)
    assert handler.tracker.total_cost == CALL


def test_a_stream_in_a_reference_cycle_is_settled_by_the_collector(llm):
    with make_handler() as handler:
        cycle = [llm.stream_complete("Hello")]
        cycle.append(cycle)
        read_words(cycle[0], 3)
    with pytest.warns(CostWarning):  # noqa: PT031
        del cycle
        gc.collect()
    assert_estimated(handler, 3)


@pytest.mark.parametrize(
    "make",
    [models.openai_chat, models.openai_responses, models.gemini, models.bedrock, models.ollama],
)
def test_the_estimate_of_a_stream_covers_its_tool_calls(make, provider):
    provider.reply = Reply("Writing.", [LONG_TOOL_CALL], usage="never")
    with make_handler() as handler, pytest.warns(CostWarning, match="no usage"):
        list(make(provider).stream_chat_with_tools([WRITE], user_msg="Write"))
    assert handler.tracker.usage.output_tokens == pytest.approx(
        provider.bill.output_tokens, rel=0.3
    )
