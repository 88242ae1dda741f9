"""Streamed replies whose cost shows only in how they end."""

from contextlib import closing, suppress

import httpx
import openai
import pytest
import requests

from executionkit_integrations import BudgetExceededError
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import Reply
from tests.loopback.apis.frames import sse
from tests.providers.drivers import run
from tests.wire.helpers import (
    CHAT,
    RATES,
    allows_estimates,
    both_frameworks,
    openai_client,
    sync_and_async,
    whole_and_streamed,
)
from tests.wire.test_bad_bodies import SSE, serving

pytestmark = allows_estimates

OPENAI = "/v1/chat/completions"
GEMINI = "/v1beta/models/gemini-2.5-flash:streamGenerateContent"
TWO_CANDIDATES = {
    "contents": [{"parts": [{"text": "Hi"}]}],
    "generationConfig": {"candidateCount": 2},
}
DONE = b"data: [DONE]\n\n"
by_error_code = pytest.mark.parametrize(
    ("code", "billed_calls"), [("content_filter", 1), ("context_length_exceeded", 0)]
)


def rejection(code):
    return Reply(status=400, error={"error": {"code": code, "message": "No."}})


def assert_estimated_calls(handler, count):
    status = handler.tracker.status()
    assert (handler.tracker.usage.llm_calls, status.reserved) == (count, 0)
    assert status.estimated_part == status.total_cost
    assert bool(status.total_cost) == bool(count)


@by_error_code
@both_frameworks
@whole_and_streamed
@sync_and_async
def test_only_a_filtered_prompt_is_billed(
    provider, framework, streamed, awaited, code, billed_calls
):
    provider.reply = rejection(code)
    with framework.handler(**RATES) as handler, pytest.raises(openai.BadRequestError):
        run(framework, framework.models.azure(provider), streamed=streamed, awaited=awaited)
    assert_estimated_calls(handler, billed_calls)


@by_error_code
def test_the_same_holds_for_direct_streams(provider, code, billed_calls):
    provider.reply = rejection(code)
    with LangChainCostHandler(**RATES) as handler:
        with pytest.raises(openai.BadRequestError):
            openai_client(provider).chat.completions.create(**CHAT, stream=True)
        assert requests.post(f"{provider}{OPENAI}", json=CHAT, stream=True).json()["error"]
    assert_estimated_calls(handler, 2 * billed_calls)


def test_a_rejection_that_nobody_reads_costs_nothing(provider):
    provider.reply = rejection("context_length_exceeded")
    with LangChainCostHandler(**RATES) as handler:
        requests.post(f"{provider}{OPENAI}", json=CHAT, stream=True).close()
    assert_estimated_calls(handler, 0)


def openai_event(output_tokens, delta=None, **choice):
    choices = [] if delta is None else [{"index": 0, "delta": delta} | choice]
    usage = {"prompt_tokens": 100, "completion_tokens": output_tokens}
    return sse({"choices": choices, "usage": usage}).data


def gemini_event(output_tokens, index, **candidate):
    candidates = [{"index": index, "content": {"parts": [{"text": "word "}]}} | candidate]
    usage = {"promptTokenCount": 100, "candidatesTokenCount": output_tokens}
    return sse({"candidates": candidates, "usageMetadata": usage}).data


def read_stream(handler, path, body, events, is_cut):
    def chunks():
        yield from events
        if is_cut:
            raise httpx.ReadError("The connection broke.")

    with (
        handler,
        suppress(httpx.ReadError),
        closing(serving(httpx, chunks(), SSE)) as client,
        client.stream(
            "POST", f"https://generativelanguage.googleapis.com{path}", json=body
        ) as response,
    ):
        response.read()
    return handler.tracker


TEXT = {"content": "word "}
TOOL_OPENS = {"tool_calls": [{"index": 0, "function": {"name": "add", "arguments": ""}}]}
# The request, the events so far, and the one that ends the stream.
UNFINISHED = {
    "a tool call has opened": (OPENAI, CHAT, [openai_event(5, TOOL_OPENS)], DONE),
    "an empty delta": (OPENAI, CHAT, [openai_event(4, TEXT), openai_event(5, {})], DONE),
    "counts with no choice": (OPENAI, CHAT, [openai_event(5)], DONE),
    "one of two choices": (
        *(OPENAI, CHAT | {"n": 2}),
        [openai_event(2, TEXT, finish_reason="stop"), openai_event(4, TEXT, index=1)],
        openai_event(5, TEXT, index=1, finish_reason="stop"),
    ),
    "one of two choices, said twice": (
        *(OPENAI, CHAT | {"n": 2}),
        [*[openai_event(2, {}, finish_reason="stop")] * 2, openai_event(4, TEXT, index=1)],
        openai_event(5, TEXT, index=1, finish_reason="stop"),
    ),
    "one of two candidates, said twice": (
        *(GEMINI, TWO_CANDIDATES),
        [gemini_event(2, 1, finishReason="STOP"), gemini_event(4, 1, finishReason="STOP")],
        gemini_event(5, None, finishReason="STOP"),  # Gemini may give no index for the first.
    ),
    "one of two candidates": (
        *(GEMINI, TWO_CANDIDATES),
        [gemini_event(2, 1), gemini_event(4, 0, finishReason="STOP")],
        gemini_event(5, 1, finishReason="STOP"),
    ),
}


@pytest.mark.parametrize("stream", UNFINISHED)
def test_running_counts_are_exact_only_once_the_stream_ends(stream):
    path, body, events, last = UNFINISHED[stream]
    cut = read_stream(LangChainCostHandler(**RATES), path, body, events, True)
    assert cut.estimated_part == cut.total_cost > 0
    handler = LangChainCostHandler(**RATES)
    whole = read_stream(handler, path, body, [*events, last], False)
    assert (whole.total_cost, whole.estimated_part) == (0.00125, 0)


def test_a_stream_is_cut_at_the_cap_though_one_candidate_has_finished():
    events = [gemini_event(1, 0, finishReason="STOP"), *(gemini_event(n, 1) for n in range(2, 999))]
    handler = LangChainCostHandler(**RATES, max_cost=0.01)
    with pytest.raises(BudgetExceededError):
        read_stream(handler, GEMINI, TWO_CANDIDATES, events, False)
    assert 0.01 <= handler.tracker.total_cost < 0.012
