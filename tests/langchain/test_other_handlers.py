"""Other people's handlers hear what they would without ours, and see every run end."""

import asyncio
import gc
import warnings

import pytest
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

from executionkit_integrations import BudgetExceededError, CostWarning
from tests.core.calls import waiters
from tests.loopback import langchain_models

from .helpers import (
    BOTH,
    MODES,
    QUESTION,
    AsyncDiary,
    Diary,
    Guard,
    assert_exact,
    auntil,
    generate,
    make_agent,
    make_handler,
    make_tool,
    reply,
    run,
    totals,
    using,
    warns_of_estimate,
)


def diaries():
    return [Diary(), Diary(run_inline=True), AsyncDiary(), AsyncDiary(run_inline=True)]


def around(*handlers):
    """Every kind of handler on both sides of ours."""
    before, after = diaries(), diaries()
    return [*before, *handlers, *after], before + after


@pytest.fixture(autouse=True)
def nothing_is_logged_or_never_awaited(caplog):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield
        gc.collect(1)
    assert [
        str(each.message) for each in caught if each.category in (RuntimeWarning, CostWarning)
    ] == []
    assert [each for each in caplog.get_records("call") if "Not allowed" not in each.message] == []


@pytest.mark.parametrize("mode", [*MODES, "v3"])
def test_all_hear_the_end_of_the_call_that_reaches_the_cap(model, mode):
    handlers, others = around(make_handler(max_cost=0.1), make_handler())
    with pytest.raises(BudgetExceededError):
        run(mode, model, "Hi", using(*handlers))
    for diary in others:
        assert list(diary.runs.values()) == [["llm_start", "llm_end"]]


async def test_an_async_v3_stream_that_reaches_the_cap_ends_once(model):
    handlers, others = around(make_handler(max_cost=0.1))
    stream = await model.astream_events("Hi", using(*handlers), version="v3")
    await stream.output
    await auntil(lambda: len(asyncio.all_tasks()) == 1)
    for diary in others:
        assert list(diary.runs.values()) == [["llm_start", "llm_end"]]


@pytest.mark.parametrize("mode", [*MODES, "v3"])
def test_all_who_heard_a_refused_call_start_hear_its_error(model, mode):
    handlers, others = around(make_handler(), make_handler(max_cost=0))
    with pytest.raises(BudgetExceededError):
        run(mode, model, "Hi", using(*handlers))
    assert list(others[1].runs.values()) == [["llm_start", "llm_error"]]
    for diary in others:
        diary.assert_all_ended_once()


@pytest.mark.parametrize("mode", BOTH)
def test_all_who_heard_a_refused_tool_start_hear_its_error(mode):
    handlers, others = around(make_handler(max_cost=0))
    with pytest.raises(BudgetExceededError):
        run(mode, make_tool(), {}, using(*handlers))
    assert list(others[1].runs.values()) == [["tool_start", "tool_error"]]
    for diary in others:
        diary.assert_all_ended_once()


@pytest.mark.parametrize("method", ["generate", "agenerate"])
@pytest.mark.parametrize("cap", [0, 0.25, 0.8])
def test_every_run_of_a_chat_batch_ends(provider, model, method, cap):
    provider.reply = reply(input_tokens=1000)
    handlers, others = around(make_handler(max_cost=cap))
    with pytest.raises(BudgetExceededError):
        generate(method, model, "abcdefgh", *handlers, Guard("on_text"))
    assert others[1].runs
    for diary in others:
        diary.assert_all_ended_once()


@pytest.mark.parametrize("mode", ["batch", "abatch"])
@pytest.mark.parametrize("inline", [False, True])
def test_every_run_of_a_text_batch_ends_when_a_later_prompt_is_refused(provider, mode, inline):
    model, diary = langchain_models.openai_completions(provider), Diary(inline)
    roomy, spent = make_handler(), make_handler(max_cost=0)
    configs = [using(diary, roomy), using(diary, spent), using(diary, roomy)]
    with pytest.raises(BudgetExceededError):  # noqa: PT012
        result = getattr(model, mode)(list("abc"), configs)
        asyncio.run(result)
    assert diary.runs
    diary.assert_all_ended_once()


@pytest.mark.parametrize("mode", ["stream", "astream"])
def test_all_hear_the_error_of_a_stream_that_is_cut(provider, mode):
    provider.reply = reply(output_tokens=1000)
    handlers, others = around(make_handler(max_cost=0.495))
    with warns_of_estimate(), pytest.raises(BudgetExceededError):
        run(mode, langchain_models.openai_chat(provider), "Hi", using(*handlers))
    for diary in others:
        assert list(diary.runs.values()) == [["llm_start", "llm_error"]]


def test_every_run_of_a_batch_ends_when_one_of_its_streams_is_cut(provider):
    provider.script(reply(), reply(output_tokens=1000))
    model = langchain_models.openai_chat(provider, streaming=True, stream_usage=True)
    handlers, others = around(make_handler(max_cost=4.5))
    with warns_of_estimate(), pytest.raises(BudgetExceededError, match="was cut"):
        generate("generate", model.model_copy(update={"max_tokens": 950}), "ab", *handlers)
    for diary in others:
        assert len(diary.runs) == 2
        diary.assert_all_ended_once()


async def test_a_call_that_is_cancelled_while_it_waits_ends_for_all(provider):
    model = langchain_models.openai_chat(provider, max_tokens=1000)
    handler, diary = make_handler(max_cost=1), Diary(run_inline=True)
    with provider.hold():
        first = asyncio.create_task(model.ainvoke("Hi", using(handler)))
        await auntil(lambda: provider.requests)
        waiting = asyncio.create_task(model.ainvoke("Hi", using(diary, handler, Diary())))
        await auntil(lambda: waiters(handler))
        waiting.cancel()
        await asyncio.wait([waiting])
        # Older releases of LangChain give no last event for any call that is cancelled.
        uncapped = Diary(run_inline=True)
        sent = asyncio.create_task(model.ainvoke("Hi", using(uncapped)))
        await auntil(lambda: len(provider.requests) == 2)
        sent.cancel()
        await asyncio.wait([sent])
    await first
    assert list(diary.runs.values()) == list(uncapped.runs.values())


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("stop", ["at_limit", "next_call", "before_limit"])
@pytest.mark.parametrize("order", [1, -1])
def test_langchains_own_tracer_keeps_no_run_open(model, mode, stop, order):
    tracer = RunCollectorCallbackHandler()
    handlers = [tracer, make_handler(max_cost=0.15, stop=stop)][::order]
    with pytest.raises(BudgetExceededError):
        run(mode, make_agent(model), QUESTION, using(*handlers))
    assert (len(tracer.traced_runs), tracer.run_map) == (1, {})


@pytest.mark.parametrize("mode", ["ainvoke", "astream", "abatch"])
@pytest.mark.parametrize("kinds", [[Diary], [AsyncDiary], [Diary, lambda: Diary(run_inline=True)]])
def test_a_text_models_handlers_hear_what_they_would_without_ours(provider, mode, kinds):
    model = langchain_models.openai_completions(provider)
    alone, beside = [kind() for kind in kinds], [kind() for kind in kinds]
    run(mode, model, "Hi", using(*alone))
    with warnings.catch_warnings(action="ignore", category=CostWarning), make_handler():
        run(mode, model, "Hi", using(make_handler(), *beside))
    assert [list(each.runs.values()) for each in beside] == [
        list(each.runs.values()) for each in alone
    ]


def test_a_users_guard_stops_a_text_models_async_call(provider):
    guard, handler = Guard("on_llm_start"), make_handler()
    guard.run_inline = False
    with pytest.raises(PermissionError):
        run("ainvoke", langchain_models.openai_completions(provider), "Hi", using(handler, guard))
    assert (totals(handler), provider.requests) == ((0, 0, 0), [])


def test_a_text_batchs_handler_hears_each_prompt_once(provider):
    diary, handler = Diary(), make_handler()
    generate("agenerate", langchain_models.openai_completions(provider), "abc", diary, handler)
    assert list(diary.runs.values()) == [["llm_start", "llm_end"]] * 3
    assert_exact(handler, provider, calls=1)
