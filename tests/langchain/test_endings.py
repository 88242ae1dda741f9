"""Streams, and calls that end badly. Nothing billed is free, and nothing stays reserved."""

import asyncio
from contextlib import aclosing, suppress

import openai
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import RunnableLambda, RunnableParallel
from pydantic import BaseModel

from executionkit_integrations import BudgetExceededError, CostWarning
from tests.loopback import Provider, langchain_models

from .helpers import (
    BOTH,
    QUESTION,
    V3_MODES,
    Guard,
    as_node,
    assert_estimated,
    assert_exact,
    auntil,
    collected,
    generate,
    make_agent,
    make_graph,
    make_handler,
    prompts,
    reply,
    run,
    totals,
    until,
    using,
    warns_of_estimate,
)

STREAMS = ["stream", "astream", "v2", *V3_MODES]


@pytest.mark.parametrize("mode", STREAMS)
def test_a_stream_without_usage_is_estimated_and_says_once_how_to_mend_it(provider, mode):
    model = langchain_models.openai_chat(provider)
    first, second = make_handler(stream_usage=False), make_handler()
    with pytest.warns(CostWarning, match="stream_usage=True") as caught:
        [run(mode, model, "Hi", using(first, second)) for _ in range(2)]
    assert [each.category for each in caught].count(CostWarning) == 1
    assert_estimated(first)
    assert first.tracker.usage.output_tokens == provider.bill.output_tokens


@pytest.mark.parametrize(
    ("factory", "mode"),
    [("openai_chat", mode) for mode in STREAMS]
    + [(name, mode) for name in ("anthropic", "openai_responses") for mode in STREAMS[::3]]
    + [("openai_completions", "stream")],
)
def test_a_runaway_stream_is_cut_at_the_cap(provider, factory, mode):
    provider.reply = reply(output_tokens=1000)
    model = getattr(langchain_models, factory)(provider, max_tokens=1000)
    handler = make_handler(max_cost=0.495)
    with provider.hold(after_chunks=150), warns_of_estimate():
        with pytest.raises(BudgetExceededError):
            run(mode, model, "Hi", using(handler))
        assert provider.bill.output_tokens <= 150  # The rest was never sent.
    assert_estimated(handler)
    assert handler.tracker.usage.output_tokens == 100


def test_next_call_lets_a_stream_finish(provider):
    provider.reply = reply(output_tokens=100)
    with make_handler(max_cost=0.2, stop="next_call") as handler:
        list(langchain_models.openai_chat(provider, stream_usage=True).stream("Hi"))
    assert_exact(handler, provider, calls=1)


def test_a_stream_that_is_left_is_charged_what_was_seen(provider, model):
    with provider.hold(after_chunks=5), make_handler() as handler, warns_of_estimate():
        stream = (chunk for chunk in model.stream("Hi") if chunk.text)
        assert all(next(stream) for _ in range(5))
        del stream
        until(lambda: collected(handler))
    assert_estimated(handler)
    assert handler.tracker.usage.output_tokens == 5


@pytest.mark.parametrize("kind", ["model", "chain", "events", "agent"])
async def test_an_async_stream_that_is_left_is_estimated(provider, model, kind):
    handler = make_handler()
    streams = {
        "model": lambda config: model.astream("Hi", config),
        "chain": lambda config: (model | StrOutputParser()).astream("Hi", config),
        "events": lambda config: model.astream_events("Hi", config),
        "agent": lambda config: make_agent(model).astream(QUESTION, config, stream_mode="messages"),
    }
    provider.reply = reply()
    with provider.hold(after_chunks=5), warns_of_estimate():
        async with aclosing(streams[kind](using(handler))) as stream:
            # Read all that has come: on Python 3.11, ChatOpenAI loses a cancel that meets a chunk.
            while "jumps" not in str(await anext(stream)):
                pass
        del stream
        await auntil(lambda: collected(handler))
    assert_estimated(handler)
    assert handler.tracker.usage.output_tokens == 5


def test_a_sync_agent_that_is_left_finishes_its_call(provider, model):
    handler = make_handler()
    stream = make_agent(model).stream(QUESTION, using(handler), stream_mode="messages")
    next(stream)
    stream.close()
    assert_exact(handler, provider, calls=1)


def test_a_sync_chain_that_is_left_finishes_its_call(provider, model):
    handler = make_handler()
    stream = (model | StrOutputParser()).stream("Hi", using(handler))
    next(stream)
    stream.close()
    assert_exact(handler, provider, calls=1)


def test_a_stream_that_is_never_read_costs_nothing(provider, model):
    handler = make_handler()
    streams = (
        model.stream("Hi", using(handler)),
        model.stream_events("Hi", using(handler), version="v3"),
    )
    assert (totals(handler), provider.requests) == ((0, 0, 0), [])
    del streams


def test_a_v3_stream_that_is_dropped_without_an_event_is_estimated(provider, model):
    handler = make_handler()
    with provider.hold(after_chunks=5), warns_of_estimate():
        next(iter(model.stream_events("Hi", using(handler), version="v3").text))
        until(lambda: collected(handler))
    assert_estimated(handler)


def test_an_async_v3_stream_delivers_the_reply_that_reaches_the_cap(provider, model):
    with make_handler(max_cost=0.1) as handler:
        assert run("async_v3", model, "Hi").text  # LangChain fires its end event afterwards.
        with pytest.raises(BudgetExceededError, match="was not sent"):
            run("async_v3", model, "Hi")
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("mode", [*BOTH, *STREAMS])
def test_a_dropped_connection_is_estimated(provider, model, mode):
    provider.reply = reply(drop=True)
    with make_handler() as handler, warns_of_estimate():  # noqa: SIM117
        with pytest.raises(Exception, match=r"Connection error|peer closed"):
            run(mode, model, "Hi")
    assert_estimated(handler)


@pytest.mark.parametrize("mode", [*BOTH, "stream"])
def test_a_client_timeout_is_estimated(provider, mode):
    model = langchain_models.openai_chat(provider, timeout=openai.Timeout(30, read=0.02))
    with provider.hold(), make_handler() as handler, warns_of_estimate():  # noqa: SIM117
        with pytest.raises(openai.APITimeoutError):
            run(mode, model, "Hi")
    assert_estimated(handler)


async def cancel_when(condition, coroutine):
    task = asyncio.ensure_future(coroutine)
    await auntil(condition)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("in_chain", [False, True])
async def test_a_cancelled_call_is_charged_its_expected_cost(provider, model, in_chain):
    handler = make_handler()
    runnable = model | StrOutputParser() if in_chain else model
    with provider.hold(), warns_of_estimate():
        await cancel_when(lambda: provider.requests, runnable.ainvoke("Hi", using(handler)))
        await auntil(lambda: collected(handler))
    assert_estimated(handler)
    assert handler.tracker.usage.output_tokens == 20


async def test_a_call_that_a_failing_sibling_node_cancels_is_estimated(provider, model):
    async def fail(state):
        await auntil(lambda: provider.requests)
        raise KeyError("sibling")

    handler = make_handler()
    with provider.hold(), warns_of_estimate():
        with suppress(KeyError):
            await make_graph(as_node(model), fail).ainvoke(QUESTION, using(handler))
        await auntil(lambda: collected(handler))
    assert_estimated(handler)


async def test_a_call_that_outlives_its_failed_chain_counts(provider, model):
    async def fail(text):
        await auntil(lambda: provider.requests)
        raise KeyError("sibling")

    with provider.hold(), make_handler() as handler, pytest.raises(KeyError):
        await RunnableParallel(a=model, b=RunnableLambda(fail)).ainvoke("Hi")
    await auntil(lambda: not handler.tracker.reserved)
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("mode", [*BOTH, "stream"])
@pytest.mark.parametrize("status", [400, 429, 500])
def test_a_rejected_request_is_free(provider, model, mode, status):
    provider.reply = reply(status=status)
    with make_handler() as handler, pytest.raises(openai.APIStatusError):
        run(mode, model, "Hi")
    assert totals(handler) == (0, 0, 0)


def test_each_attempt_of_with_retry_counts(provider, model):
    provider.script(reply(drop=True), reply(status=429))
    with make_handler() as handler, warns_of_estimate():
        model.with_retry(wait_exponential_jitter=False).invoke("Hi")
    spent, estimated, _ = totals(handler)
    assert handler.tracker.usage.llm_calls == 2
    assert (spent - estimated, len(provider.requests)) == (pytest.approx(0.1), 3)


def test_a_request_that_finds_no_server_is_free():
    with Provider() as gone:
        model = langchain_models.openai_chat(gone)
    with make_handler() as handler, pytest.raises(openai.APIConnectionError):
        model.invoke("Hi")
    assert totals(handler) == (0, 0, 0)


class Answer(BaseModel):
    number: int


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize(
    ("factory", "fields"),
    [
        ("openai_chat", {"finish_reason": "length"}),
        ("openai_chat", {"finish_reason": "content_filter"}),
        ("openai_chat", {"text": '{"number": "many"}'}),
        ("openai_responses", {"text": '{"number": "many"}'}),
    ],
)
def test_a_billed_reply_that_the_client_rejects_is_exact(provider, factory, fields, mode):
    provider.reply = reply(**fields)
    structured = getattr(langchain_models, factory)(provider).with_structured_output(Answer)
    with make_handler() as handler, pytest.raises((openai.OpenAIError, ValueError)):
        run(mode, structured, "Hi")
    assert_exact(handler, provider, calls=1)


def test_a_streamed_reply_that_the_client_rejects_is_estimated(provider, model):
    provider.reply = reply(text='{"number": 1', finish_reason="length")
    with make_handler(watch="off") as handler, warns_of_estimate():  # noqa: SIM117
        with pytest.raises(openai.LengthFinishReasonError):
            list(model.with_structured_output(Answer).stream("Hi"))
    assert_estimated(handler)


def test_a_streamed_reply_that_the_client_rejects_is_exact_on_the_wire(provider, model):
    provider.reply = reply(text='{"number": 1', finish_reason="length")
    with make_handler() as handler, pytest.raises(openai.LengthFinishReasonError):
        list(model.with_structured_output(Answer).stream("Hi"))
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("mode", [*BOTH, "stream"])
@pytest.mark.parametrize("around", ["chain", "block"])
def test_another_handler_that_refuses_a_start_leaves_nothing(provider, model, mode, around):
    handler, guard = make_handler(), Guard("on_chat_model_start")
    with pytest.raises(PermissionError) as held:  # noqa: PT012
        if around == "chain":
            run(mode, model | StrOutputParser(), "Hi", using(handler, guard))
        with handler:
            run(mode, model, "Hi", using(handler, guard))
    assert held.traceback
    assert (totals(handler), provider.requests) == ((0, 0, 0), [])


@pytest.mark.parametrize("method", ["generate", "agenerate"])
@pytest.mark.parametrize("factory", ["openai_chat", "openai_completions"])
def test_another_handler_that_refuses_a_later_prompt_leaves_nothing(provider, factory, method):
    class Censor(BaseCallbackHandler):
        raise_error = run_inline = True

        def on_llm_start(self, serialized, prompts, **kwargs):
            if "bad" in prompts[0]:
                raise PermissionError("Not allowed.")

    model = getattr(langchain_models, factory)(provider, callbacks=[Censor()])
    with pytest.raises(PermissionError), make_handler() as handler:
        generate(method, model, ["a", "bad", "c"])
    assert (totals(handler), provider.requests) == ((0, 0, 0), [])


@pytest.mark.parametrize("mode", [*BOTH, "stream", "astream"])
@pytest.mark.parametrize("order", [1, -1])
def test_another_handler_that_raises_at_the_end_hides_nothing(provider, model, mode, order):
    handler = make_handler()
    with pytest.raises(PermissionError):
        run(mode, model, "Hi", using(*[Guard("on_llm_end"), handler][::order]))
    assert_exact(handler, provider, calls=1)


def test_another_handler_that_raises_at_a_batchs_first_end_hides_nothing(provider, model):
    with pytest.raises(PermissionError), make_handler() as handler:
        model.generate(prompts("a", "b", "c"), callbacks=[Guard("on_llm_end")])
    assert_exact(handler, provider, calls=3)


def test_another_handler_that_raises_in_a_stream_leaves_an_estimate(model):
    with make_handler() as handler, warns_of_estimate(), pytest.raises(PermissionError):
        list(model.stream("Hi", using(Guard("on_llm_new_token"))))
    assert_estimated(handler)
