"""Requests that are no framework call's: SDK calls, bare embeddings, rerankers."""

import asyncio
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from functools import partial

import httpx
import pytest
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool

from executionkit_integrations import BudgetExceededError, CostTracker, Rates, UnknownModelError
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import Reply, langchain_models
from tests.loopback.server import Server
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.wire.helpers import (
    CHAT,
    CLAUDE,
    MESSAGES,
    RATES,
    allows_estimates,
    answering,
    anthropic_client,
    assert_exact,
    bedrock_client,
    bill,
    both_frameworks,
    cost_warnings,
    gemini_client,
    lose_every_second_reply,
    openai_client,
    sync_and_async,
    whole_and_streamed,
)

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
TO_CLAUDE = {"model": "claude-sonnet-4-5", "messages": MESSAGES, "max_tokens": 100}
DECISION = {"model": "gpt-4o", "input": "A fox.", "questions": [{"type": "predicate"}]}
TO_GEMINI = {"model": "gemini-2.5-flash", "contents": "Hi"}
TO_BEDROCK = {"modelId": CLAUDE, "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}


async def read_all(stream):
    return [chunk async for chunk in await stream]


def call_gemini(provider, streamed):
    client = gemini_client(provider)
    if streamed:
        return list(client.models.generate_content_stream(**TO_GEMINI))
    return client.models.generate_content(**TO_GEMINI)


async def acall_gemini(provider, streamed):
    async with gemini_client(provider).aio as client:
        if streamed:
            return await read_all(client.models.generate_content_stream(**TO_GEMINI))
        return await client.models.generate_content(**TO_GEMINI)


def call_bedrock(provider, streamed):
    client = bedrock_client(provider)
    if streamed:
        return list(client.converse_stream(**TO_BEDROCK)["stream"])
    return client.converse(**TO_BEDROCK)


def call_ollama(provider, streamed):
    import ollama

    return list(ollama.Client(provider.url).chat("llama3.2", MESSAGES, stream=streamed))


def call_openai(provider, streamed):
    options = WITH_USAGE if streamed else {}
    return list(openai_client(provider).chat.completions.create(**CHAT, **options))


async def acall_openai(provider, streamed):
    create = openai_client(provider, awaited=True).chat.completions.create
    return await (read_all(create(**CHAT, **WITH_USAGE)) if streamed else create(**CHAT))


def call_responses(provider, streamed):
    create = openai_client(provider).responses.create
    return list(create(model="gpt-4o", input="Hi", stream=streamed))


def call_anthropic(provider, streamed):
    return list(anthropic_client(provider).messages.create(**TO_CLAUDE, stream=streamed))


async def acall_anthropic(provider, streamed):
    reply = anthropic_client(provider, awaited=True).messages.create(**TO_CLAUDE, stream=streamed)
    return await (read_all(reply) if streamed else reply)


async def acall_aiohttp(provider, streamed):
    import aiohttp

    body = CHAT | (WITH_USAGE if streamed else {})
    async with (
        aiohttp.ClientSession(provider.url) as session,
        session.post("/v1/chat/completions", json=body) as response,
    ):
        return [line async for line in response.content] if streamed else await response.json()


def send(sdk, provider, streamed=False):
    result = sdk(provider, streamed)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


every_sdk = pytest.mark.parametrize(
    "sdk",
    [
        *(call_openai, call_responses, call_anthropic, call_gemini, call_bedrock, call_ollama),
        *(acall_openai, acall_anthropic, acall_gemini, acall_aiohttp),
    ],
)


@every_sdk
@whole_and_streamed
def test_all_counts_a_direct_call_exactly_and_refuses_the_next(provider, sdk, streamed, backoffs):
    handler = LangChainCostHandler(**RATES, max_cost=1e-6, stop="next_call")
    with cost_warnings() as warned, handler:
        assert send(sdk, provider, streamed)
        with pytest.raises(BudgetExceededError):
            send(sdk, provider, streamed)
    assert_exact(handler, provider)
    assert (len(provider.requests), backoffs, warned) == (1, [], [])


@every_sdk
def test_at_limit_raises_at_the_direct_call_that_gets_there(provider, sdk, backoffs):
    handler = LangChainCostHandler(**RATES, max_cost=1e-6)
    with pytest.raises(BudgetExceededError) as reached, handler:
        send(sdk, provider)
    assert "quick brown fox" in str(reached.value.response)
    assert (len(provider.requests), backoffs) == (1, [])
    assert_exact(handler, provider)


@both_frameworks
@pytest.mark.parametrize("watch", ["calls", "off"])
def test_a_user_can_choose_to_leave_direct_calls_alone(provider, framework, watch):
    with cost_warnings() as warned, framework.handler(**RATES, max_cost=0, watch=watch) as handler:
        for sdk in (call_openai, call_bedrock, acall_gemini):
            send(sdk, provider)
    assert (len(provider.bill), handler.tracker.total_cost, warned) == (3, 0, [])


@both_frameworks
def test_a_request_outside_the_block_is_left_alone(provider, framework):
    with cost_warnings() as warned:
        with framework.handler(**RATES, max_cost=0) as handler:
            pass
        send(call_openai, provider)
    assert (len(provider.bill), handler.tracker.total_cost, warned) == (1, 0, [])


@sync_and_async
@pytest.mark.parametrize("way", ["with", "config"])
def test_a_call_in_a_tool_counts_in_the_tools_step(provider, way, awaited):
    @tool
    def consult(question: str) -> str:
        """Ask another model."""
        return str(call_openai(provider, False))

    handler, records = LangChainCostHandler(**RATES), []
    handler.tracker.subscribe(records.append)

    def use(config):
        config["tags"] = ["research"]
        return asyncio.run(consult.ainvoke("?", config)) if awaited else consult.invoke("?", config)

    if way == "with":
        with handler:
            use({})
    else:
        use({"callbacks": [handler]})
    assert [(record.step, *record.tags) for record in records] == [("consult", "research")]
    assert_exact(handler, provider)


def test_a_block_raises_a_refusal_that_a_chain_swallowed(provider):
    chain = RunnableLambda(lambda _: call_anthropic(provider, False))
    handler = LangChainCostHandler(**RATES, max_cost=0)
    with pytest.raises(BudgetExceededError), handler:
        chain.with_fallbacks([RunnableLambda(lambda _: "Sorry.")]).invoke("?")
    assert provider.requests == []


def test_bare_embeddings_count_in_a_retriever_that_was_given_the_handler(provider):
    class Retriever(BaseRetriever):
        def _get_relevant_documents(self, query):
            langchain_models.openai_embeddings(provider).embed_query(query)
            return []

    handler = LangChainCostHandler(**RATES)
    Retriever().invoke("A question.", {"callbacks": [handler]})
    assert_exact(handler, provider)


def test_bare_embeddings_stop_at_the_cap(provider):
    provider.reply = Reply(input_tokens=1000)
    embeddings = langchain_models.openai_embeddings(provider, chunk_size=1)
    handler = LangChainCostHandler(**RATES, max_cost=0.0025)
    with pytest.raises(BudgetExceededError), handler:
        embeddings.embed_documents(["A document."] * 10)
    assert len(provider.bill) == 3
    assert_exact(handler, provider)


@sync_and_async
@whole_and_streamed
@pytest.mark.parametrize(("ours", "other"), [(LangChain, LlamaIndex), (LlamaIndex, LangChain)])
def test_all_counts_the_other_frameworks_calls(provider, ours, other, streamed, awaited):
    with ours.handler(**RATES) as handler:
        run(other, other.models.openai_responses(provider), streamed=streamed, awaited=awaited)
    assert_exact(handler, provider)


@both_frameworks
def test_a_reranker_is_charged_by_its_search_units(framework):
    reply = {"results": [], "meta": {"billed_units": {"search_units": 2}}}
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=reply)))
    body = {"model": "rerank-v3.5", "query": "Fox?", "documents": ["A fox.", "A dog."]}
    rates = {"rerank-v3.5": Rates(input=0, output=0, per_search=0.002)}
    with framework.handler(rates=rates, max_cost=0.003, stop="next_call") as handler:
        client.post("http://cohere.test/v2/rerank", json=body)
        with pytest.raises(BudgetExceededError):
            client.post("http://cohere.test/v2/rerank", json=body)
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.004, 0)


@pytest.mark.parametrize("size", [None, 16])
def test_bedrocks_invoke_model_is_read_as_its_caller_reads_it(size):
    reply = {"type": "message", "content": [], "usage": {"input_tokens": 100, "output_tokens": 20}}

    def answer(connection):
        if connection.read():
            connection.send_whole(200, "application/json", json.dumps(reply).encode())

    with closing(Server(answer)) as server, LangChainCostHandler(**RATES) as handler:
        client = bedrock_client(f"http://127.0.0.1:{server.port}")
        body = client.invoke_model(modelId=CLAUDE, body=json.dumps(TO_CLAUDE))["body"]
        assert json.loads(b"".join(body.iter_chunks(size)) if size else body.read()) == reply
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.002, 0)


def test_a_direct_call_to_a_model_with_no_rate_is_not_sent(provider):
    handler = LangChainCostHandler(rates={"o3": Rates(input=1e-6, output=1e-6)})
    with pytest.raises(UnknownModelError), handler:
        send(call_openai, provider)
    assert provider.requests == []


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("videos", {"files": {"input_reference": b"picture"}}),
        ("chat/completions", {"content": [b"{", b"}"]}),
        ("chat/completions", {"content": b"\x1f\x8b", "headers": {"content-encoding": "gzip"}}),
        ("embeddings", {"json": {"model": "unknown", "input": "A fox."}}),
        ("rerank", {"json": {"model": "unknown", "query": "?", "documents": ["A fox."]}}),
    ],
)
def test_a_request_that_cannot_be_priced_is_not_silently_free(path, options):
    class Transport(httpx.BaseTransport):
        def handle_request(self, request):
            return httpx.Response(200, json={})

    handler = LangChainCostHandler(rates={"o3": Rates(input=1e-6, output=1e-6)})
    with cost_warnings() as warned, handler:
        httpx.Client(transport=Transport()).post(f"https://api.openai.com/v1/{path}", **options)
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "ask",
    [
        lambda client: client.videos.create(prompt="A fox."),
        lambda client: client.videos.remix("video_1", prompt="A red fox."),
        lambda client: client.beta.threads.runs.create("thread_1", assistant_id="asst_1"),
        lambda client: client.fine_tuning.jobs.create(model="gpt-4o", training_file="file_1"),
    ],
    ids=["video", "remix", "assistant", "fine-tuning"],
)
def test_openais_other_paid_apis_give_a_warning(provider, ask):
    with cost_warnings() as warned, LangChainCostHandler(**RATES):
        ask(answering(provider, {}))
    assert ["paid API" in each for each in warned] == [True]


def test_bedrocks_other_paid_apis_give_a_warning(provider):
    from botocore.exceptions import ClientError

    guardrail = {"guardrailIdentifier": "abc", "guardrailVersion": "1", "source": "INPUT"}
    agent = {"agentId": "a1", "agentAliasId": "b1", "sessionId": "s1", "inputText": "Hi"}
    agents = bedrock_client(provider, "bedrock-agent-runtime")
    requests = [
        partial(bedrock_client(provider).apply_guardrail, **guardrail, content=[]),
        partial(agents.invoke_agent, **agent),
        partial(agents.retrieve_and_generate, input={"text": "Hi"}),
    ]
    with cost_warnings() as warned, LangChainCostHandler(**RATES):
        for request in requests:
            with pytest.raises(ClientError):  # The loopback provider has none of them.
                request()
    assert ["paid API" in each for each in warned] == [True] * 3


@pytest.mark.parametrize(
    "ask",
    [
        lambda client: client.responses.create(prompt={"id": "pmpt_1"}),
        lambda client: client.responses.create(input="Hi", extra_body={"preset": "fast-search"}),
        lambda client: client.post("/decisions", body=DECISION, cast_to=object),
    ],
    ids=["stored prompt", "preset", "decision"],
)
def test_other_requests_that_are_billed_by_the_token_count(provider, ask):
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    with LangChainCostHandler(**RATES) as handler:
        ask(answering(provider, {"model": "gpt-4o", "usage": usage}))
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.002, 0)


def test_parallel_direct_calls_wait_for_each_other(provider):
    provider.reply = Reply(input_tokens=100, output_tokens=200, delay=0.02)
    client = openai_client(provider)

    def call():
        return client.chat.completions.create(**CHAT, max_tokens=200)

    handler = LangChainCostHandler(**RATES, max_cost=0.05, stop="next_call")
    with handler, ThreadPoolExecutor(16) as pool:
        calls = [pool.submit(copy_context().run, call) for _ in range(16)]
    errors = [type(each.exception()).__name__ for each in calls if each.exception()]
    assert errors == ["BudgetExceededError"] * 11
    assert_exact(handler, provider)


async def test_concurrent_direct_calls_wait_for_each_other(provider):
    provider.reply = Reply(input_tokens=100, output_tokens=200, delay=0.02)
    create = openai_client(provider, awaited=True).chat.completions.create
    with LangChainCostHandler(**RATES, max_cost=0.05, stop="next_call") as handler:
        calls = [create(**CHAT, max_tokens=200) for _ in range(16)]
        await asyncio.gather(*calls, return_exceptions=True)
    assert len(provider.bill) == 5
    assert_exact(handler, provider)


@allows_estimates
def test_a_direct_call_pays_for_its_lost_replies(provider, backoffs):
    lose_every_second_reply(provider, output_tokens=20)
    messages = [{"role": "user", "content": "Tell me more about the quick brown fox. " * 100}]
    create = openai_client(provider).chat.completions.create
    handler = LangChainCostHandler(**RATES, max_cost=0.1)
    with pytest.raises(BudgetExceededError), handler:
        list(map(lambda _: create(model="gpt-4o", messages=messages), range(50)))  # noqa: C417
    assert bill(provider) < 0.1 + bill(provider) / len(provider.bill)
    assert handler.tracker.total_cost == pytest.approx(bill(provider), rel=0.1)


@allows_estimates
@whole_and_streamed
def test_a_direct_reply_with_no_usage_is_estimated_from_its_text(provider, streamed):
    provider.reply = Reply(output_tokens=300, usage="never")
    with LangChainCostHandler(**RATES) as handler:
        list(openai_client(provider).chat.completions.create(**CHAT, stream=streamed))
    assert handler.tracker.estimated_part == pytest.approx(bill(provider), rel=0.2)


@allows_estimates
@pytest.mark.parametrize("sdk", [call_openai, call_bedrock, acall_anthropic, acall_gemini])
def test_a_direct_stream_is_cut_at_the_cap(provider, sdk):
    provider.reply = Reply(output_tokens=2000)
    handler = LangChainCostHandler(**RATES, max_cost=0.002)
    with provider.hold(after_chunks=80):
        with pytest.raises(BudgetExceededError), handler:
            send(sdk, provider, streamed=True)
        status = handler.tracker.status()
    assert 0.002 <= status.total_cost < 0.008
    assert status.reserved == 0


@allows_estimates
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_direct_stream_that_is_left_unread_is_charged(provider, is_closed):
    with LangChainCostHandler(**RATES) as handler:
        stream = openai_client(provider).chat.completions.create(**CHAT, stream=True)
        if is_closed:
            stream.close()
        else:
            del stream
            gc.collect()
    assert handler.tracker.estimated_part > 0
    assert handler.tracker.status().reserved == 0


@allows_estimates
@pytest.mark.parametrize("sdk", [acall_openai, acall_anthropic, acall_aiohttp])
@pytest.mark.parametrize("reply", [Reply(), Reply(status=400), Reply(drop=True)])
@whole_and_streamed
async def test_a_direct_call_uses_its_store_off_the_loop(
    provider, sqlite_url, loop_waits, backoffs, sdk, reply, streamed
):
    provider.reply = reply
    handler = LangChainCostHandler(CostTracker(store=sqlite_url, max_cost=5), **RATES)
    with handler:
        await asyncio.gather(sdk(provider, streamed), return_exceptions=True)
    status = await handler.tracker.astatus()
    assert (loop_waits, status.reserved, status.total_cost > 0) == ([], 0, not reply.status)
