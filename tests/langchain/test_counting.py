"""Calls that are easy to count twice, or not at all."""

import asyncio
import gc
import uuid
import weakref
from contextlib import suppress

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from executionkit_integrations import BudgetExceededError, CostTracker, Rates
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import langchain_models

from .helpers import (
    BOTH,
    QUESTION,
    V3_MODES,
    as_node,
    assert_estimated,
    assert_exact,
    bill,
    generate,
    make_graph,
    make_handler,
    prompts,
    reply,
    run,
    totals,
    using,
    warns_of_estimate,
)

either_generate = pytest.mark.parametrize("method", ["generate", "agenerate"])


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("factory", ["openai_chat", "openai_responses", "openai_completions"])
def test_a_cache_hit_is_free(provider, factory, mode):
    model = getattr(langchain_models, factory)(provider, cache=InMemoryCache())
    with make_handler() as handler:
        for _ in range(3):
            run(mode, model, "Hi")
    assert_exact(handler, provider, calls=1)
    assert handler.tracker.usage.llm_calls == 1


def test_a_spent_budget_still_gets_a_cache_hit(provider):
    model = langchain_models.openai_chat(provider, cache=InMemoryCache())
    paid = model.invoke("Hi")
    assert model.invoke("Hi", using(make_handler(max_cost=0))).text == paid.text


@pytest.mark.parametrize("mode", V3_MODES)
def test_a_cache_hit_that_is_replayed_as_a_stream_is_not_cut(provider, mode):
    provider.reply = reply(output_tokens=100)
    model = langchain_models.openai_chat(provider, cache=InMemoryCache(), stream_usage=True)
    graph, handler = make_graph(as_node(model)), make_handler(max_cost=0.1)
    run(mode, graph, QUESTION)
    run(mode, graph, QUESTION, using(handler))
    assert (totals(handler), len(provider.requests)) == ((0, 0, 0), 1)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_paid_call_that_a_later_hit_marks_as_cached_still_counts(provider, streaming):
    options = {"cache": InMemoryCache(), "stream_usage": True, "streaming": streaming}
    handler = make_handler()
    generate("generate", langchain_models.openai_chat(provider, **options), "aa", handler)
    assert_exact(handler, provider, calls=1)


def test_choices_count_once(provider):
    with make_handler() as handler:
        langchain_models.openai_chat(provider, n=3).invoke("Hi")
    assert_exact(handler, provider, calls=1)
    assert handler.tracker.usage.output_tokens == 60


@pytest.mark.parametrize("mode", ["stream", "astream"])
def test_usage_repeated_on_every_chunk_counts_once(provider, model, mode):
    provider.reply = reply(usage="every_chunk")
    first, second = make_handler(), make_handler()
    run(mode, model, "Hi", using(first, second))
    assert_exact(first, provider, calls=1)
    assert_exact(second, provider, calls=1)


@pytest.mark.parametrize("mode", ["invoke", "stream"])
@pytest.mark.parametrize(
    ("factory", "details"),
    [
        ("openai_chat", {"tier": "priority", "cache_read_tokens": 60, "reasoning_tokens": 5}),
        ("openai_responses", {"tier": "flex", "cache_read_tokens": 60, "reasoning_tokens": 5}),
        ("anthropic", {"cache_read_tokens": 60, "cache_write_5m_tokens": 30}),
    ],
)
def test_details_that_langchain_renames_are_still_found(provider, factory, details, mode):
    provider.reply = reply(**details)
    options = {} if factory == "openai_responses" else {"stream_usage": True}
    handler = LangChainCostHandler(rates=lambda model, usage: 0.1)
    run(mode, getattr(langchain_models, factory)(provider, **options), "Hi", using(handler))
    for count in ("input", "output", "cache_read", "cache_write", "reasoning"):
        name = f"{count}_tokens"
        assert getattr(handler.tracker.usage, name) == getattr(provider.bill, name), name


def test_the_model_that_the_reply_names_sets_the_rate(provider):
    provider.reply = reply(model="gpt-4o-2024-08-06")
    rates = {"my-*": Rates(input=0, output=0), "gpt-4o": Rates(input=0.01, output=0)}
    with LangChainCostHandler(rates=rates) as handler:
        langchain_models.azure(provider).invoke("Hi")
    assert handler.tracker.total_cost == 1


@either_generate
@pytest.mark.parametrize(
    ("factory", "calls"), [("openai_chat", 3), ("openai_completions", 1), ("ollama_completions", 3)]
)
def test_a_batch_that_reaches_the_cap_counts_every_prompt(provider, method, factory, calls):
    options = {} if "ollama" in factory else {"max_tokens": 20}
    provider.reply = reply(input_tokens=10**6)
    handler = make_handler(max_cost=5)
    with pytest.raises(BudgetExceededError) as caught:
        generate(method, getattr(langchain_models, factory)(provider, **options), "abc", handler)
    assert caught.value.response is not None or factory == "ollama_completions"
    assert_exact(handler, provider, calls if method == "agenerate" and "chat" in factory else 1)


@either_generate
@pytest.mark.parametrize(("stop", "most"), [("at_limit", 0.3), ("before_limit", 0.25)])
@pytest.mark.parametrize("factory", ["openai_chat", "openai_completions"])
@pytest.mark.parametrize("watch", ["all", "off"])
def test_a_batch_that_does_not_fit_keeps_the_cap(provider, method, stop, most, factory, watch):
    model = getattr(langchain_models, factory)(provider, max_tokens=20)
    handler = make_handler(max_cost=0.25, stop=stop, watch=watch)
    with suppress(BudgetExceededError):
        generate(method, model, "abcdefgh", handler, make_handler(watch=watch))
    assert totals(handler) == (bill(provider), 0, 0)
    assert bill(provider) <= most


@pytest.mark.parametrize("factory", ["openai_chat", "openai_completions"])
async def test_async_batches_wait_for_each_other_and_not_for_themselves(
    provider, factory, store_url
):
    model = getattr(langchain_models, factory)(provider, max_tokens=1000)
    inputs = prompts(*"abc") if factory == "openai_chat" else list("abc")
    tracker = CostTracker(name=uuid.uuid4().hex, store=store_url, max_cost=5)
    handlers = [make_handler(tracker, max_wait=10), make_handler()]
    await asyncio.gather(*(model.agenerate(inputs, callbacks=handlers) for _ in range(3)))
    for handler in handlers:
        assert_exact(handler, provider, calls=9 if factory == "openai_chat" else 3)
    tracker.close()


@either_generate
@pytest.mark.parametrize(
    ("factory", "options"),
    [("openai_chat", {}), ("openai_completions", {"batch_size": 2}), ("ollama_completions", {})],
)
def test_a_batch_that_fails_half_way_counts_what_was_billed(provider, method, factory, options):
    provider.reply = lambda request: reply(status=400 if "bad" in request.text else None)
    model = getattr(langchain_models, factory)(provider, **options)
    handler = make_handler()
    with pytest.raises(Exception, match="asked for this error"):
        generate(method, model, ["a", "b", "bad", "d"], handler)
    assert provider.bill
    assert totals(handler) == (bill(provider), 0, 0)


def test_each_prompt_of_a_text_batch_is_paid_by_its_own_budget(provider):
    model = langchain_models.openai_completions(provider, max_tokens=20)
    parent = CostTracker()
    first, second = make_handler(parent.child()), make_handler(parent.child(max_cost=0.15))
    assert len(model.batch(["a", "b"], [using(first), using(second)])) == 2
    assert (totals(first), totals(second)) == ((0.1, 0, 0),) * 2
    second.tracker.max_cost = 0
    with pytest.raises(BudgetExceededError):
        model.batch(["a", "b"], [using(first), using(second)])
    assert parent.total_cost == bill(provider) == 0.3


class Wrapper(BaseChatModel):
    """Asks another model twice, and passes on the last reply."""

    inner: BaseChatModel
    _llm_type = "wrapper"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.inner.invoke(messages)
        return ChatResult(generations=[ChatGeneration(message=self.inner.invoke(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        for place, chunk in enumerate(self.inner.stream(messages)):
            if place == 1:
                self.inner.invoke(messages)
            yield ChatGenerationChunk(message=chunk)


class AsyncWrapper(Wrapper):
    async def _agenerate(self, messages, stop=None, **kwargs):
        await self.inner.ainvoke(messages)
        return ChatResult(generations=[ChatGeneration(message=await self.inner.ainvoke(messages))])


@pytest.mark.parametrize(
    ("kind", "mode"),
    [(Wrapper, "invoke"), (Wrapper, "ainvoke"), (Wrapper, "stream"), (AsyncWrapper, "ainvoke")],
)
def test_a_wrapper_model_counts_as_the_calls_that_it_makes(provider, model, kind, mode):
    # The wrapper has no limit, so its own reservation would block them.
    with make_handler(max_cost=1, max_wait=5) as handler:
        run(mode, kind(inner=model), "Hi")
    assert_exact(handler, provider, calls=2)


def test_a_wrappers_handler_pays_though_only_another_hears_the_inner_calls(provider):
    outer, inner = make_handler(), make_handler()
    wrapper = Wrapper(inner=langchain_models.openai_chat(provider, callbacks=[inner]))
    wrapper.invoke("Hi", using(outer))
    assert_exact(outer, provider, calls=2)
    assert_exact(inner, provider, calls=2)


def test_an_open_stream_is_not_taken_for_the_wrapper_of_another_call(provider):
    handler = make_handler()
    model = langchain_models.openai_chat(provider, callbacks=[handler], stream_usage=True)
    stream = model.stream("Hi")
    next(stream)
    Wrapper(inner=model).invoke("Hi")
    list(stream)
    assert_exact(handler, provider, calls=3)


@pytest.mark.parametrize(
    "usage", [None, "many", {"prompt_tokens": "x"}, {"prompt_tokens": -5, "completion_tokens": []}]
)
def test_a_reply_that_cannot_be_read_is_delivered_and_estimated(usage):
    class Odd(BaseChatModel):
        _llm_type = "odd"

        def _generate(self, messages, stop=None, **kwargs):
            generations = [ChatGeneration(message=AIMessage("Some words."))]
            return ChatResult(generations=generations, llm_output={"token_usage": usage})

    with make_handler() as handler, warns_of_estimate():
        assert Odd().invoke("Hi").text == "Some words."
    assert_estimated(handler)


def test_an_inline_image_is_not_sized_by_its_base64(provider, model):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**6}}
    with make_handler(max_cost=0.25, stop="before_limit") as handler:
        model.invoke([("user", [image])])
    assert_exact(handler, provider, calls=1)


def test_a_finished_run_does_not_keep_its_budget_alive(provider):
    request = CostTracker().child(max_cost=1)
    with LangChainCostHandler(request, input_rate=0, output_rate=1e-6):
        langchain_models.openai_chat(provider).invoke("Hello")
    assert request.total_cost > 0

    budget = weakref.ref(request._budget)
    del request
    gc.collect()
    assert budget() is None
