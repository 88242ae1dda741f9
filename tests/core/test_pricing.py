import warnings
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executionkit_integrations import (
    BudgetExceededError,
    CallUsage,
    CostWarning,
    Rates,
    UnknownModelError,
)
from executionkit_integrations._pricing.price import RatePrice
from executionkit_integrations._providers.counts import read_usage
from tests.core.calls import metered, spend, started

PROFILE = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1"
FULL = Rates.per_million(
    input=3,
    output=15,
    cache_read=0.3,
    cache_write=3.75,
    cache_write_1h=6,
    reasoning=20,
    audio_input=40,
    audio_output=80,
    image_output=30,
    per_request=0.001,
    per_search=0.01,
    long_context={200_000: Rates.per_million(input=6, output=22.5, cache_read=0.6)},
    service_tiers={"flex": 0.5, "us": 1.1, "fast": Rates.per_million(input=30, output=150)},
)


def cost(usage, rates=FULL):
    handler = metered(rates=rates)
    spend(handler, usage=usage)
    return handler.tracker.total_cost


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (CallUsage(1000, 100), 0.0055),
        (CallUsage(1000, 100, cache_read_tokens=600), 0.00388),
        (CallUsage(1000, 100, cache_write_tokens=600, cache_write_1h_tokens=200), 0.0064),
        (CallUsage(1000, 100, reasoning_tokens=60), 0.0058),
        (CallUsage(1000, 100, audio_input_tokens=100, audio_output_tokens=10), 0.00985),
        (CallUsage(1000, 100, image_output_tokens=100), 0.007),
        (CallUsage(1000, 100, searches=2), 0.0255),
        (CallUsage(200_000, 100), 0.6025),
        (CallUsage(200_001, 100, cache_read_tokens=200_000, searches=1), 0.133256),
        (CallUsage(1000, 100, service_tiers=("flex",), searches=1), 0.01325),
        (CallUsage(1000, 100, service_tiers=("fast", "us")), 0.0505),
        (CallUsage(1000, 100, stated_cost=9.0), 0.0055),
    ],
)
def test_each_token_is_charged_once(usage, expected):
    assert cost(usage) == expected


@given(
    st.lists(st.integers(0, 150_000), min_size=9, max_size=9),
    st.sets(st.sampled_from(["flex", "us", "fast"])),
)
def test_no_usage_costs_more_than_its_worst_case(counts, tiers):
    fresh, read, write, hour, audio, text, reasoning, speech, image = counts
    inputs, outputs = fresh + read + write + hour + audio, text + reasoning + speech + image
    usage = CallUsage(inputs, outputs, read, write + hour, reasoning, 0, hour, audio, speech, image)
    price = RatePrice("m", FULL)
    actual = price.cost("m", usage._replace(service_tiers=tuple(sorted(tiers))), [])
    assert 0 < actual <= price.worst_case("m", inputs, outputs)


@pytest.mark.parametrize(
    ("details", "advice"),
    [
        ({"cache_write_tokens": 500, "cache_write_1h_tokens": 100}, "cache_write="),
        ({"cache_read_tokens": 900}, "cache_read="),
        ({"audio_input_tokens": 5}, "audio_input="),
        ({"searches": 1}, "per_search="),
        ({"service_tiers": ("priority",)}, "service_tiers="),
    ],
)
def test_a_missing_rate_that_may_change_the_bill_warns_once(details, advice):
    handler = metered(rates=Rates(input=1e-6, output=0))
    with pytest.warns(CostWarning, match=advice) as caught:
        [spend(handler, usage=CallUsage(1000, **details)) for _ in range(3)]
    assert (len(caught), handler.tracker.total_cost) == (1, 0.003)


@pytest.mark.filterwarnings("error")
def test_free_input_needs_no_cache_rate():
    assert cost(CallUsage(1000, 10, cache_read_tokens=900), Rates(input=0, output=1e-4)) == 0.001


def test_a_warning_that_is_set_to_raise_loses_no_cost():
    handler = metered(rates=Rates(input=1e-6, output=0))
    with warnings.catch_warnings(action="error"), pytest.raises(CostWarning):
        spend(handler, usage=CallUsage(1000, searches=1))
    assert (handler.tracker.total_cost, handler.tracker.reserved) == (0.001, 0)


def test_a_stated_cost_is_taken_on_request_and_its_absence_is_an_estimate():
    handler = metered(rates=Rates(input=1e-6, output=0, stated_cost=True))
    own_key = {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}
    spend(handler, usage=read_usage({"prompt_tokens": 5, **own_key}))
    with pytest.warns(CostWarning, match="stated cost"):
        spend(handler, usage=CallUsage(1000))
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.301, 0.001)


@pytest.mark.parametrize(
    ("asked", "served", "key"),
    [
        ("gpt-4o", "", "gpt-4o"),
        ("gpt-4o-2024-08-06", "", "gpt-4o"),
        ("gpt-4o-2024-05-13", "", "gpt-4o-2024-05-13"),
        ("gpt-4o-mini", "", "gpt-4*"),
        ("gpt-5", "", "gpt-*"),
        ("claude@20250929", "", "claude"),
        ("claude[1m]", "", "claude[1m]"),
        ("claude1", "", "*"),
        ("GPT-4o", "", "gpt-4o"),
        ("openrouter/openai/gpt-4o-2024-08-06", "", "gpt-4o"),
        ("openai/gpt-4o-2024-05-13", "", "gpt-4o-2024-05-13"),
        ("openai/gpt-4o:nitro", "", "gpt-4o"),
        ("openai/gpt-4o-2024-05-13:floor", "", "gpt-4o-2024-05-13"),
        ("openai/gpt-5", "", "gpt-*"),
        ("azure/gpt-4o", "gpt-4o-2024-08-06", "gpt-4o"),
        ("azure/gpt-4o", "", "azure/gpt-4o"),
        (PROFILE, "claude", PROFILE),
        ("gpt-4o", "gpt-4o-2024-05-13", "gpt-4o-2024-05-13"),
        ("deployment", "gpt-4o-2024-08-06", "gpt-4o"),
        ("deployment", "gpt-4o", "gpt-4o"),
        ("router", "gpt-4o-2024-08-06", "gpt-4o"),
    ],
)
def test_the_best_match_wins_and_the_record_shows_it(asked, served, key):
    keys = ["gpt-*", "gpt-4*", "gpt-4o", "gpt-4o-2024-05-13", "claude", "claude[1m]", "deployment"]
    keys += ["azure/gpt-4o", PROFILE]
    handler = metered(rates=dict.fromkeys(keys, FULL), input_rate=0, output_rate=0)
    records = []
    handler.tracker.subscribe(records.append)
    spend(handler, model=asked, served=served)
    assert [(r.rate_key, r.model) for r in records] == [(key, served or asked)]


def test_a_model_with_no_rate_is_refused_with_the_line_to_add():
    with pytest.raises(UnknownModelError, match=r"rates\['gpt-4o-mini'\] = Rates.per_million\("):
        started(metered(rates={"gpt-4o": FULL}), model="gpt-4o-mini")


@pytest.mark.parametrize(
    "options", [{}, {"rates": FULL}, {"rates": {"*": FULL}}], ids=["pair", "one", "glob"]
)
def test_chat_rates_never_price_embeddings(options):
    handler = metered(**options)
    with pytest.warns(CostWarning, match="embedding_rate"):
        spend(handler, usage=CallUsage(embedding_tokens=50), embedding=True)
    assert "50 unpriced" in str(handler.tracker)
    assert handler.tracker.total_cost == 0
    with pytest.raises(UnknownModelError, match="embedding_rate"):
        started(metered(max_cost=1, **options), embedding=True, is_remote=True)


def test_a_pricing_function_prices_calls_and_cannot_make_one_free_in_silence():
    def price(model, usage):
        if usage.searches:
            raise KeyError("searches")
        return {"m": usage.output_tokens / 100}.get(model)

    handler = metered(rates=price)
    spend(handler, output=50, served="m-2026-01-01")
    with pytest.warns(CostWarning, match="'another' did the work of a call"):
        spend(handler, output=100, served="another")
    with pytest.warns(CostWarning, match="pricing function failed"):
        spend(handler, usage=CallUsage(10, 25, searches=1))
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (1.75, 1.25)
    with pytest.raises(UnknownModelError, match="gave no price for model 'other'"):
        started(handler, model="other")


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        # Gemini's OpenAI endpoint shows thinking only in the total.
        ({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 40}, CallUsage(5, 35)),
        (
            {
                "input_tokens": 229,
                "output_tokens": 5,
                "iterations": [
                    {"type": "compaction", "input_tokens": 55_196, "output_tokens": 100},
                    {"type": "message", "input_tokens": 229, "output_tokens": 5},
                ],
            },
            CallUsage(55_425, 105),
        ),
        (
            {"input_tokens": 3, "output_tokens": 1, "speed": "fast", "inference_geo": "us"},
            CallUsage(3, 1, service_tiers=("fast", "us")),
        ),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"prompt_tokens": -5, "completion_tokens": 9}, None),
        ({"prompt_tokens": "many"}, None),
        ({"prompt_tokens": float("inf")}, None),
        ({"tokens": 12}, None),
        ("12 tokens", None),
    ],
)
def test_odd_usage_is_read_or_left_to_an_estimate(usage, expected):
    assert read_usage(usage) == expected


def test_per_million_prices_that_look_per_token_warn_once():
    with pytest.warns(CostWarning, match=r"input=0.0000025 .* use Rates\(...\)") as caught:
        Rates.per_million(input=2.5e-6, output=10e-6)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("rates", "is_free"),
    [
        (Rates(input=0, output=0, cache_read=0, service_tiers={"flex": 0.5}), True),
        (Rates(input=0, output=0, per_search=0.01), False),
        (Rates(input=0, output=0, stated_cost=True), False),
        (Rates(input=0, output=0, long_context={1000: Rates(input=1e-6, output=0)}), False),
        (lambda model, usage: 0, False),
    ],
)
def test_only_a_model_whose_rates_are_all_zero_passes_a_spent_cap(rates, is_free):
    handler = metered(rates=rates, max_cost=0)
    with nullcontext() if is_free else pytest.raises(BudgetExceededError):
        spend(handler)
    assert handler.tracker.usage.llm_calls == is_free


@pytest.mark.filterwarnings("error")
def test_a_reranker_is_priced_by_its_search_units_or_its_tokens():
    rates = {
        "rerank-v3.5": Rates(input=0, output=0, per_search=0.002),
        "rerank-2": Rates.per_million(input=0.05, output=0),
    }
    handler = metered(rates=rates)
    spend(handler, model="rerank-v3.5", usage=CallUsage(searches=3), embedding=True)
    spend(handler, model="rerank-2", usage=CallUsage(embedding_tokens=1000), embedding=True)
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.00605, 0)


def test_the_embedding_rate_does_not_price_a_reranker():
    handler = metered(embedding_rate=1e-6)
    with pytest.warns(CostWarning, match="Reranker 'rerank-2' has no rate"):
        spend(handler, model="rerank-2", usage=CallUsage(embedding_tokens=50), embedding=True)
    assert "50 unpriced" in str(handler.tracker)
