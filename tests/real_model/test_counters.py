"""Token totals against a real server's own counters. Run with -s to see the figures."""

import pytest

from executionkit_integrations import BudgetExceededError, Rates
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.real_model import server

RATES = {"rates": Rates(input=1e-6, output=4e-6, cache_read=1e-6)}


def assert_counted(handler, before):
    processed, generated = (now - then for now, then in zip(server.counters(), before, strict=True))
    usage = handler.tracker.usage
    print(f"\n{usage}; the server processed {processed} and generated {generated}")
    assert usage.input_tokens - usage.cache_read_tokens == processed > 0
    assert usage.output_tokens == generated > 0
    assert handler.tracker.estimated_part == 0


@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
def test_every_way_of_calling_adds_up_to_the_servers_counters(framework):
    model, before = server.chat_model(framework, max_tokens=12), server.counters()
    with framework.handler(**RATES) as handler:
        for streamed in (False, True):
            run(framework, model, streamed=streamed, prompt=f"Name a river. ({streamed})")
            fresh = server.chat_model(framework, max_tokens=12)  # An async client keeps its loop.
            run(framework, fresh, streamed=streamed, awaited=True, prompt="Name a colour.")
    assert_counted(handler, before)


@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
def test_a_loop_stops_within_one_call_of_the_cap(framework):
    model, before = server.chat_model(framework, max_tokens=12), server.counters()
    handler, records = framework.handler(**RATES, max_cost=0.0003), []
    handler.tracker.subscribe(records.append)
    with pytest.raises(BudgetExceededError), handler:
        list(map(framework.call, [model] * 20))
    assert 0.0003 <= handler.tracker.total_cost < 0.0003 + float(records[-1].cost)
    assert_counted(handler, before)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_anthropic_api_adds_up_too(streamed):
    model = LangChain.models.anthropic(server.url(), model=server.model_name(), max_tokens=12)
    before = server.counters()
    with LangChain.handler(**RATES) as handler:
        run(LangChain, model, streamed=streamed, prompt=f"Name a mountain. ({streamed})")
    assert_counted(handler, before)


@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
def test_direct_sdk_calls_add_up_through_the_watcher(framework):
    from anthropic import Anthropic
    from openai import OpenAI

    messages = [{"role": "user", "content": f"Name a lake, {framework.name}."}]
    request = {"model": server.model_name(), "messages": messages, "max_tokens": 12}
    chat = OpenAI(base_url=f"{server.url()}/v1", api_key="none").chat.completions
    claude = Anthropic(base_url=server.url(), api_key="none").messages
    before = server.counters()
    with framework.handler(**RATES) as handler:
        chat.create(**request)
        list(chat.create(**request, stream=True, stream_options={"include_usage": True}))
        claude.create(**request)
        list(claude.create(**request, stream=True))
    assert_counted(handler, before)
