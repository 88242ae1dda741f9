"""The watcher beside other packages that patch the HTTP libraries, set up in either order."""

import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from http.client import HTTPConnection, HTTPResponse

import httpx
import httpx2
import pytest
import requests

from executionkit_integrations import BudgetExceededError, Rates
from executionkit_integrations._wire.patches import PATCHES
from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import Reply, langchain_models, llama_index_models
from tests.loopback.server import Server
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.wire.helpers import (
    CHAT,
    RATES,
    allows_estimates,
    assert_exact,
    bill,
    cost_warnings,
    gemini_client,
    lose_every_second_reply,
    openai_client,
    sync_and_async,
)
from tests.wire.test_bad_bodies import JSON, WHOLE
from tests.wire.test_requests import STREAMED
from tests.wire.test_retries import PROMPT

# Sentry sees requests in the standard library, where it wraps these.
STDLIB_METHODS = {
    HTTPConnection: ("putrequest", "getresponse"),
    HTTPResponse: ("read", "close"),
    subprocess.Popen: ("__init__", "wait", "communicate"),
}


@contextmanager
def sentry(tmp_path):
    import sentry_sdk
    from sentry_sdk.integrations.httpx import HttpxIntegration
    from sentry_sdk.integrations.httpx2 import Httpx2Integration
    from sentry_sdk.integrations.stdlib import StdlibIntegration

    # Sentry never takes its wraps off, and makes them once for each process.
    with pytest.MonkeyPatch.context() as patch:
        for library in (httpx, httpx2):
            for client in (library.Client, library.AsyncClient):
                patch.setattr(client, "send", client.send)
        for owner, methods in STDLIB_METHODS.items():
            for name in methods:
                patch.setattr(owner, name, getattr(owner, name))
        patch.setattr("sentry_sdk.integrations._processed_integrations", set())
        integrations = [HttpxIntegration(), Httpx2Integration(), StdlibIntegration()]
        sentry_sdk.init(default_integrations=False, integrations=integrations)
        yield
        sentry_sdk.get_global_scope().set_client(None)


@contextmanager
def opentelemetry(tmp_path):
    from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
    from opentelemetry.instrumentation.requests import RequestsInstrumentor

    instrumentors = [HTTPXClientInstrumentor(), RequestsInstrumentor()]
    # It leaves its wrap of requests in place if another is on top.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(requests.Session, "send", requests.Session.send)
        for each in instrumentors:
            each.instrument()
        yield
        for each in instrumentors:
            each.uninstrument()


def vcrpy(tmp_path):
    import vcr

    return vcr.use_cassette(str(tmp_path / "cassette.yaml"))


@contextmanager
def respx(tmp_path):
    import respx

    with respx.mock(assert_all_called=False) as router:
        router.route().pass_through()
        yield


def make_calls(provider):
    """Through httpx2, httpx, botocore, requests and aiohttp."""

    async def acall():
        await langchain_models.openai_responses(provider).ainvoke("Hi")
        async with gemini_client(provider).aio as gemini:
            await gemini.models.generate_content(model="gemini-2.5-flash", contents="Hi")

    langchain_models.openai_chat(provider).invoke("Hi")
    list(langchain_models.ollama(provider).stream("Hi"))
    langchain_models.bedrock(provider).invoke("Hi")
    httpx.post(f"{provider.openai_url}/chat/completions", json=CHAT)
    requests.post(f"{provider.openai_url}/chat/completions", json=CHAT)
    with requests.post(f"{provider.openai_url}/chat/completions", json=STREAMED, stream=True) as r:
        list(r.iter_lines())
    asyncio.run(acall())


@pytest.mark.parametrize("neighbour", [sentry, opentelemetry, vcrpy, respx])
@pytest.mark.parametrize("first", ["watcher", "neighbour"])
def test_the_total_is_the_bill_while_it_patches_and_after(provider, tmp_path, neighbour, first):
    PATCHES.uninstall()
    with cost_warnings() as warned, ExitStack() as patched:
        if first == "neighbour":
            patched.enter_context(neighbour(tmp_path))
        handler = LangChainCostHandler(**RATES)
        if first == "watcher":
            patched.enter_context(neighbour(tmp_path))
        with handler:
            make_calls(provider)
        assert_exact(handler, provider)
        patched.close()
        with handler:
            make_calls(provider)
    assert_exact(handler, provider)
    assert (len(provider.bill), warned) == (16, [])


def test_requests_are_still_counted_once_opentelemetry_is_turned_off(provider, tmp_path):
    from opentelemetry.instrumentation.requests import RequestsInstrumentor

    PATCHES.uninstall()
    with opentelemetry(tmp_path), LangChainCostHandler(**RATES) as handler:
        RequestsInstrumentor().uninstrument()
        requests.post(f"{provider.openai_url}/chat/completions", json=CHAT)
    assert_exact(handler, provider)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("first", ["watcher", "mock"])
def test_a_reply_that_responses_mocks_counts_like_a_real_one(provider, first, stream):
    import responses

    PATCHES.uninstall()
    url = f"{provider.openai_url}/chat/completions"
    if first == "watcher":
        LangChainCostHandler(**RATES)
    with responses.RequestsMock() as mock, LangChainCostHandler(**RATES) as handler:
        mock.post(url, body=WHOLE, content_type=JSON)
        assert requests.post(url, json=CHAT, stream=stream).content == WHOLE
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.002, 0)
    assert provider.requests == []


def test_a_replayed_cassette_counts_like_the_recording(provider, tmp_path):
    totals = []
    for _ in range(2):
        with vcrpy(tmp_path), LangChainCostHandler(**RATES) as handler:
            make_calls(provider)
        totals.append(handler.tracker.total_cost)
    assert totals == [bill(provider)] * 2


@pytest.mark.filterwarnings("ignore::executionkit_integrations.CostWarning")
@pytest.mark.parametrize("name", ["groq", "mistral", "cohere"])
def test_a_refusal_passes_at_once_through_other_sdks(provider, name):
    import cohere
    import groq
    from mistralai.client import Mistral

    create = {
        "groq": groq.Groq(base_url=provider.url, api_key="key").chat.completions.create,
        "mistral": Mistral(server_url=provider.url, api_key="key").chat.complete,
        "cohere": cohere.ClientV2("key", base_url=provider.url).chat,
    }[name]
    handler, refusals = LangChainCostHandler(**RATES, max_cost=0), []
    handler.tracker.on_refusal(refusals.append)
    with pytest.raises(BudgetExceededError), handler:
        create(**CHAT)
    assert (provider.requests, len(refusals)) == ([], 1)


@pytest.mark.parametrize("way", ["with", "manager"])
def test_llama_indexs_cohere_reranker_is_counted_and_refused(way):
    from llama_index.core.callbacks import CallbackManager
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.postprocessor.cohere_rerank import CohereRerank

    results = [{"index": 0, "relevance_score": 0.9}]
    reply = json.dumps({"results": results, "meta": {"billed_units": {"search_units": 1}}})

    def answer(connection):
        if connection.read():
            connection.send_whole(200, "application/json", reply.encode())

    rates = {"rerank-v3.5": Rates(input=0, output=0, per_search=0.002)}
    handler = LlamaIndexCostHandler(rates=rates, max_cost=0.001, stop="next_call")
    nodes = [NodeWithScore(node=TextNode(text="A fox."))]
    with closing(Server(answer)) as server, handler if way == "with" else nullcontext():
        url = f"http://127.0.0.1:{server.port}"
        reranker = CohereRerank(model="rerank-v3.5", api_key="key", base_url=url)
        reranker.callback_manager = CallbackManager([] if way == "with" else [handler])
        assert reranker.postprocess_nodes(nodes, query_str="Fox?")
        with pytest.raises(BudgetExceededError):
            reranker.postprocess_nodes(nodes, query_str="Fox?")
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.002, 0)


@pytest.mark.parametrize("name", ["cohere", "mistral"])
def test_before_limit_holds_where_llama_index_sends_another_limit(provider, name):
    """Its Cohere class sends no limit, and Mistral's `additional_kwargs` override the model's."""
    provider.reply = lambda request: Reply(output_tokens=request.limit or 6000)
    options = {"additional_kwargs": {"max_tokens": 6000}} if name == "mistral" else {}
    model = getattr(llama_index_models, name)(provider, max_tokens=10, **options)
    handler = LlamaIndexCostHandler(**RATES, max_cost=0.1, stop="before_limit")
    with suppress(BudgetExceededError), handler:
        LlamaIndex.call(model)
    assert handler.tracker.total_cost == bill(provider) <= 0.1


async def test_no_call_blocks_the_event_loop(provider):
    """As `langgraph dev` checks it."""
    from blockbuster import blockbuster_ctx

    model, client = langchain_models.openai_chat(provider), openai_client(provider, awaited=True)

    async def make_async_calls():
        await model.ainvoke("Hi")
        await client.chat.completions.create(**CHAT)

    await make_async_calls()  # The SDK reads files on its first call.
    provider.bill.clear()
    handler = LangChainCostHandler(**RATES)
    with blockbuster_ctx("executionkit_integrations"), handler:
        await make_async_calls()
    assert_exact(handler, provider)


def test_the_first_handler_may_be_made_on_an_event_loop():
    program = """
import asyncio, warnings
from blockbuster import blockbuster_ctx
from executionkit_integrations import CostWarning
from executionkit_integrations.langchain import LangChainCostHandler

async def make_handler():
    with blockbuster_ctx():
        LangChainCostHandler(input_rate=1e-6, output_rate=1e-6)

warnings.simplefilter("error", CostWarning)
asyncio.run(make_handler())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


other_providers = pytest.mark.parametrize(
    ("framework", "name"),
    [
        *((LangChain, name) for name in ("gemini", "cohere", "mistral", "groq")),
        *((LlamaIndex, name) for name in ("gemini", "cohere", "mistral")),
    ],
)


def with_default_retries(framework, name, provider):
    """The class's own default, which the loopback's factories turn off."""
    factory = getattr(framework.models, name)
    field = type(factory(provider)).model_fields.get("max_retries")
    return factory(provider, **({"max_retries": field.default} if field else {}))


@allows_estimates
@sync_and_async
@pytest.mark.usefixtures("backoffs")
@other_providers
def test_the_cap_holds_when_every_second_reply_is_lost(provider, framework, name, awaited):
    """Some of these retry a lost reply, and the rest leave that to their caller."""
    lose_every_second_reply(provider, output_tokens=20)
    model = with_default_retries(framework, name, provider)

    async def acall_until_refused():
        for _ in range(50):
            with failing_unless_refused():
                await framework.acall(model, PROMPT)

    def call_until_refused():
        for _ in range(50):
            with failing_unless_refused():
                framework.call(model, PROMPT)

    with framework.handler(**RATES, max_cost=0.1) as handler, pytest.raises(BudgetExceededError):
        asyncio.run(acall_until_refused()) if awaited else call_until_refused()
    assert bill(provider) < 0.1 + bill(provider) / len(provider.bill)
    assert handler.tracker.total_cost == pytest.approx(bill(provider), rel=0.1)
    assert handler.tracker.status().reserved == 0


@contextmanager
def failing_unless_refused():
    try:
        yield
    except BudgetExceededError:
        raise
    except Exception:
        return


@allows_estimates
@pytest.mark.parametrize("way", ["sync", "async", "stream"])
@other_providers
def test_a_refusal_on_the_wire_reaches_the_caller_at_once(provider, framework, name, way, backoffs):
    """The other framework's handler sees these calls only as requests."""
    other = LlamaIndex if framework is LangChain else LangChain
    model = with_default_retries(framework, name, provider)
    with other.handler(**RATES, max_cost=0), pytest.raises(BudgetExceededError):
        run(framework, model, streamed=way == "stream", awaited=way == "async")
    assert (provider.requests, backoffs) == ([], [])
