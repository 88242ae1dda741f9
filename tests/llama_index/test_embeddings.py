"""Embeddings count and are capped."""

import asyncio
from functools import lru_cache

import pytest
from llama_index.core import Document, MockEmbedding
from llama_index.core.embeddings import MockMultiModalEmbedding
from llama_index.core.ingestion import IngestionPipeline
from llama_index.core.schema import TextNode
from llama_index.core.storage.kvstore import SimpleKVStore
from openai import RateLimitError

from executionkit_integrations import BudgetExceededError, CostWarning, UnknownModelError
from tests.llama_index.helpers import RATES, assert_exact, finish, make_handler, until
from tests.loopback import Reply
from tests.loopback import llama_index_models as models

BATCH = 100 * RATES["embedding"]  # What the provider bills for any request here.
TEXTS = [f"Text number {n}" for n in range(25)]


@pytest.fixture
def model(provider):
    return models.openai_embeddings(provider, embed_batch_size=10)


@pytest.mark.parametrize("prefix", ["", "a"])
@pytest.mark.parametrize("reuse_client", [True, False])
async def test_openai_embeddings_are_exact(prefix, reuse_client, provider, model):
    provider.reply, model.reuse_client = Reply(), reuse_client
    with make_handler() as handler:
        await finish(getattr(model, f"{prefix}get_query_embedding")("A question"))
        await finish(getattr(model, f"{prefix}get_text_embedding")("A text"))
        await finish(getattr(model, f"{prefix}get_text_embedding_batch")(TEXTS))
    assert handler.tracker.usage.llm_calls == 0
    assert_exact(handler, provider, calls=5)


@pytest.mark.parametrize("prefix", ["", "a"])
async def test_cache_hits_cost_nothing_and_are_not_refused(prefix, provider, model):
    model.embeddings_cache = SimpleKVStore()
    embed = getattr(model, f"{prefix}get_text_embedding_batch")
    with make_handler(max_cost=3 * BATCH) as handler:
        with pytest.raises(BudgetExceededError):
            await finish(embed(TEXTS))
        assert len(await finish(embed(TEXTS))) == 25
        await finish(getattr(model, f"{prefix}get_query_embedding")(TEXTS[0]))
    assert_exact(handler, provider, calls=3)


@pytest.fixture(scope="module")
def documents():
    return [Document(text=f"Document number {n}") for n in range(10_000)]


@pytest.mark.parametrize(
    ("method", "stop", "workers"),
    [
        ("run", "at_limit", None),
        ("arun", "at_limit", None),
        ("arun", "next_call", 4),
        ("arun", "before_limit", None),
    ],
)
async def test_ten_thousand_documents_stop_within_one_batch(
    method, stop, workers, provider, documents
):
    provider.reply = Reply(input_tokens=500)
    model = models.openai_embeddings(provider, embed_batch_size=100, num_workers=workers)
    pipeline = IngestionPipeline(transformations=[model], disable_cache=True)
    with make_handler(max_cost=0.0052, stop=stop) as handler, pytest.raises(BudgetExceededError):
        await finish(getattr(pipeline, method)(documents=documents))
    # Each batch costs 0.0005, and could have cost about 0.002.
    assert_exact(handler, provider, calls=7 if stop == "before_limit" else 11)


async def test_a_refused_async_batch_ends_only_when_its_paid_requests_have(provider, model):
    with make_handler(max_cost=1) as handler, provider.hold():
        model.num_workers = 2
        batch = asyncio.create_task(model.aget_text_embedding_batch(TEXTS))
        await asyncio.to_thread(provider.wait_for_held, 2)
        handler.max_cost = BATCH
        provider.release(1)
        await until(lambda: handler.tracker.total_cost)
        assert not (await asyncio.wait([batch], timeout=0.05))[0]
    with pytest.raises(BudgetExceededError):
        await batch
    assert_exact(handler, provider, calls=2)


async def test_a_cancelled_batch_is_estimated_and_leaves_nothing_reserved(provider, model):
    with make_handler(max_cost=1, tokenizer=str.split) as handler, provider.hold():
        batch = asyncio.create_task(model.aget_text_embedding_batch(TEXTS))
        await until(lambda: provider.in_flight == 3)
        batch.cancel()
        with pytest.warns(CostWarning, match="CancelledError"):  # noqa: PT031
            await asyncio.wait([batch])
            await until(lambda: not handler.tracker.reserved)
    assert handler.tracker.usage.embedding_tokens == 75


def test_a_rejected_batch_costs_nothing(provider, model):
    provider.reply = Reply(status=429)
    with make_handler() as handler, pytest.raises(RateLimitError):
        model.get_text_embedding_batch(TEXTS)
    assert_exact(handler, provider, calls=0)


@pytest.mark.parametrize("prefix", ["", "a"])
async def test_another_model_is_estimated_once_for_each_text(prefix):
    embed = getattr(MockEmbedding(embed_dim=2), f"{prefix}get_text_embedding_batch")
    with make_handler(tokenizer=str.split) as handler, pytest.warns(CostWarning, match="estimate"):
        await finish(embed(TEXTS))
    assert handler.tracker.usage.embedding_tokens == 75
    assert handler.tracker.estimated_part == handler.tracker.total_cost == 75e-6


@pytest.mark.parametrize("prefix", ["", "a"])
async def test_a_model_that_sends_texts_one_by_one_is_stopped_inside_a_batch(prefix):
    embed = getattr(MockEmbedding(embed_dim=2), f"{prefix}get_text_embedding_batch")
    with (
        make_handler(tokenizer=str.split, max_cost=10e-6) as handler,
        pytest.warns(CostWarning),
        pytest.raises(BudgetExceededError),
    ):
        await finish(embed(TEXTS))
    assert (handler.tracker.usage.embedding_tokens, handler.tracker.reserved) == (12, 0)


@pytest.mark.parametrize("prefix", ["", "a"])
async def test_images_count_once_and_are_capped(prefix):
    model = MockMultiModalEmbedding(embed_dim=2)
    with make_handler(max_cost=0.0025) as handler, pytest.warns(CostWarning):  # noqa: PT031
        await finish(getattr(model, f"{prefix}get_image_embedding")("a.png"))
        with pytest.raises(BudgetExceededError):
            await finish(getattr(model, f"{prefix}get_image_embedding_batch")(["b.png"] * 5))
    assert (handler.tracker.usage.embedding_tokens, handler.tracker.reserved) == (3000, 0)


def test_a_model_that_passes_texts_on_counts_once_for_both_handlers(provider, model):
    class Prefixing(MockEmbedding):
        def _get_text_embeddings(self, texts):
            return model.get_text_embedding_batch([f"passage: {text}" for text in texts])

    outer, inner = make_handler(), make_handler()
    inner.attach(model)
    outer.attach(Prefixing(embed_dim=2)).get_text_embedding_batch(TEXTS)
    assert_exact(outer, provider, calls=3)
    assert_exact(inner, provider, calls=3)


def test_embeddings_with_no_rate_are_counted_and_warned_about(provider, model):
    with (
        make_handler(embedding_rate=None) as handler,
        pytest.warns(CostWarning, match="embedding_rate="),
    ):
        model([TextNode(text="Paris")])
    assert (handler.tracker.usage.embedding_tokens, handler.tracker.total_cost) == (100, 0)


def test_before_limit_refuses_embeddings_with_no_rate(provider, model):
    with (
        make_handler(embedding_rate=None, max_cost=1, stop="before_limit"),
        pytest.raises(UnknownModelError, match="embedding_rate="),
    ):
        model.get_text_embedding("Paris")
    assert provider.requests == []


def cached_class(decorate):
    """An embedding class whose method for a text has a cache, and the texts that it has sent."""
    sent = []

    @lru_cache
    def embed(*arguments):
        sent.append(arguments[-1])
        return [0.5]

    class Cached(MockEmbedding):
        __hash__ = object.__hash__
        _get_text_embedding = decorate(embed)

        def _get_query_embedding(self, query):
            return self._get_text_embedding(query)

    return Cached, sent


@pytest.mark.parametrize("decorate", [lambda method: method, staticmethod, classmethod])
def test_a_request_method_with_its_own_cache_is_charged_only_for_misses(decorate):
    cls, sent = cached_class(decorate)
    model = cls(embed_dim=1)
    model.get_text_embedding("Warm")
    with make_handler(tokenizer=str.split) as handler, pytest.warns(CostWarning):  # noqa: PT031
        model.get_text_embedding_batch(["Warm", "Two words", "Two words"])
        model.get_query_embedding("Two words")
        assert cls._get_text_embedding.cache_info().hits == 3
        cls._get_text_embedding.cache_clear()
        model.get_text_embedding("Two words")
    assert sent == ["Warm", "Two words", "Two words"]
    assert (handler.tracker.usage.embedding_tokens, handler.tracker.reserved) == (4, 0)


@pytest.mark.parametrize("decorate", [staticmethod, classmethod])
async def test_a_request_method_that_needs_no_model_is_capped_and_works_on_its_class(decorate):
    async def aembed(*arguments):
        return [len(arguments[-1])]

    class Shared(MockEmbedding):
        _get_text_embedding = decorate(lambda *arguments: [len(arguments[-1])])
        _aget_text_embedding = decorate(aembed)

    model = make_handler(max_cost=0).attach(Shared(embed_dim=1))
    for embed in (model.get_text_embedding, model.aget_text_embedding):
        with pytest.raises(BudgetExceededError):
            await finish(embed("Hello"))
    assert Shared._get_text_embedding("Hello") == await Shared._aget_text_embedding("Hello") == [5]


async def test_an_async_method_that_runs_the_sync_one_in_an_executor_counts_once():
    class Threaded(MockEmbedding):
        async def _aget_text_embedding(self, text):
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(None, self._get_text_embedding, text)

    handler = make_handler(tokenizer=str.split, max_cost=1)
    with pytest.warns(CostWarning):
        await handler.attach(Threaded(embed_dim=1)).aget_text_embedding_batch(TEXTS)
    assert (handler.tracker.usage.embedding_tokens, handler.tracker.reserved) == (75, 0)
