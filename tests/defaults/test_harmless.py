"""A program gives the same results under a handler as without one."""

import asyncio
import copy
import inspect
import json
import pickle
import weakref
from decimal import Decimal
from functools import partial

import aiohttp
import pytest
import tenacity
from langchain_core.language_models import FakeListChatModel, FakeListLLM
from llama_index.core import MockEmbedding
from llama_index.core.extractors import KeywordExtractor
from llama_index.core.schema import TextNode

from executionkit_integrations import BudgetExceededError
from tests.core.clients import RATES, LangChain, LlamaIndex, billed
from tests.langchain.helpers import auntil
from tests.loopback import Reply, llama_index_models
from tests.wire.helpers import CHAT, cost_warnings


@pytest.fixture
def no_unexpected_cost_warning():
    """These models report no usage."""
    with cost_warnings():
        yield


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda each: pickle.loads(pickle.dumps(each)),
        lambda each: weakref.WeakMethod(each)(),
    ],
)
async def test_a_models_method_can_be_copied_and_is_still_covered(duplicate):
    model = FakeListChatModel(responses=["Yes."])
    with LangChain.Handler(**RATES) as handler:
        assert duplicate(model.invoke)("Hi").text == "Yes."
        assert (await duplicate(model.ainvoke)("Hi")).text == "Yes."
    assert handler.tracker.usage.llm_calls == 2


def test_a_wrapped_method_keeps_its_kind_and_its_attributes():
    class Retrying(FakeListChatModel):
        @tenacity.retry
        def _generate(self, *args, **kwargs):
            return super()._generate(*args, **kwargs)

    model = Retrying(responses=["Yes."])
    assert isinstance(model._generate.retry, tenacity.Retrying)
    assert inspect.iscoroutinefunction(model.ainvoke)
    assert inspect.isgeneratorfunction(model.stream)
    assert inspect.isasyncgenfunction(model.astream)
    assert pickle.loads(pickle.dumps(Retrying.ainvoke)) is Retrying.ainvoke


def test_a_wrapper_model_may_pass_keywords_in_any_order():
    class Wrapper(FakeListChatModel):
        def _generate(self, messages, stop=None, run_manager=None):
            return FakeListChatModel(responses=["Yes."])._generate(stop=stop, messages=messages)

    with LangChain.Handler(**RATES):
        assert Wrapper(responses=[]).invoke("Hi").text == "Yes."


async def test_an_embedding_model_may_pass_its_batch_to_another():
    class Wrapper(MockEmbedding):
        async def aget_text_embedding_batch(self, texts):
            return await MockEmbedding(embed_dim=1).aget_text_embedding_batch(texts)

    wrapper = Wrapper(embed_dim=1)
    LlamaIndex.Handler(**RATES).attach(wrapper)
    assert await wrapper.aget_text_embedding_batch(["a", "b"]) == [[0.5], [0.5]]


async def test_a_batch_that_was_refused_in_part_can_be_cancelled():
    class Stuck(MockEmbedding):
        async def _aget_text_embeddings(self, texts):
            await asyncio.Event().wait()

    options = {"embedding_rate": 1, "max_cost": 3, "stop": "before_limit", "raise_on_exit": False}
    with LlamaIndex.Handler(**RATES, **options) as handler:
        refusals, model = [], Stuck(embed_dim=1, embed_batch_size=1)
        handler.tracker.on_refusal(refusals.append)
        batch = asyncio.create_task(model.aget_text_embedding_batch(["a", "b" * 500]))
        await auntil(lambda: refusals)
        batch.cancel()
        await asyncio.wait([batch])
    assert batch.cancelled()


def test_models_that_share_a_rate_limiter_keep_their_own_budgets(provider):
    provider.reply = Reply(output_tokens=100)
    anns, bobs = llama_index_models.openai_chat(provider), llama_index_models.openai_chat(provider)
    ann, bob = LlamaIndex.Handler(**RATES), LlamaIndex.Handler(**RATES)
    ann.attach(anns)
    bob.attach(bobs)
    bobs.rate_limiter = anns.rate_limiter
    bobs.complete("Hi")
    assert (ann.tracker.total_cost, bob.tracker.total_cost) == (0, 0.1)


async def test_an_aiohttp_sessions_own_json_encoder_is_used(provider):
    body = CHAT | {"stream": True, "temperature": Decimal("0.5")}
    async with (
        LangChain.Handler(**RATES) as handler,
        aiohttp.ClientSession(json_serialize=partial(json.dumps, default=float)) as session,
        session.post(f"{provider.openai_url}/chat/completions", json=body) as response,
    ):
        await response.read()
    assert handler.tracker.total_cost == billed(provider) > 0


def test_a_refusal_by_langchains_handler_passes_through_llama_indexs_sync_code(provider):
    extractor = KeywordExtractor(llm=llama_index_models.openai_chat(provider), show_progress=False)
    with pytest.raises(BudgetExceededError), LangChain.Handler(**RATES, max_cost=0):
        extractor([TextNode(text="A fox.")])


async def test_a_text_model_that_cannot_stream_gives_one_chunk():
    with LangChain.Handler(**RATES) as handler:
        assert [each async for each in FakeListLLM(responses=["Yes."]).astream("Hi")] == ["Yes."]
        assert list(FakeListLLM(responses=["Yes."]).stream("Hi")) == ["Yes."]
    assert handler.tracker.usage.llm_calls == 2
