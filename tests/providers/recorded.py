"""Real providers' replies, kept outside the project, and the check of one's replay."""

import json
import os
import warnings
from pathlib import Path

import pytest

from executionkit_integrations import CostWarning, Rates
from tests.providers.drivers import LangChain, run

FOLDER = Path(os.environ.get("RECORDED_REPLIES", Path(__file__).parents[3] / "shared/recorded"))

RATES = {
    "input": 3e-6,
    "output": 15e-6,
    "cache_read": 3e-7,
    "cache_write": 3.75e-6,
    "cache_write_1h": 6e-6,
    "audio_input": 4e-5,
    "per_search": 0.01,
}
TIERS = {"priority": 2, "flex": 0.5}
FACTORIES = {"openai-chat": "openai_chat", "openai-responses": "openai_responses"}

# What was billed beyond each file's own summary, read from its body.
DETAILS = {
    "anthropic-cache-write-1h": {"cache_write_1h_tokens": 3715},
    "anthropic-thinking-web-search": {"searches": 1},
    "openai-chat-audio-input": {"audio_input_tokens": 69},
    "openai-chat-plain-priority-tier": {"tier": "priority"},
    "openai-responses-stream-flex-tier": {"tier": "flex"},
    "openai-responses-web-search-cache-write": {"searches": 1},
}
LOST_IN_LANGCHAIN = ("groq-stream", "anthropic-stream-cache-write-2024-format")


def names(pattern="*"):
    reason = "Set RECORDED_REPLIES to a folder of recorded replies."
    found = sorted(path.stem for path in FOLDER.glob(f"{pattern}.json"))
    return found or [pytest.param("absent", marks=pytest.mark.skip(reason=reason))]


def replay(name, framework, provider, handler):
    """Returns whether the reply has usage, and the warnings given."""
    recording = json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    billed = {**(recording["expect"] or {}), **DETAILS.get(name, {})}
    writes = billed.pop("cache_write_tokens", 0)
    billed["cache_write_5m_tokens"] = writes - billed.get("cache_write_1h_tokens", 0)
    provider.replay(recording["body"], recording["content_type"], **billed)
    factory = FACTORIES.get(recording["api"], recording["api"])
    model = getattr(framework.models, factory)(provider, max_tokens=4096)
    with warnings.catch_warnings(record=True) as caught, handler:
        warnings.simplefilter("always", CostWarning)
        run(framework, model, streamed=recording["stream"])
    return bool(recording["expect"]), [each for each in caught if each.category is CostWarning]


def check(name, framework, provider, watch="calls"):
    handler = framework.handler(rates=Rates(**RATES, service_tiers=TIERS), watch=watch)
    has_usage, warned = replay(name, framework, provider, handler)
    status, [call] = handler.tracker.status(), provider.bill
    assert (status.usage.llm_calls, status.reserved) == (1, 0)
    is_lost = watch == "off" and framework is LangChain and name in LOST_IN_LANGCHAIN
    if not has_usage or is_lost:
        assert status.estimated_part == status.total_cost > 0
        assert len(warned) == 1
        if has_usage:
            assert status.usage.output_tokens == pytest.approx(call.output_tokens, rel=0.15)
        return
    assert status.total_cost == provider.cost(**RATES) * TIERS.get(call.tier, 1)
    assert (status.estimated_part, warned) == (0, [])
    for kind in ("input", "output", "cache_read", "cache_write", "reasoning"):
        assert getattr(status.usage, f"{kind}_tokens") == getattr(call, f"{kind}_tokens")
