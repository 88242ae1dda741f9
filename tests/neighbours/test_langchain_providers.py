"""Providers whose figures LangChain passes on in its own way, with the watcher on and off."""

import pytest

from executionkit_integrations import CostWarning, Rates
from executionkit_integrations.langchain import LangChainCostHandler
from tests.langchain.helpers import (
    INPUT_RATE,
    OUTPUT_RATE,
    assert_exact,
    generate,
    make_handler,
    reply,
    run,
    totals,
    using,
)
from tests.loopback import langchain_models

on_and_off = pytest.mark.parametrize("watch", ["calls", "off"])


@pytest.fixture
def provider(provider):
    provider.reply = reply()
    return provider


@on_and_off
@pytest.mark.parametrize("method", ["generate", "agenerate"])
def test_groqs_batch_counts_each_prompts_details_once(provider, watch, method):
    provider.reply = reply(cache_read_tokens=60, reasoning_tokens=15)
    rates = Rates(input=INPUT_RATE, output=OUTPUT_RATE, cache_read=INPUT_RATE)
    handler = LangChainCostHandler(rates=rates, watch=watch)
    generate(method, langchain_models.groq(provider), "abc", handler)
    usage = handler.tracker.usage
    assert (usage.cache_read_tokens, usage.reasoning_tokens) == (180, 45)
    assert_exact(handler, provider, calls=3)


@on_and_off
def test_hugging_faces_model_is_found_by_its_name(provider, watch):
    handler = LangChainCostHandler(rates={"Qwen/*": Rates(input=0.01, output=0)}, watch=watch)
    langchain_models.hugging_face(provider).invoke("Hi", using(handler))
    assert totals(handler) == (1, 0, 0)


@on_and_off
@pytest.mark.parametrize("mode", ["invoke", "stream"])
def test_openrouters_stated_cost_is_kept(provider, watch, mode):
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120, "cost": 0.25}
    provider.reply = reply(stated_usage=usage)
    rates = Rates(input=1e-6, output=1e-6, stated_cost=True)
    handler = LangChainCostHandler(rates=rates, watch=watch)
    run(mode, langchain_models.openrouter(provider), "Hi", using(handler))
    assert totals(handler) == (0.25, 0, 0)


def test_coheres_used_tokens_are_not_called_exact(provider):
    handler = make_handler(watch="off")
    with pytest.warns(CostWarning, match="not those billed"):
        langchain_models.cohere(provider).invoke("Hi", using(handler))
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0
