"""Generated images, audio and vectors make replies of many megabytes. They are read too."""

import json
import tracemalloc

import httpx
import pytest

from executionkit_integrations import BudgetExceededError, Rates
from executionkit_integrations.langchain import LangChainCostHandler
from tests.providers.drivers import run
from tests.wire.helpers import (
    CHAT,
    RATES,
    both_frameworks,
    cost_warnings,
    openai_client,
    sync_and_async,
    whole_and_streamed,
)
from tests.wire.test_bad_bodies import (
    AWS,
    FRAMED,
    JSON,
    LAST,
    MEGABYTE,
    SSE,
    WHOLE,
    aws_chunk,
    in_pieces,
    post,
    serving,
)

IMAGE = "QUJD" * 750_000


def counts(handler):
    return handler.tracker.usage.input_tokens, handler.tracker.usage.output_tokens


@both_frameworks
@sync_and_async
@whole_and_streamed
def test_geminis_image_is_charged_at_the_image_rate(provider, framework, streamed, awaited):
    parts = [{"text": "A fox."}, {"inlineData": {"mimeType": "image/png", "data": IMAGE}}]
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 1300, "totalTokenCount": 1310}
    usage["candidatesTokensDetails"] = [{"modality": "IMAGE", "tokenCount": 1290}]
    body = json.dumps({"candidates": [candidate], "usageMetadata": usage})
    provider.replay(*((f"data: {body}\r\n\r\n", SSE) if streamed else (body, JSON)))
    rates = {"*": Rates(input=1e-6, output=1e-5, image_output=1e-4)}
    with cost_warnings() as warned, framework.handler(rates=rates) as handler:
        run(framework, framework.models.gemini(provider), streamed=streamed, awaited=awaited)
    assert (handler.tracker.total_cost, warned) == (0.12911, [])


@pytest.mark.parametrize("framing", ["json", "sse", "array"])
@pytest.mark.parametrize("size", [65_537, 65_538, 100 * MEGABYTE])
@pytest.mark.parametrize("piece", ["QUJD", '\\"}', "\\\\", "é€", "\\u00e9"])
def test_a_long_string_is_skipped_wherever_it_is_split(framing, size, piece):
    content_type, body = FRAMED[framing]
    long = piece.encode() * (2_200_000 // len(piece.encode()))
    body = body.replace(b'"usage": {', b'"data": "%s", "usage": {' % long)
    handler, warned, passed = post(serving(httpx, in_pieces(body, size), content_type))
    assert (counts(handler), warned, passed) == ((100, 20), [], len(body))


def test_a_large_message_of_bedrocks_is_skipped():
    body = aws_chunk(json.dumps({"image": IMAGE}).encode()) + aws_chunk(LAST)
    handler, warned, _ = post(serving(httpx, in_pieces(body, 65_537), AWS))
    assert (counts(handler), warned) == ((100, 20), [])


def test_a_large_reply_is_read_in_bounded_memory():
    before, after = WHOLE.split(b"Braces")
    client = serving(httpx, [before, *[b"QUJD" * 2**14] * 500, after], JSON)
    tracemalloc.start()
    try:
        handler, warned, _ = post(client)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (counts(handler), warned) == ((100, 20), [])
    assert peak < 8 * MEGABYTE


def test_the_error_at_the_cap_holds_all_of_a_large_reply(provider):
    provider.replay(WHOLE.replace(b"Braces", IMAGE.encode()), JSON)
    handler = LangChainCostHandler(**RATES, max_cost=1e-6)
    with pytest.raises(BudgetExceededError) as reached, handler:
        openai_client(provider).chat.completions.create(**CHAT)
    assert reached.value.response["choices"][0]["message"]["content"].startswith(IMAGE)


VECTOR = [-1.23456789e-05, 0.5] * 768


@pytest.mark.parametrize("count", [2, 200])
@pytest.mark.parametrize("vector", [VECTOR, "QUJD" * 4096], ids=["numbers", "base64"])
def test_usage_that_comes_before_the_vectors_is_read(count, vector):
    reply = {"usage": {"total_tokens": 77}, "data": [{"embedding": vector}] * count}
    client = serving(httpx, in_pieces(json.dumps(reply).encode(), 65_537), JSON)
    handler, warned, _ = post(client, "/v1/embeddings", {"model": "small", "input": ["A fox."]})
    assert (handler.tracker.usage.embedding_tokens, warned) == (77, [])


def test_vertexs_count_beside_each_vector_is_read():
    prediction = {"embeddings": {"statistics": {"token_count": 7}, "values": VECTOR}}
    client = serving(httpx, [json.dumps({"predictions": [prediction] * 3}).encode()], JSON)
    path = "/v1/publishers/google/models/text-embedding-005:predict"
    body = {"instances": [{"content": "A fox."}] * 3}
    handler, warned, _ = post(client, path, body, "us-central1-aiplatform.googleapis.com")
    assert (handler.tracker.usage.embedding_tokens, warned) == (21, [])
