"""Structured calls, some of which fire no LLM event."""

import asyncio
import inspect

import pytest
from pydantic import BaseModel, ValidationError

from executionkit_integrations import BudgetExceededError, CostWarning
from tests.llama_index.helpers import (
    CALL,
    PROMPT,
    REPLY,
    City,
    Local,
    assert_exact,
    call,
    finish,
    make_handler,
)
from tests.loopback import Reply
from tests.loopback import llama_index_models as models

MODELS = [models.openai_chat, models.openai_responses, models.gemini]


async def predict(llm, prefix):
    method = getattr(llm, f"{prefix}structured_predict")
    if prefix.startswith("a"):
        return await finish(method(City, PROMPT))
    # Gemini's sync methods start a loop of their own.
    return await asyncio.to_thread(lambda: last(method(City, PROMPT)))


def last(result):
    return list(result)[-1] if inspect.isgenerator(result) else result


@pytest.mark.parametrize("prefix", ["", "a", "stream_", "astream_"])
@pytest.mark.parametrize("make", MODELS)
async def test_structured_predict_is_exact_and_capped(make, prefix, provider):
    llm = make(provider)
    with make_handler(max_cost=2 * CALL) as handler:
        assert isinstance(await predict(llm, prefix), BaseModel)
        for _ in range(2):
            with pytest.raises(BudgetExceededError):
                await predict(llm, prefix)
    assert_exact(handler, provider, calls=2)


@pytest.mark.parametrize("make", MODELS)
async def test_a_structured_model_counts_once_for_its_handler_or_the_inner_ones(make, provider):
    outer, inner = make_handler(), make_handler()
    llm = outer.attach(inner.attach(make(provider)).as_structured_llm(City))
    for method in ("achat", "acomplete", "astream_chat"):
        await call(llm, method)
    await asyncio.to_thread(llm.complete, "Hello")
    assert_exact(outer, provider, calls=4)
    assert_exact(inner, provider, calls=4)


def test_geminis_structured_stream_counts_when_it_is_read_after_its_block(provider):
    llm = models.gemini(provider)
    with make_handler() as first:
        first_stream = llm.stream_structured_predict(City, PROMPT)
    with make_handler() as second:
        second_stream = llm.stream_structured_predict(City, PROMPT)
    list(zip(first_stream, second_stream, strict=True))
    assert (first.tracker.total_cost, second.tracker.total_cost) == (CALL, CALL)


@pytest.mark.parametrize("make", [models.openai_responses, models.gemini])
def test_a_structured_reply_that_was_cut_short_is_still_exact(make, provider):
    provider.reply = Reply('{"name": "Par', **REPLY)
    with make_handler() as handler, pytest.raises(ValidationError):
        make(provider).structured_predict(City, PROMPT)
    assert_exact(handler, provider, calls=1)


async def test_eventless_calls_wait_for_each_other(provider):
    llm = models.openai_responses(provider)
    with make_handler(max_cost=2.5 * CALL) as handler:
        calls = (llm.astructured_predict(City, PROMPT) for _ in range(8))
        await asyncio.gather(*calls, return_exceptions=True)
    assert_exact(handler, provider, calls=3)


class Eventless(Local):
    def structured_predict(self, output_cls, prompt, llm_kwargs=None, **prompt_args):
        self.requests += 1
        return output_cls(name="Paris")

    def stream_structured_predict(self, output_cls, prompt, llm_kwargs=None, **prompt_args):
        yield output_cls(name="Paris")


@pytest.mark.parametrize("prefix", ["", "stream_"])
async def test_an_unknown_models_eventless_call_is_estimated(prefix):
    with make_handler() as handler, pytest.warns(CostWarning, match="estimate"):
        await predict(Eventless(), prefix)
    assert handler.tracker.usage.llm_calls == 1
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0


@pytest.mark.parametrize("make", [lambda _: Local(), models.openai_chat, models.gemini])
def test_a_structured_stream_that_is_never_read_costs_nothing(make, provider):
    with make_handler() as handler:
        make(provider).stream_structured_predict(City, PROMPT)
    assert_exact(handler, provider, calls=0)


def test_an_unknown_models_stream_that_does_fire_events_counts_once():
    class Overriding(Local):
        def stream_structured_predict(self, output_cls, prompt, llm_kwargs=None, **prompt_args):
            yield output_cls(name=self.complete("Hello").text)

    with make_handler() as handler:
        list(Overriding().stream_structured_predict(City, PROMPT))
    assert handler.tracker.total_cost == CALL


def test_an_unknown_models_eventless_call_is_refused_through_a_structured_model():
    llm = Eventless()
    with make_handler(max_cost=0), pytest.raises(BudgetExceededError):
        llm.as_structured_llm(City).complete("Hello")
    assert llm.requests == 0
