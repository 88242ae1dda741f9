"""A request counts once in each budget, whatever leads to it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import product

import httpx
import httpx2
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import LLM, BaseChatModel
from langchain_core.messages import HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from llama_index.core.llms import LLMMetadata
from llama_index.llms.langchain import LangChainLLM

from executionkit_integrations import CostTracker
from executionkit_integrations.langchain import LangChainCostHandler, MeteredEmbeddings
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import Reply, langchain_models
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.wire.helpers import (
    CHAT,
    RATES,
    allows_estimates,
    assert_exact,
    bill,
    both_frameworks,
    cost_warnings,
    lose_every_second_reply,
    openai_client,
    retrying_model,
    sync_and_async,
    whole_and_streamed,
)

MODES = ("calls", "all", "off")
PROMPTS = ["One.", "Number two.", "And the third of them."]


class Bridged(LangChainLLM):
    @property
    def metadata(self):
        """The class's own fails without packages for other providers."""
        return LLMMetadata(model_name="bridged", is_chat_model=True)


@both_frameworks
@sync_and_async
@whole_and_streamed
@pytest.mark.parametrize(
    "name", ["openai_responses", "openai_completions", "gemini", "bedrock", "ollama"]
)
@allows_estimates
def test_a_frameworks_call_is_not_also_a_direct_call(provider, framework, name, streamed, awaited):
    with framework.handler(**RATES) as handler:
        model = getattr(framework.models, name)(provider)
        run(framework, model, streamed=streamed, awaited=awaited)
    assert handler.tracker.usage.llm_calls == 1
    if not (streamed and name == "openai_completions"):  # That stream has no usage.
        assert_exact(handler, provider)


@sync_and_async
@pytest.mark.parametrize("watch", ["calls", "all"])
@pytest.mark.parametrize("name", ["openai_chat", "openai_completions", "ollama_completions"])
def test_a_batch_adds_up(provider, name, watch, awaited):
    model = getattr(langchain_models, name)(provider)
    prompts = [[HumanMessage(each)] for each in PROMPTS] if name == "openai_chat" else PROMPTS
    with cost_warnings() as warned, LangChainCostHandler(**RATES, watch=watch) as handler:
        asyncio.run(model.agenerate(prompts)) if awaited else model.generate(prompts)
    assert_exact(handler, provider)
    assert warned == []


@both_frameworks
def test_direct_calls_beside_interleaved_streams_count_once_each(provider, framework):
    model = framework.models.openai_responses(provider)
    with framework.handler(**RATES) as handler:
        streams = [framework.stream(model, prompt) for prompt in PROMPTS[:2]]
        for _ in range(2):
            openai_client(provider).chat.completions.create(**CHAT)
            list(map(next, streams))
        list(map(list, streams))
    assert handler.tracker.usage.llm_calls == len(provider.bill) == 4
    assert_exact(handler, provider)


def test_a_direct_call_from_a_callback_is_not_the_models(provider):
    class Moderator(BaseCallbackHandler):
        def on_chat_model_start(self, *args, **kwargs):
            openai_client(provider).chat.completions.create(**CHAT | {"model": "moderator"})

    handler = LangChainCostHandler(**RATES, watch="calls")
    with cost_warnings() as warned, handler:
        langchain_models.openai_chat(provider).invoke("Hi", {"callbacks": [handler, Moderator()]})
    assert handler.tracker.usage.input_tokens == provider.bill.where(model="gpt-4o").input_tokens
    assert warned == []


@both_frameworks
@pytest.mark.parametrize(("first", "second"), list(product(MODES, MODES)))
@allows_estimates
def test_both_frameworks_handlers_on_one_tracker(provider, framework, first, second):
    tracker = CostTracker()
    with (
        LangChainCostHandler(tracker, **RATES, watch=first) as handler,
        LlamaIndexCostHandler(tracker, **RATES, watch=second),
    ):
        framework.call(framework.models.openai_chat(provider))
    assert_exact(handler, provider)


@both_frameworks
def test_each_of_two_budgets_and_their_parent_count_everything_once(provider, framework):
    parent = CostTracker()
    with (
        LangChainCostHandler(parent.child(), **RATES) as first,
        LlamaIndexCostHandler(parent.child(), **RATES) as second,
    ):
        framework.call(framework.models.openai_chat(provider))
        openai_client(provider).chat.completions.create(**CHAT)
    assert_exact(first, provider)
    assert_exact(second, provider)
    assert parent.total_cost == bill(provider)


@both_frameworks
def test_a_handler_that_is_off_ignores_direct_calls_beside_one_that_watches(provider, framework):
    with (
        framework.handler(**RATES, watch="off") as off,
        framework.handler(**RATES) as watching,
    ):
        framework.call(framework.models.openai_chat(provider))
        first_call = bill(provider)
        openai_client(provider).chat.completions.create(**CHAT)
    assert off.tracker.total_cost == first_call
    assert_exact(watching, provider)


@allows_estimates
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("watch", ["calls", "all"])
def test_langchain_llm_counts_each_attempt_once(provider, watch, is_shared, backoffs):
    lose_every_second_reply(provider)
    outer = LlamaIndexCostHandler(**RATES, watch=watch)
    inner = LangChainCostHandler(outer.tracker if is_shared else None, **RATES, watch=watch)
    with outer, inner:
        LlamaIndex.call(Bridged(retrying_model(LangChain, "openai_chat", provider)))
    for handler in (outer, inner):
        assert handler.tracker.total_cost == pytest.approx(bill(provider), rel=0.1)
        assert handler.tracker.status().reserved == 0


def test_langchain_llm_is_exact_under_llama_indexs_handler_alone(provider):
    with LlamaIndexCostHandler(**RATES) as handler:
        LlamaIndex.call(Bridged(langchain_models.openai_chat(provider)))
    assert_exact(handler, provider)


@sync_and_async
def test_a_model_that_wraps_another_counts_once(provider, awaited):
    class Wrapper(BaseChatModel):
        _llm_type = "wrapper"

        def _generate(self, messages, stop=None, run_manager=None):
            message = langchain_models.openai_chat(provider).invoke(messages)
            return ChatResult(generations=[ChatGeneration(message=message)])

    with LangChainCostHandler(**RATES) as handler:
        run(LangChain, Wrapper(), streamed=False, awaited=awaited)
    assert_exact(handler, provider)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_custom_model_pays_for_all_that_it_sends(provider, at_once):
    provider.reply = Reply(delay=0.05 * at_once)
    create = openai_client(provider).chat.completions.create

    class Voting(LLM):
        _llm_type = "voting"

        def _call(self, prompt, stop=None, run_manager=None):
            with ThreadPoolExecutor(3 if at_once else 1) as pool:
                votes = [pool.submit(copy_context().run, create, **CHAT) for _ in range(3)]
            return votes[0].result().choices[0].message.content

    with LangChainCostHandler(**RATES) as handler:
        Voting().invoke("Hi")
    assert len(provider.bill) == 3
    assert_exact(handler, provider)


def test_metered_embeddings_count_once_in_a_block(provider):
    with LangChainCostHandler(**RATES) as handler:
        embeddings = MeteredEmbeddings(langchain_models.openai_embeddings(provider), handler)
        embeddings.embed_documents(PROMPTS)
    assert_exact(handler, provider)


@whole_and_streamed
async def test_a_metered_provider_counts_once_in_a_block(provider, streamed):
    from executionkit import Provider

    from executionkit_integrations.executionkit import MeteredProvider

    handler = LangChainCostHandler(**RATES)
    async with Provider(provider.openai_url, "gpt-4o", api_key="key") as plain, handler:
        metered = MeteredProvider(plain, handler.tracker, **RATES)
        if streamed:
            assert [text async for text in metered.stream(CHAT["messages"])]
        else:
            await metered.complete(CHAT["messages"])
    assert_exact(handler, provider)


@pytest.mark.parametrize("inside", ["sdk", "model"])
@pytest.mark.parametrize("outside", ["sdk", "model"])
async def test_a_gateway_in_the_same_process_counts_once(provider, outside, inside):
    from fastapi import FastAPI

    gateway = FastAPI()

    @gateway.post("/v1/chat/completions")
    async def forward(body: dict):
        if inside == "sdk":
            return await openai_client(provider, awaited=True).chat.completions.create(**body)
        message = await langchain_models.openai_chat(provider).ainvoke(body["messages"])
        choice = {"index": 0, "message": {"role": "assistant", "content": message.content}}
        return {"choices": [choice], "usage": message.response_metadata["token_usage"]}

    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(gateway))
    with LangChainCostHandler(**RATES) as handler:
        if outside == "sdk":
            sdk = openai_client("http://gateway.test", awaited=True, http_client=client)
            await sdk.chat.completions.create(**CHAT)
        else:
            model = langchain_models.openai_chat("http://gateway.test", http_async_client=client)
            await model.ainvoke("Hi")
    assert_exact(handler, provider)


def test_a_redirect_and_a_round_of_auth_are_one_attempt(provider):
    class Renewing(httpx.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                yield request

    moved = httpx.Response(307, headers={"location": f"{provider.openai_url}/chat/completions"})
    mounts = {"http://old.test": httpx.MockTransport(lambda _: moved)}
    provider.script(Reply(status=401))
    client = httpx.Client(mounts=mounts, auth=Renewing(), follow_redirects=True)
    with LangChainCostHandler(**RATES) as handler, client:
        client.post("http://old.test/v1/chat/completions", json=CHAT)
    assert (len(provider.requests), handler.tracker.usage.llm_calls) == (2, 1)
    assert_exact(handler, provider)
