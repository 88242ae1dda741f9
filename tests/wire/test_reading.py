"""The many ways to send a request and to read its reply, or to leave it."""

import asyncio
import gc
import gzip
import itertools
import json
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from functools import partial
from unittest import mock

import aiohttp
import httpx
import httpx2
import pytest

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations._providers.estimate import Content
from executionkit_integrations.langchain import LangChainCostHandler, MeteredEmbeddings
from tests.loopback import Reply, langchain_models
from tests.loopback.server import Server
from tests.wire.helpers import (
    CHAT,
    CLAUDE,
    RATES,
    allows_estimates,
    assert_exact,
    bedrock_client,
    cost_warnings,
    openai_client,
    whole_and_streamed,
)
from tests.wire.test_bad_bodies import EVENTS, JSON, SSE, WHOLE, in_pieces, serving
from tests.wire.test_direct_calls import (
    TO_CLAUDE,
    WITH_USAGE,
    acall_aiohttp,
    acall_anthropic,
    acall_gemini,
    acall_openai,
    call_anthropic,
    call_bedrock,
    call_gemini,
    call_ollama,
    call_openai,
    send,
)

URL = "http://provider.test/v1/chat/completions"
COST = 0.002  # Of WHOLE and of EVENTS.


@pytest.fixture
def handler():
    return LangChainCostHandler(**RATES)


def assert_costs(handler, cost):
    status = handler.tracker.status()
    assert (status.total_cost, status.estimated_part, status.reserved) == (cost, 0, 0)


@whole_and_streamed
@pytest.mark.parametrize("way", ["parse", "read", "iter_lines", "iter_text", "iter_bytes"])
def test_an_sdks_raw_and_streaming_responses(provider, handler, streamed, way):
    completions = openai_client(provider).chat.completions
    options = CHAT | (WITH_USAGE if streamed else {})
    with handler:
        list(completions.with_raw_response.create(**options).parse())
        with completions.with_streaming_response.create(**options) as response:
            assert list(getattr(response, way)())
    assert len(provider.bill) == 2
    assert_exact(handler, provider)


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_a_proxy_that_passes_raw_bytes_on(handler, library, encoding):
    body = gzip.compress(EVENTS) if encoding == "gzip" else EVENTS
    client = serving(library, in_pieces(body, 16), SSE, **{"content-encoding": encoding})
    with handler, client.stream("POST", URL, json=CHAT) as response:
        assert b"".join(response.iter_raw()) == body
    assert_costs(handler, COST)


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize("way", ["aiter_raw", "aiter_bytes", "aiter_lines", "aiter_text"])
async def test_a_stream_that_another_task_reads(provider, handler, library, way):
    async def read(response):
        return [piece async for piece in getattr(response, way)()]

    url = f"{provider.openai_url}/chat/completions"
    async with library.AsyncClient() as client:
        with handler:
            request = client.build_request("POST", url, json=CHAT | WITH_USAGE)
            response = await client.send(request, stream=True)
        assert await asyncio.create_task(read(response))
    assert_exact(handler, provider)


def test_a_stream_that_another_thread_reads(provider, handler):
    with handler:
        stream = openai_client(provider).chat.completions.create(**CHAT, **WITH_USAGE)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(list, stream).result()
    assert_exact(handler, provider)


@pytest.mark.parametrize("way", ["readlines", "with"])
def test_bedrocks_body_is_read_by_lines(handler, way):
    def answer(connection):
        if connection.read():
            connection.send_whole(200, JSON, WHOLE)

    with closing(Server(answer)) as server, handler:
        client = bedrock_client(f"http://127.0.0.1:{server.port}")
        body = client.invoke_model(modelId=CLAUDE, body=json.dumps(TO_CLAUDE))["body"]
        with body as file:
            assert (list(file) if way == "with" else body.readlines()) == [WHOLE]
    assert_costs(handler, COST)


@pytest.mark.parametrize("follows", [True, False])
def test_a_redirect_counts_once(handler, follows):
    def answer(request):
        if request.url.host == "provider.test":
            return httpx.Response(307, headers={"location": URL.replace("provider", "moved")})
        return httpx.Response(200, content=WHOLE)

    client = httpx.Client(transport=httpx.MockTransport(answer), follow_redirects=follows)
    with handler:
        response = client.post(URL, json=CHAT)
        if response.is_redirect:
            client.post(response.headers["location"], json=CHAT)
    assert_costs(handler, COST)


def test_a_compressed_request_is_counted_and_refused():
    client = serving(httpx, [WHOLE], JSON)
    body = gzip.compress(json.dumps(CHAT).encode())
    with LangChainCostHandler(**RATES, max_cost=0.001, stop="next_call") as handler:
        client.post(URL, content=body, headers={"content-encoding": "gzip"})
        with pytest.raises(BudgetExceededError):
            client.post(URL, content=body, headers={"content-encoding": "gzip"})
    assert_costs(handler, COST)


def test_a_frameworks_request_that_cannot_be_read_gives_a_warning(provider):
    class Streaming(httpx2.Client):
        def send(self, request, **options):
            pieces, headers = iter([request.content]), request.headers
            return super().send(
                httpx2.Request("POST", request.url, content=pieces, headers=headers)
            )

    model = langchain_models.openai_chat(provider, http_client=Streaming())
    with cost_warnings() as warned, LangChainCostHandler(**RATES) as handler:
        model.invoke("Hi")
    assert_exact(handler, provider)
    (warning,) = warned
    assert "could not read a request" in warning


async def test_aiohttps_url_may_be_relative_to_the_sessions(provider, handler):
    async with aiohttp.ClientSession(f"{provider}/v2/") as session:
        with handler:
            await (await session.post("chat", json=CHAT)).read()
    assert_exact(handler, provider)


async def test_aiohttps_headers_are_not_used_up(provider, handler):
    url, headers = f"{provider.openai_url}/chat/completions", iter([("x-team", "blue")])
    async with aiohttp.ClientSession() as session, handler:
        response = await session.post(url, json=CHAT, headers=headers)
        await response.read()
    assert response.request_info.headers["x-team"] == "blue"
    assert_exact(handler, provider)


def test_a_tests_stand_in_for_a_response_is_passed_on(monkeypatch):
    response = mock.Mock()
    monkeypatch.setattr(httpx.Client, "send", lambda *args, **options: response)
    with cost_warnings() as warned, LangChainCostHandler(**RATES) as handler:
        assert httpx.Client().post(URL, json=CHAT) is response
    assert any("The watcher failed" in each for each in warned)
    assert handler.tracker.status().reserved == 0


@allows_estimates
@pytest.mark.parametrize(
    "sdk",
    [
        *(call_openai, call_anthropic, call_gemini, call_bedrock, call_ollama),
        *(acall_openai, acall_anthropic, acall_gemini, acall_aiohttp),
    ],
)
def test_a_direct_stream_that_is_cut_hangs_up(provider, sdk):
    """The provider bills for as long as the connection is open, and the error may be kept."""
    provider.reply = Reply(output_tokens=2000)
    handler = LangChainCostHandler(**RATES, max_cost=0.002)
    with provider.hold(after_chunks=80):
        with pytest.raises(BudgetExceededError) as kept, handler:
            send(sdk, provider, streamed=True)
        provider.wait_idle(timeout=10)
    assert "was cut" in str(kept.value)
    assert provider.bill.output_tokens < 200


@types.coroutine
def cancelling(call, place):
    """Run a coroutine, and cancel its task at the await that has this place in it."""
    step = partial(call.send, None)
    for number in itertools.count():
        try:
            awaited = step()
        except StopIteration:
            return
        if number == place:
            asyncio.current_task().cancel()
        try:
            step = partial(call.send, (yield awaited))
        except BaseException as error:
            step = partial(call.throw, error)


@allows_estimates
@whole_and_streamed
@pytest.mark.parametrize("library", ["httpx", "aiohttp"])
async def test_a_cancel_at_any_await_leaves_nothing_reserved(
    provider, sqlite_url, library, streamed
):
    async def call_httpx():
        async with httpx.AsyncClient(verify=False) as client:  # Loading certificates is slow.
            url, body = f"{provider.openai_url}/chat/completions", CHAT | {"stream": streamed}
            async with client.stream("POST", url, json=body) as response:
                await response.aread()

    async def is_cancelled_at(place):
        async def call():
            coroutine = call_httpx() if library == "httpx" else acall_aiohttp(provider, streamed)
            await cancelling(coroutine, place)

        (ending,) = await asyncio.gather(call(), return_exceptions=True)
        assert ending is None or isinstance(ending, asyncio.CancelledError)
        return ending is not None

    provider.reply = Reply(output_tokens=2)
    tracker = CostTracker(store=sqlite_url, max_cost=100)
    with LangChainCostHandler(tracker, **RATES):
        cancelled = [await is_cancelled_at(place) for place in range(40)]
    await asyncio.to_thread(provider.wait_idle)
    async with asyncio.timeout(10):
        while (status := await tracker.astatus()).reserved:
            await asyncio.sleep(0.01)
    assert (cancelled[0], cancelled[-1]) == (True, False)
    assert len(provider.bill) <= tracker.usage.llm_calls <= len(cancelled)
    assert status.total_cost > 0


@pytest.mark.parametrize("way", ["direct", "stream", "embeddings"])
def test_no_prompt_is_kept_by_a_connection_that_outlives_the_call(handler, way):
    """An event loop keeps a copy of the context in which a pooled connection was opened."""
    contexts, prompt = [], uuid.uuid4().hex
    vectors = {"data": [{"embedding": [0.5]}], "usage": {"total_tokens": 7}}

    def answer(request):
        contexts.append(copy_context())
        body = json.dumps(vectors).encode() if way == "embeddings" else WHOLE
        return httpx2.Response(200, content=iter([body]), headers={"content-type": JSON})

    client = httpx2.Client(transport=httpx2.MockTransport(answer))
    chat = {"model": "gpt-4o", "messages": [{"role": "user", "content": prompt}]}
    with handler:
        if way == "direct":
            client.post(URL, json=chat)
        elif way == "stream":
            with client.stream("POST", URL, json=chat) as response:
                response.read()
        else:
            model = langchain_models.openai_embeddings("http://provider.test", http_client=client)
            MeteredEmbeddings(model, handler).embed_query(prompt)
    gc.collect()
    assert contexts
    assert handler.tracker.total_cost > 0
    kept = [each for each in gc.get_objects() if type(each) is Content]
    assert prompt not in repr([gc.get_referents(each) for each in kept])


def test_a_direct_stream_that_is_cut_is_a_refusal(provider):
    provider.reply = Reply(output_tokens=2000)
    handler, refusals = LangChainCostHandler(**RATES, max_cost=0.002), []
    handler.tracker.on_refusal(refusals.append)
    with (
        provider.hold(after_chunks=80),
        cost_warnings(),
        pytest.raises(BudgetExceededError),
        handler,
    ):
        call_openai(provider, streamed=True)
    assert len(refusals) == 1
