"""A stream reports its usage, and one that is given up is hung up on."""

import asyncio
import inspect
import json
from contextlib import nullcontext, suppress

import aiohttp
import httpx
import pytest
import requests

from executionkit_integrations import BudgetExceededError
from tests.core.clients import RATES, LangChain, LlamaIndex, billed, frameworks
from tests.langchain.helpers import auntil
from tests.loopback import Reply, langchain_models, llama_index_models
from tests.wire.helpers import CHAT, cost_warnings, openai_client

REASONED = Reply(text="Yes.", output_tokens=900, reasoning_tokens=890)
STREAMED = CHAT | {"stream": True}


def exact_total(handler):
    assert (handler.tracker.estimated_part, handler.tracker.reserved) == (0, 0)
    return handler.tracker.total_cost


@frameworks
def test_a_reasoning_model_behind_a_base_url_is_exact(provider, framework):
    provider.reply = REASONED
    with framework.Handler(**RATES) as handler:
        list(framework(provider, max_tokens=None).stream())
    assert exact_total(handler) == billed(provider) == 0.9


@frameworks
def test_a_server_that_rejects_the_option_is_asked_again_without_it_and_only_once(
    provider, framework
):
    provider.rejects_stream_options = True
    client = framework(provider)
    with cost_warnings(), framework.Handler(**RATES) as handler:
        list(client.stream())
        list(client.stream())
    assert ["stream_options" in request for request in provider.requests] == [True, False, False]
    assert handler.tracker.usage.llm_calls == len(provider.bill) == 2


@frameworks
def test_the_user_can_turn_the_option_off(provider, framework):
    with cost_warnings(), framework.Handler(**RATES, stream_usage=False):
        list(framework(provider).stream())
    assert "stream_options" not in provider.requests[0]


def in_lines(body):
    events = [line[5:] for line in body.splitlines() if line.startswith(b"data: {")]
    return [json.loads(event) for event in events]


def with_httpx_whole(url):
    return in_lines(httpx.post(url, json=STREAMED).content)


def with_requests_in_pieces(url):
    raw = requests.post(url, json=STREAMED, stream=True).raw
    pieces = list(iter(lambda: raw.read(7), b""))
    assert max(map(len, pieces)) == 7
    return in_lines(b"".join(pieces))


def with_requests_by_lines(url):
    return in_lines(b"\n".join(requests.post(url, json=STREAMED, stream=True).iter_lines()))


async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.post(url, json=STREAMED) as response:
        return in_lines(b"".join([line async for line in response.content]))


def with_the_sdk(url):
    client = openai_client(url.removesuffix("/v1/chat/completions"))
    return [chunk.to_dict() for chunk in client.chat.completions.create(**STREAMED)]


async def with_the_async_sdk(url):
    client = openai_client(url.removesuffix("/v1/chat/completions"), awaited=True)
    return [chunk.to_dict() async for chunk in await client.chat.completions.create(**STREAMED)]


@pytest.mark.parametrize("rejects", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        with_httpx_whole,
        with_requests_in_pieces,
        with_requests_by_lines,
        with_aiohttp,
        with_the_sdk,
        with_the_async_sdk,
    ],
)
def test_a_direct_reader_gets_no_chunk_that_it_did_not_ask_for(provider, read, rejects):
    def choices():
        chunks = read(f"{provider.openai_url}/chat/completions")
        chunks = asyncio.run(chunks) if inspect.iscoroutine(chunks) else chunks
        return [chunk["choices"] for chunk in chunks]

    provider.reply, provider.rejects_stream_options = REASONED, rejects
    usual = choices()
    with cost_warnings(), LangChain.Handler(**RATES) as handler:
        assert choices() == usual
    assert rejects or exact_total(handler) == 0.9


async def claude(provider):
    return langchain_models.anthropic(provider, max_tokens=4000).astream("Hi")


async def gpt(provider):
    return langchain_models.openai_chat(provider).astream("Hi")


async def llama(provider):
    return await llama_index_models.openai_chat(provider).astream_complete("Hi")


STREAMS = [(LangChain, claude), (LangChain, gpt), (LlamaIndex, llama)]


@pytest.mark.parametrize(("framework", "open_stream"), STREAMS)
@pytest.mark.parametrize("ending", ["closed", "dropped", "cut"])
async def test_an_async_stream_that_is_given_up_is_hung_up_on(
    provider, framework, open_stream, ending
):
    provider.reply = Reply(output_tokens=1000)
    handler = framework.Handler(**RATES, max_cost=0.04)
    with cost_warnings(), provider.hold(after_chunks=50), suppress(BudgetExceededError), handler:
        stream = await open_stream(provider)
        assert inspect.isasyncgen(stream)
        for _ in range(45 if ending == "cut" and framework is LangChain else 10):
            with suppress(BudgetExceededError, StopAsyncIteration):
                await anext(stream)
        if ending == "dropped":
            del stream
        else:
            await stream.aclose()
        await asyncio.to_thread(provider.wait_idle, 10)  # It returns only once the client has left.
    assert provider.bill.output_tokens <= 50
    assert handler.tracker.reserved == 0


@pytest.mark.parametrize(("framework", "open_stream"), STREAMS[:2])
def test_a_dropped_async_stream_makes_asyncio_log_nothing(provider, framework, open_stream):
    logged, handler = [], framework.Handler(**RATES)
    provider.reply = Reply(output_tokens=50, chunk_delay=0.002)

    async def read_one_chunk(block, linger):
        asyncio.get_running_loop().set_exception_handler(lambda _, error: logged.append(error))
        with block:
            async for _ in await open_stream(provider):
                break
        await asyncio.sleep(linger)

    asyncio.run(read_one_chunk(nullcontext(), 0.02))
    with cost_warnings():
        for linger in (0, 0.02):
            asyncio.run(read_one_chunk(handler, linger))
    assert logged == []
    assert (handler.tracker.usage.llm_calls, handler.tracker.reserved) == (2, 0)


def test_streams_that_are_all_made_before_any_is_read_stop_at_the_cap(provider):
    llm = llama_index_models.openai_chat(provider, max_tokens=1000)
    provider.script(Reply(output_tokens=3))
    provider.reply = Reply(output_tokens=1000)
    with LlamaIndex.Handler(**RATES, max_cost=2.5, raise_on_exit=False) as handler:
        llm.complete("Hi")
        for stream in [llm.stream_complete("Hi") for _ in range(5)]:
            with suppress(BudgetExceededError):
                list(stream)
    assert 2 < exact_total(handler) == billed(provider) < 3.5


async def test_streams_that_are_gathered_do_not_wait_for_each_others_readers(provider):
    llm = llama_index_models.openai_chat(provider)
    with LlamaIndex.Handler(**RATES, max_cost=5, max_wait=1) as handler:
        for stream in await asyncio.gather(*(llm.astream_complete("Hi") for _ in range(3))):
            assert [chunk async for chunk in stream]
    assert exact_total(handler) == billed(provider)


async def test_a_cancelled_stream_that_is_read_on_a_thread_is_hung_up_on(provider):
    provider.reply, chunks = Reply(output_tokens=1000, chunk_delay=0.005), []

    async def read():
        async for chunk in langchain_models.bedrock(provider).astream("Hi"):
            chunks.append(chunk)

    with cost_warnings(), LangChain.Handler(**RATES) as handler:
        reading = asyncio.create_task(read())
        await auntil(lambda: len(chunks) > 5)
        reading.cancel()
        await auntil(lambda: handler.tracker.total_cost)
    assert (handler.tracker.reserved, billed(provider) < 0.5) == (0, True)


def test_an_error_that_only_quotes_our_option_leaves_it_on(provider):
    model = langchain_models.openai_chat(provider, stream_usage=False)
    quoting = httpx.Response(422, json={"detail": {"input": {"stream_options": {}}}})
    with LangChain.Handler(**RATES) as handler:
        invalid = httpx.Client(transport=httpx.MockTransport(lambda _: quoting))
        invalid.post(f"{provider.openai_url}/chat/completions", json=STREAMED)
        list(model.stream("Hi"))
    assert exact_total(handler) == billed(provider)


async def test_a_reader_that_makes_calls_does_not_wait_for_its_own_stream(provider):
    model = langchain_models.openai_chat(provider)
    provider.reply = Reply(output_tokens=3)
    with LangChain.Handler(**RATES, max_cost=10, max_wait=1) as handler:
        async for _ in model.astream("Hi"):
            await asyncio.gather(model.ainvoke("Is it safe?"), model.ainvoke("Is it true?"))
    assert exact_total(handler) == billed(provider)
