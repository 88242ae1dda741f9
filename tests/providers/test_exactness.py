"""A cost is exact only if every part of the reply has a rate, and its counts add up."""

import json
import warnings

import pytest
from google.genai.types import Modality
from langchain_core.messages import HumanMessage

from executionkit_integrations import CostWarning, Rates
from tests.loopback import Reply
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.providers.hard_replies import gemini_stream
from tests.wire.helpers import cost_warnings

both_frameworks = pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
whole_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
# The counts are read from the HTTP reply, so the other two pairings would show nothing more.
two_ways = pytest.mark.parametrize(
    ("framework", "streamed"), [(LangChain, True), (LlamaIndex, False)]
)

CHEAP = Rates.per_million(input=1, output=2, cache_read=1)
DEAR = Rates.per_million(input=10, output=20)
PROFILE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
ARN = "arn:aws:bedrock:us-east-1:123456789012"
COUNTS = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
RESPONSE_COUNTS = {
    "input_tokens": 1000,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens": 100,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 1100,
}
GEMINI_COUNTS = {"promptTokenCount": 1000, "candidatesTokenCount": 100, "totalTokenCount": 1100}
SEARCHED = {"groundingMetadata": {"webSearchQueries": ["foxes"]}}
READ_A_PAGE = {"urlContextMetadata": {"urlMetadata": [{"retrievedUrl": "https://example.com"}]}}


@pytest.fixture
def charge(provider):
    """Makes a call twice. Returns the cost of one, whether it is exact, and the warnings."""

    def call_twice(framework, api, reply, rates, streamed=False, **options):
        provider.reply = reply
        if (framework, api) == (LangChain, "openai_chat"):
            options["stream_usage"] = True
        model = getattr(framework.models, api)(provider, **options)
        records = []
        with (
            warnings.catch_warnings(record=True) as caught,
            framework.handler(rates=rates) as handler,
        ):
            warnings.simplefilter("always", CostWarning)
            handler.tracker.subscribe(records.append)
            for _ in range(2):
                run(framework, model, streamed=streamed)
        assert handler.tracker.estimated_part in (0, handler.tracker.total_cost)
        assert [record.estimated for record in records] == [handler.tracker.estimated_part > 0] * 2
        warned = [str(each.message) for each in caught if each.category is CostWarning]
        return handler.tracker.total_cost / 2, not handler.tracker.estimated_part, warned

    return call_twice


def tokens(**fields):
    return Reply(input_tokens=1000, output_tokens=100, **fields)


@both_frameworks
@pytest.mark.parametrize(
    ("served", "rates", "cost"),
    [
        ("big-2025-01-01", {"gpt-4o": CHEAP, "big": DEAR}, 0.012),
        ("big-one", {"gpt-4o": CHEAP, "big-*": DEAR}, 0.012),
        ("gpt-4o-2024-08-06", {"gpt-4o": CHEAP, "gpt-*": DEAR}, 0.0012),
        ("openai/gpt-4o-2024-08-06", {"gpt-4o": CHEAP}, 0.0012),
        ("gpt-5", {"gpt-*": CHEAP}, 0.0012),
        ("anything", CHEAP, 0.0012),
    ],
)
def test_the_model_that_answered_sets_the_rate(charge, framework, served, rates, cost):
    assert charge(framework, "openai_chat", tokens(model=served), rates) == (cost, True, [])


@both_frameworks
@pytest.mark.parametrize("others", [{}, {"*": DEAR}, {"gpt-*": DEAR}])
def test_another_model_with_no_key_is_charged_as_the_one_asked_for(charge, framework, others):
    rates = {"gpt-4o": CHEAP, **others}
    cost, exact, [warning] = charge(framework, "openai_chat", tokens(model="gpt-4o-mini"), rates)
    assert (cost, exact) == (0.0012, False)
    assert "rates['gpt-4o-mini']" in warning


@two_ways
@pytest.mark.parametrize("others", [{}, {"gpt-4": Rates.per_million(input=30, output=60)}])
def test_an_azure_deployments_key_is_its_price(charge, framework, others, streamed):
    rates = {"my-deployment": Rates.per_million(input=10, output=30), **others}
    assert charge(framework, "azure", tokens(model="gpt-4"), rates, streamed) == (0.013, True, [])


@pytest.mark.parametrize(
    ("deployment", "rates"),
    [
        ("model-router", {"model-router": DEAR}),
        ("picker", {"picker": Rates.per_million(input=10, output=20, router_input=0)}),
        ("gpt-prod", {"gpt-*": DEAR}),
    ],
)
def test_on_azure_a_router_or_a_pattern_gives_way_to_the_model(charge, deployment, rates):
    rates, options = rates | {"nano": CHEAP}, {"azure_deployment": deployment}
    assert charge(LangChain, "azure", tokens(model="nano"), rates, **options) == (0.0012, True, [])


@whole_and_streamed
@pytest.mark.parametrize(
    ("asked", "key", "cost"),
    [
        (PROFILE, PROFILE, 0.012),
        (PROFILE, "us.anthropic.*", 0.012),
        (PROFILE, "*claude*", 0.0012),
        (f"{ARN}:inference-profile/{PROFILE}", PROFILE, 0.012),
        (
            f"{ARN}:default-prompt-router/anthropic.claude:1",
            f"{ARN}:default-prompt-router/*",
            0.0012,
        ),
    ],
)
def test_a_bedrock_ids_key_is_its_price(charge, asked, key, cost, streamed):
    reply, rates = (
        tokens(model="claude-sonnet-4-5"),
        {key: DEAR, "claude-sonnet-4-5": CHEAP, "claude-sonnet-*": CHEAP},
    )
    charged = charge(LangChain, "bedrock_invoke", reply, rates, streamed, model=asked)
    assert charged == (cost, True, [])


@both_frameworks
def test_a_gateways_prefix_does_not_hide_a_key(charge, framework):
    rates, reply = {"gpt-4o": CHEAP, "*": DEAR}, tokens(model="openai/gpt-4o")
    api = "openai_chat" if framework is LangChain else "openai_like"
    assert charge(framework, api, reply, rates, model="openai/gpt-4o") == (0.0012, True, [])


@two_ways
@pytest.mark.parametrize("api", ["openai_chat", "ollama"])
def test_cache_reads_are_exact_only_with_their_rate(charge, framework, api, streamed):
    reply = tokens(cache_read_tokens=900)
    rates = Rates.per_million(input=1, output=2, cache_read=0.1)
    assert charge(framework, api, reply, rates, streamed) == (0.00039, True, [])
    flat = Rates.per_million(input=1, output=2)
    cost, exact, [warning] = charge(framework, api, reply, flat, streamed)
    assert (cost, exact) == (0.0012, False)
    assert "above the bill" in warning
    assert "cache_read=" in warning


@both_frameworks
@pytest.mark.filterwarnings("error::executionkit_integrations.CostWarning")
def test_an_azure_deployment_is_known_without_the_watcher(provider, framework):
    provider.reply = tokens(model="gpt-4.1-2025-04-14")
    with framework.handler(rates={"my-deployment": CHEAP}, watch="off") as handler:
        run(framework, framework.models.azure(provider), streamed=False)
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.0012, 0)


@both_frameworks
def test_a_routers_fee_comes_on_top_of_the_model_that_answered(charge, framework):
    rates = {"gpt-4o": Rates.per_million(input=10, output=20, router_input=0.14), "nano": CHEAP}
    assert charge(framework, "openai_chat", tokens(model="nano"), rates) == (0.00134, True, [])


@both_frameworks
def test_a_routers_stated_cost_beats_the_rates_of_the_model_that_answered(charge, framework):
    rates = {"gpt-4o": Rates.per_million(input=10, output=20, stated_cost=True), "nano": CHEAP}
    reply = Reply(model="nano", stated_usage=COUNTS | {"cost": "0.5", "novel_tokens": 3})
    assert charge(framework, "openai_chat", reply, rates) == (0.5, True, [])


@two_ways
@pytest.mark.parametrize(
    ("api", "usage", "name"),
    [
        ("openai_chat", COUNTS | {"gpu_seconds": 3}, "gpu_seconds"),
        ("openai_chat", COUNTS | {"audio_duration_ms": 2500}, "audio_duration_ms"),
        ("openai_chat", COUNTS | {"gpu_time": 3}, "gpu_time"),
        ("openai_chat", COUNTS | {"fees": {"tools": "0.02"}}, "fees.tools"),
        ("openai_chat", COUNTS | {"prompt_tokens_details": {"scent_tokens": 7}}, "scent_tokens"),
        ("openai_responses", RESPONSE_COUNTS | {"num_sources_used": 4}, "num_sources_used"),
    ],
)
def test_an_unknown_count_is_named_once(charge, framework, api, usage, name, streamed):
    reply = Reply(stated_usage=usage)
    cost, exact, [warning] = charge(framework, api, reply, CHEAP, streamed)
    assert (cost, exact) == (0.0012, False)
    assert name in warning


@two_ways
@pytest.mark.parametrize(
    "usage",
    [
        COUNTS | {"gpu_seconds": 0, "queue_time": 0.2, "region": "west", "is_warm": True},
        COUNTS | {"latency_checkpoint": {"engine_ttft_ms": 43, "first": 2}, "decode_ms": 8},
        COUNTS | {"start_time": 1.7e9, "end_time": 1.7e9, "acceptance_rate": 5},
        COUNTS | {"total_time_sec": 0.4, "generation_duration": 0.3},
        COUNTS | {"context_details": {"input_tokens": 1000, "output_tokens": 101}},
        {"prompt_tokens": "1000", "completion_tokens": "100"},
        {"prompt_tokens": 1000.0, "completion_tokens": 100.0, "total_tokens": "1100"},
        COUNTS | {"completion_tokens": 1, "completion_tokens_details": {"reasoning_tokens": 99}},
    ],
    ids=[
        "harmless fields",
        "timings",
        "SambaNova",
        "timings in seconds",
        "context",
        "strings",
        "floats",
        "reasoning beside the output",
    ],
)
def test_odd_but_sound_usage_is_exact(charge, framework, usage, streamed):
    reply = Reply(stated_usage=usage)
    assert charge(framework, "openai_chat", reply, CHEAP, streamed) == (0.0012, True, [])


@both_frameworks
@pytest.mark.parametrize(
    ("api", "usage", "cost"),
    [
        ("openai_chat", COUNTS | {"total_tokens": 600}, 0.0012),
        ("openai_chat", COUNTS | {"prompt_tokens_details": {"cached_tokens": 3000}}, 0.0042),
        ("openai_chat", COUNTS | {"completion_tokens_details": {"reasoning_tokens": 900}}, 0.003),
        ("gemini", GEMINI_COUNTS | {"totalTokenCount": 1500}, 0.002),
    ],
)
def test_counts_that_do_not_add_up_are_an_estimate(charge, framework, api, usage, cost):
    charged, exact, [warning] = charge(framework, api, Reply(stated_usage=usage), CHEAP)
    assert (charged, exact) == (cost, False)
    assert "do not add up" in warning


@two_ways
@pytest.mark.parametrize(
    ("api", "fields", "tier"),
    [
        ("bedrock", {"fields": {"performanceConfig": {"latency": "optimized"}}}, "optimized"),
        ("gemini", {"headers": {"X-Gemini-Service-Tier": "priority"}}, "priority"),
        (
            "gemini",
            {"stated_usage": GEMINI_COUNTS | {"trafficType": "ON_DEMAND_PRIORITY"}},
            "priority",
        ),
    ],
)
def test_a_tier_is_priced_wherever_it_is_named(charge, framework, api, fields, tier, streamed):
    rates = Rates.per_million(input=1, output=2, service_tiers={tier: 2})
    assert charge(framework, api, tokens(**fields), rates, streamed) == (0.0024, True, [])


@two_ways
def test_long_lived_cache_writes_have_their_own_rate(charge, framework, streamed):
    lifetimes = {"ttl_12h_tokens": 600, "ttl_30m_tokens": 200}
    writes = {
        "cached_tokens": 0,
        "cache_write_tokens": 800,
        "cache_write_tokens_details": lifetimes,
    }
    reply = Reply(stated_usage=RESPONSE_COUNTS | {"input_tokens_details": writes})
    given = {"input": 1, "output": 2, "cache_write": 1.25}
    rates = Rates.per_million(**given, cache_write_12h=2)
    assert charge(framework, "openai_responses", reply, rates, streamed) == (0.00185, True, [])
    cost, exact, [warning] = charge(
        framework, "openai_responses", reply, Rates.per_million(**given), streamed
    )
    assert (cost, exact) == (0.0014, False)
    assert "cache_write_12h=" in warning


@both_frameworks
def test_cached_audio_has_its_own_rate(charge, framework):
    usage = GEMINI_COUNTS | {
        "cachedContentTokenCount": 500,
        "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 400}],
        "cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 300}],
    }
    rates = Rates.per_million(
        input=1, output=2, audio_input=4, cache_read=0.1, cache_read_audio=0.4
    )
    assert charge(framework, "gemini", Reply(stated_usage=usage), rates) == (0.00114, True, [])


@two_ways
def test_the_image_tool_is_priced_as_its_own_model(charge, framework, streamed):
    drawn = {
        "input_tokens": 50,
        "input_tokens_details": {"text_tokens": 10, "image_tokens": 40},
        "output_tokens": 1000,
        "output_tokens_details": {"image_tokens": 1000},
    }
    tool = {"type": "image_generation", "model": "painter"}
    reply = tokens(fields={"tools": [tool], "tool_usage": {"image_gen": drawn}})
    painter = Rates.per_million(input=5, image_input=10, output=0, image_output=40, per_request=9)
    rates = {"gpt-4o": CHEAP, "painter": painter}
    assert charge(framework, "openai_responses", reply, rates, streamed) == (0.04165, True, [])


@both_frameworks
@pytest.mark.parametrize(("cached", "is_exact"), [("text", True), ("image", False)])
def test_the_image_tools_cached_input_is_a_cache_read(charge, framework, cached, is_exact):
    drawn = {
        "input_tokens": 500,
        "input_tokens_details": {f"{cached}_tokens": 500},
        "cached_tokens": 400,
        "cached_tokens_details": {f"cached_{cached}_tokens": 400},
        "output_tokens": 1000,
    }
    tool = {"type": "image_generation", "model": "painter"}
    reply = tokens(fields={"tools": [tool], "tool_usage": {"image_gen": drawn}})
    rates = {"gpt-4o": CHEAP, "painter": Rates.per_million(input=5, cache_read=1, output=40)}
    cost, exact, warned = charge(framework, "openai_responses", reply, rates)
    assert (cost, exact) == (0.0421, is_exact)
    assert ["cached_image_tokens" in each for each in warned] == ([] if is_exact else [True])


@both_frameworks
@pytest.mark.parametrize(
    ("environment", "is_exact"),
    [({"type": "local"}, True), ({"type": "container_reference", "container_id": "c"}, False)],
)
def test_a_shell_has_a_fee_only_where_openai_hosts_it(charge, framework, environment, is_exact):
    call = {"type": "shell_call", "id": "sh", "call_id": "1", "status": "completed"}
    call |= {"action": {"commands": ["ls"]}, "environment": environment}
    reply = tokens(fields={"output": [call]})
    cost, exact, warned = charge(framework, "openai_responses", reply, CHEAP)
    assert (cost, exact) == (0.0012, is_exact)
    assert ["shell_call" in each for each in warned] == ([] if is_exact else [True])


@two_ways
@pytest.mark.parametrize(
    ("grounding", "name"),
    [
        ({"groundingChunks": [{"maps": {"title": "A cafe", "placeId": "places/1"}}]}, "maps"),
        ({"retrievalQueries": ["opening hours"]}, "retrieval_queries"),
    ],
)
def test_geminis_other_paid_grounding_is_named(charge, framework, grounding, name, streamed):
    content = {"role": "model", "parts": [{"text": "Here."}]}
    candidate = {"content": content, "finishReason": "STOP", "groundingMetadata": grounding}
    reply = tokens(text="", fields={"candidates": [candidate]})
    cost, exact, [warning] = charge(framework, "gemini", reply, CHEAP, streamed)
    assert (cost, exact) == (0.0012, False)
    assert name in warning


@both_frameworks
@pytest.mark.parametrize("modality", [{}, {"modality": "MODALITY_UNSPECIFIED"}])
def test_geminis_unspecified_modality_is_text(charge, framework, modality):
    usage = GEMINI_COUNTS | {"promptTokensDetails": [modality | {"tokenCount": 1000}]}
    assert charge(framework, "gemini", Reply(stated_usage=usage), CHEAP) == (0.0012, True, [])


@both_frameworks
@pytest.mark.parametrize(("model", "cost"), [("gemini-2.5-flash", 0.01), ("gemini-3-flash", 0.03)])
def test_gemini_bills_searches_by_its_generation(charge, framework, model, cost):
    rates = Rates(input=0, output=0, per_search=0.01)
    assert charge(framework, "gemini", tokens(searches=3), rates, model=model) == (cost, True, [])


@two_ways
@pytest.mark.parametrize(
    ("tools", "cost", "is_exact"),
    [
        (SEARCHED, 0.032241, True),
        (READ_A_PAGE, 0.04057, True),
        (SEARCHED | READ_A_PAGE, 0.05057, False),
    ],
    ids=["search", "page", "both"],
)
def test_geminis_search_context_is_free(charge, framework, tools, cost, is_exact, streamed):
    usage = {"promptTokenCount": 151, "toolUsePromptTokenCount": 18_329}
    usage |= {"candidatesTokenCount": 2209, "totalTokenCount": 20_689}
    content = {"role": "model", "parts": [{"text": "Here."}]}
    candidates = [{"content": content, "finishReason": "STOP", **tools}]
    reply = Reply(text="", stated_usage=usage, fields={"candidates": candidates})
    rates = Rates.per_million(input=1, output=10, per_search=0.01)
    charged, exact, warned = charge(
        framework, "gemini", reply, rates, streamed, model="gemini-3-pro"
    )
    assert (charged, exact, not warned) == (cost, is_exact, is_exact)


@whole_and_streamed
@pytest.mark.parametrize(
    ("model", "body", "cost", "is_exact"),
    [
        ("gpt-4o-search-preview", {"web_search_options": {}}, 0.0262, True),
        ("other", {"web_search_options": {}}, 0.0012, False),
        ("other", {"enable_search": True}, 0.0012, False),
        ("other", {"plugins": [{"id": "web"}]}, 0.0012, False),
        ("other", {"search_parameters": {"mode": "on"}}, 0.0012, False),
        ("other", {"enable_search": False, "search_parameters": {"mode": "off"}}, 0.0012, True),
        ("other", {"plugins": [{"id": "response-healing"}]}, 0.0012, True),
    ],
)
def test_a_search_that_no_usage_shows_is_priced_or_an_estimate(
    charge, model, body, cost, is_exact, streamed
):
    rates = Rates.per_million(input=1, output=2, per_search=0.025)
    options = {"model": model, "extra_body": body}
    charged, exact, warned = charge(LangChain, "openai_chat", tokens(), rates, streamed, **options)
    assert (charged, exact, not warned) == (cost, is_exact, is_exact)


@whole_and_streamed
def test_a_tool_that_groq_ran_makes_an_estimate(charge, streamed):
    tool = {"index": 0, "type": "search", "arguments": "{}"}
    message = {"role": "assistant", "content": "Here.", "executed_tools": [tool]}
    choice = {"index": 0, "delta" if streamed else "message": message}
    fields = {"id": "1", "model": "gpt-4o", "choices": [choice]}
    last = fields | {
        "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}],
        "usage": COUNTS,
    }
    events = "".join(f"data: {json.dumps(each)}\n\n" for each in (fields, last))
    whole = json.dumps(fields | {"usage": COUNTS}).encode(), "application/json"
    reply = Reply(raw=(events.encode(), "text/event-stream") if streamed else whole)
    cost, exact, [warning] = charge(LangChain, "openai_chat", reply, CHEAP, streamed)
    assert (cost, exact) == (0.0012, False)
    assert "executed_tools" in warning


@whole_and_streamed
def test_groqs_hardware_counters_do_not_replace_its_usage(charge, streamed):
    reply = tokens(fields={"x_groq": {"id": "1", "usage": {"sram_cached_tokens": 512}}})
    assert charge(LangChain, "openai_chat", reply, CHEAP, streamed) == (0.0012, True, [])


@whole_and_streamed
def test_coheres_reasoning_is_inside_its_billed_units(charge, streamed):
    billed = {"input_tokens": 1000, "output_tokens": 100}
    reply = Reply(
        stated_usage={"billed_units": billed, "tokens": billed | {"reasoning_tokens": 80}}
    )
    assert charge(LlamaIndex, "cohere", reply, CHEAP, streamed) == (0.0012, True, [])


@pytest.mark.parametrize(
    ("medium", "rates", "cost", "missing"),
    [
        ("audio", {"audio_input": 10}, 0.0064, None),
        ("image", {"image_input": 5}, 0.0034, None),
        ("audio", {}, 0.001, "audio_input="),
        ("image", {}, 0.001, "image_input="),
        ("video", {}, 0.001, "video_tokens"),
    ],
)
def test_media_in_an_embedding_has_its_own_rate(provider, medium, rates, cost, missing):
    usage = {"prompt_tokens": 1000, "prompt_tokens_details": {f"{medium}_tokens": 600}}
    provider.reply = Reply(stated_usage=usage)
    rates = {"text-embedding-3-small": Rates.per_million(input=1, output=0, **rates)}
    with cost_warnings() as warned, LangChain.handler(rates=rates) as handler:
        LangChain.models.openai_embeddings(provider).embed_query("A fox.")
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (
        cost,
        cost if missing else 0,
    )
    assert [missing in each for each in warned] == ([True] if missing else [])


@whole_and_streamed
def test_a_cost_in_a_streams_header_gives_way_to_its_last_chunk(charge, streamed):
    early = {"x-litellm-response-cost": "0"}
    reply = Reply(headers=early, stated_usage=COUNTS | {"cost": 0.25})
    rates = Rates.per_million(input=1, output=2, stated_cost=True)
    assert charge(LangChain, "openai_chat", reply, rates, streamed) == (0.25, True, [])


def attempt(kind, model, output):
    return {"type": kind, "model": model, "input_tokens": 1000, "output_tokens": output}


@whole_and_streamed
@pytest.mark.parametrize(("declined_after", "cost"), [(0, 0.0012), (50, 0.0122)])
def test_an_attempt_before_a_fallback_is_billed_if_it_wrote(charge, declined_after, cost, streamed):
    attempts = [
        attempt("message", "big", declined_after),
        attempt("fallback_message", "small", 100),
    ]
    usage = {"input_tokens": 1000, "output_tokens": 100, "iterations": attempts}
    reply, rates = Reply(model="small", stated_usage=usage), {"big": DEAR, "small": CHEAP}
    assert charge(LangChain, "anthropic", reply, rates, streamed, model="big") == (cost, True, [])


@whole_and_streamed
@pytest.mark.parametrize(("category", "cost"), [("cyber", 0), (None, 0), ("bio", 0.001)])
def test_a_refusal_before_any_output_is_billed_by_its_category(charge, category, cost, streamed):
    details = {"stop_details": {"type": "refusal", "category": category}}
    reply = Reply(text="", input_tokens=1000, finish_reason="refusal", fields=details)
    assert charge(LangChain, "anthropic", reply, CHEAP, streamed) == (cost, True, [])


def test_an_advisor_with_no_key_is_named(charge):
    passes = [attempt("advisor_message", "sage", 100)]
    reply = Reply(stated_usage={"input_tokens": 1000, "output_tokens": 100, "iterations": passes})
    cost, exact, [warning] = charge(LangChain, "anthropic", reply, {"big": CHEAP}, model="big")
    assert (cost, exact) == (0.0024, False)
    assert "rates['sage']" in warning


@pytest.mark.parametrize(
    ("api", "options", "name"),
    [
        (
            "anthropic",
            {"betas": ["compact"], "context_management": {"edits": [{"type": "compact_20260112"}]}},
            "compaction",
        ),
        ("anthropic", {"tools": [{"type": "advisor_20260301", "name": "advisor"}]}, "an advisor"),
        ("anthropic", {"inference_geo": "us"}, "a region"),
        ("openai_responses", {"tools": [{"type": "image_generation"}]}, "the image tool"),
        ("gemini", {"response_modalities": [Modality.IMAGE]}, "images"),
        ("anthropic", {"betas": ["compact"], "compaction": {"type": "summarize"}}, "compaction"),
        ("gemini", {"service_tier": "flex"}, "a tier"),
        ("openai_chat", {"model": "sonar-deep-research", "stream_usage": True}, "citations"),
    ],
)
def test_a_part_that_langchain_drops_is_not_called_exact(provider, api, options, name):
    model = getattr(LangChain.models, api)(provider).bind(**options)
    with LangChain.handler(rates=CHEAP) as watched:
        run(LangChain, model, streamed=True)
    with (
        LangChain.handler(rates=CHEAP, watch="off") as blind,
        pytest.warns(CostWarning, match=name),
    ):
        run(LangChain, model, streamed=True)
    assert watched.tracker.estimated_part == 0
    assert blind.tracker.estimated_part == blind.tracker.total_cost > 0


def without_the_watcher(model, prompt="Hi"):
    """Whether a streamed call is called exact, and its warnings."""
    rates = Rates.per_million(input=1, output=2, cache_write=3, audio_input=4)
    with cost_warnings() as warned, LangChain.handler(rates=rates, watch="off") as handler:
        run(LangChain, model, streamed=True, prompt=prompt)
    return not handler.tracker.estimated_part, warned


@pytest.mark.parametrize(
    ("api", "kind", "mime_type", "is_lost"),
    [
        ("gemini", "audio", "audio/wav", True),
        ("gemini", "file", "video/mp4", True),
        ("gemini", "file", "application/pdf", False),
        ("bedrock", "video", "video/mp4", False),
    ],
)
def test_geminis_audio_is_not_called_exact_without_the_watcher(
    provider, api, kind, mime_type, is_lost
):
    prompt = [HumanMessage([{"type": kind, "base64": "AAAA", "mime_type": mime_type}])]
    exact, warned = without_the_watcher(getattr(LangChain.models, api)(provider), prompt)
    assert (exact, ["audio input" in each for each in warned]) == (not is_lost, [True] * is_lost)


@pytest.mark.parametrize(("tier", "is_lost"), [("flex", True), ("shared", False)])
def test_vertexs_tier_header_is_not_called_exact_without_the_watcher(provider, tier, is_lost):
    headers = {"X-Vertex-AI-LLM-Shared-Request-Type": tier}
    exact, warned = without_the_watcher(
        LangChain.models.gemini(provider, additional_headers=headers)
    )
    assert (exact, ["a tier" in each for each in warned]) == (not is_lost, [True] * is_lost)


@pytest.mark.parametrize("written", [0, 800])
def test_12_hour_writes_are_not_called_exact_without_the_watcher(provider, written):
    provider.reply = tokens(cache_write_5m_tokens=written)
    model = LangChain.models.openai_responses(provider).bind(prompt_cache_options={"ttl": "12h"})
    exact, warned = without_the_watcher(model)
    assert (exact, ["12-hour" in each for each in warned]) == (not written, [True] * bool(written))


def test_a_tier_that_openai_did_not_grant_is_exact_without_the_watcher(provider):
    model = LangChain.models.openai_chat(provider, stream_usage=True, service_tier="priority")
    assert without_the_watcher(model) == (True, [])


def test_a_count_that_a_later_chunk_lowers_is_right_without_the_watcher(provider):
    counts = [
        {"promptTokenCount": 200, "totalTokenCount": 200},
        {"promptTokenCount": 80, "candidatesTokenCount": 10, "totalTokenCount": 90},
    ]
    provider.replay(
        gemini_stream([{"usageMetadata": each} for each in counts]), "text/event-stream"
    )
    with LangChain.handler(rates=CHEAP, watch="off") as handler:
        run(LangChain, LangChain.models.gemini(provider), streamed=True)
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.0001, 0)
