"""What changes a price beyond tokens in and out, on every API that reports it."""

import pytest

from executionkit_integrations import CostWarning, Rates
from tests.loopback import Reply
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.providers.recorded import RATES, TIERS

pytestmark = pytest.mark.filterwarnings("error::executionkit_integrations.CostWarning")

ALL_RATES = RATES | {"audio_output": 8e-5, "per_request": 0.002}
AUDIO = {"audio_input_tokens": 300, "audio_output_tokens": 10}
CACHED = {"cache_read_tokens": 400, "cache_write_5m_tokens": 100, "reasoning_tokens": 8}
BOTH_LIFETIMES = {"cache_write_5m_tokens": 100, "cache_write_1h_tokens": 200}


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
@pytest.mark.parametrize(
    ("api", "details"),
    [
        ("openai_chat", AUDIO),
        ("openai_chat", CACHED | {"tier": "priority"}),
        ("openai_chat", CACHED | {"tier": "flex"}),
        ("openai_responses", CACHED | {"tier": "priority"}),
        ("openai_responses", {"searches": 2}),
        ("bedrock", BOTH_LIFETIMES),
    ],
)
def test_the_total_equals_the_bill(provider, api, details, framework, streamed):
    provider.reply = Reply(input_tokens=1000, output_tokens=30, **details)
    options = {"stream_usage": True} if (framework, api) == (LangChain, "openai_chat") else {}
    with framework.handler(rates=Rates(**ALL_RATES, service_tiers=TIERS)) as handler:
        run(framework, getattr(framework.models, api)(provider, **options), streamed=streamed)
    factor = TIERS.get(details.get("tier"), 1)
    at_tier = {name: rate * (1 if "per_" in name else factor) for name, rate in ALL_RATES.items()}
    assert handler.tracker.total_cost == provider.cost(**at_tier)


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_anthropics_searches_count_in_langchain(provider, streamed):
    provider.reply = Reply(searches=3)
    with LangChain.handler(rates=Rates(**RATES)) as handler:
        run(LangChain, LangChain.models.anthropic(provider), streamed=streamed)
    assert provider.bill.searches == 3
    assert handler.tracker.total_cost == provider.cost(**RATES)


def test_a_stream_that_hides_its_cache_lifetimes_is_not_undercharged(provider):
    provider.reply = Reply(input_tokens=1000, cache_write_1h_tokens=900)
    block = {"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    model = LangChain.models.anthropic(provider)
    with LangChain.handler(rates=Rates(**RATES)) as watched:
        list(model.stream([{"role": "user", "content": [block]}]))
    assert (watched.tracker.total_cost, watched.tracker.estimated_part) == (
        provider.cost(**RATES),
        0,
    )

    provider.bill.clear()
    handler = LangChain.handler(rates=Rates(**RATES), watch="off")
    with handler, pytest.warns(CostWarning, match="1-h"):
        list(model.stream([{"role": "user", "content": [block]}]))
    assert handler.tracker.total_cost == handler.tracker.estimated_part == provider.cost(**RATES)


@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
@pytest.mark.parametrize(("tokens", "factor"), [(200_000, 1), (200_001, 2)])
def test_long_context_reprices_the_whole_request(provider, framework, tokens, factor):
    provider.reply = Reply(input_tokens=tokens, output_tokens=30)
    rates = Rates(input=1e-6, output=4e-6, long_context={200_000: Rates(input=2e-6, output=8e-6)})
    with framework.handler(rates=rates) as handler:
        run(framework, framework.models.gemini(provider), streamed=False)
    assert handler.tracker.total_cost == provider.cost(input=1e-6, output=4e-6) * factor


@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
def test_a_deployment_is_priced_by_the_model_that_served_it(provider, framework):
    provider.reply = Reply(model="gpt-4o-mini-2024-07-18")
    rates = {"*": Rates(input=1e-3, output=1e-3), "gpt-4o-mini": Rates(input=1e-6, output=2e-6)}
    with framework.handler(rates=rates) as handler:
        run(framework, framework.models.azure(provider), streamed=False)
    assert handler.tracker.total_cost == provider.cost(input=1e-6, output=2e-6)
