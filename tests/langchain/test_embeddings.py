"""MeteredEmbeddings."""

import asyncio
import copy
import pickle

import openai
import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.runnables import RunnableLambda
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.store.base.batch import AsyncBatchedBaseStore
from langgraph.store.memory import InMemoryStore

from executionkit_integrations import (
    BudgetExceededError,
    CostTracker,
    CostWarning,
    UnknownModelError,
)
from executionkit_integrations.langchain import MeteredEmbeddings
from tests.loopback import Reply, langchain_models

from .helpers import assert_estimated, auntil, make_handler, totals, using, warns_of_estimate

RATE = 0.001


@pytest.fixture
def plain(provider):
    provider.reply = Reply(input_tokens=100)
    return langchain_models.openai_embeddings(provider, chunk_size=50)


def call(embeddings, method, argument):
    result = getattr(embeddings, method)(argument)
    return asyncio.run(result) if method.startswith("a") else result


@pytest.mark.parametrize(
    "method", ["embed_query", "aembed_query", "embed_documents", "aembed_documents"]
)
def test_openai_is_exact_and_gives_the_same_vectors(provider, plain, method):
    argument = "Hi" if "query" in method else [f"Text {n}" for n in range(120)]
    handler = make_handler(embedding_rate=RATE)
    vectors = call(MeteredEmbeddings(plain, handler), method, argument)
    assert totals(handler) == (provider.cost(embedding=RATE), 0, 0)
    assert handler.tracker.usage.embedding_tokens == provider.bill.embedding_tokens > 0
    assert vectors == getattr(plain, method.removeprefix("a"))(argument)


@pytest.mark.parametrize("method", ["add_texts", "aadd_texts"])
@pytest.mark.parametrize(
    ("stop", "batches"), [("at_limit", 4), ("next_call", 4), ("before_limit", 3)]
)
def test_a_large_ingestion_stops_within_one_batch(provider, plain, method, stop, batches):
    handler = make_handler(embedding_rate=RATE, max_cost=0.35, stop=stop)
    store = InMemoryVectorStore(MeteredEmbeddings(plain, handler))
    with pytest.raises(BudgetExceededError) as caught:
        call(store, method, ["ab"] * 10_000)
    assert len(provider.requests) == batches
    assert len(caught.value.response) == batches * 50
    assert totals(handler) == (provider.cost(embedding=RATE), 0, 0)


def test_a_call_counts_once_in_the_blocks_and_runs_around_it(provider, plain):
    parent = CostTracker()
    own, block, passed, again = (make_handler(parent.child(), embedding_rate=RATE) for _ in "abcd")
    embeddings = MeteredEmbeddings(MeteredEmbeddings(plain, own), again)
    with block:
        RunnableLambda(embeddings.embed_query).invoke("Hi", using(passed))
    assert [each.tracker.total_cost for each in (own, block, passed, again)] == [0.1] * 4
    assert parent.total_cost == 0.1


class AsyncStore(AsyncBatchedBaseStore):
    """Like LangGraph's async stores for Postgres and SQLite, it has a task that serves everyone."""

    def __init__(self, embeddings):
        super().__init__()
        self.inner = InMemoryStore(index={"embed": embeddings, "dims": 1})

    async def abatch(self, ops):
        return await self.inner.abatch(ops)


async def test_an_async_stores_embeddings_are_each_callers_own(provider, plain):
    store = AsyncStore(plain)

    async def remember(name):
        with make_handler(embedding_rate=RATE, max_cost=0.2, stop="next_call") as handler:
            await store.aput((name,), "key", {"text": "Paris"})
            assert await asyncio.to_thread(store.search, (name,), query="Where?")
            with pytest.raises(BudgetExceededError):
                await store.asearch((name,), query="Where else?")
        return handler.tracker.total_cost

    assert await asyncio.gather(remember("ann"), remember("bob")) == [0.2, 0.2]
    assert len(provider.requests) == 4


def test_another_model_is_estimated():
    handler = make_handler(embedding_rate=RATE, tokenizer=str.split)
    embeddings = MeteredEmbeddings(DeterministicFakeEmbedding(size=2), handler)
    with warns_of_estimate():
        embeddings.embed_documents(["one two", "three"])
    assert totals(handler) == (0.003, 0.003, 0)


def test_without_a_rate_tokens_are_counted_and_before_limit_refuses(provider, plain):
    handler = make_handler()
    with pytest.warns(CostWarning, match="embedding_rate"):
        MeteredEmbeddings(plain, handler).embed_query("Hi")
    assert (handler.tracker.total_cost, handler.tracker.usage.embedding_tokens) == (0, 100)
    with pytest.raises(UnknownModelError):
        MeteredEmbeddings(plain, make_handler(max_cost=1, stop="before_limit")).embed_query("Hi")
    assert len(provider.requests) == 1


def test_a_rejected_batch_is_free_and_those_before_it_count(provider, plain):
    provider.script(provider.reply, Reply(status=429))
    handler = make_handler(embedding_rate=RATE)
    with pytest.raises(openai.RateLimitError):
        MeteredEmbeddings(plain, handler).embed_documents(["Hi"] * 200)
    assert totals(handler) == (0.1, 0, 0)


async def test_a_cancelled_batch_is_estimated(provider, plain):
    handler = make_handler(embedding_rate=RATE)
    with provider.hold(), warns_of_estimate():
        task = asyncio.create_task(MeteredEmbeddings(plain, handler).aembed_query("Hello"))
        await auntil(lambda: provider.requests)
        task.cancel()
        await asyncio.wait([task])
    assert_estimated(handler)


def test_a_block_raises_a_refusal_that_was_swallowed(plain):
    handler = make_handler(embedding_rate=RATE, max_cost=0)
    search = RunnableLambda(MeteredEmbeddings(plain, handler).embed_query)
    with pytest.raises(BudgetExceededError), handler:
        assert search.with_fallbacks([RunnableLambda(str)]).invoke("Hi") == "Hi"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_counts_in_the_same_budget(duplicate):
    handler = make_handler(embedding_rate=0)
    duplicate(MeteredEmbeddings(DeterministicFakeEmbedding(size=2), handler)).embed_query("Hello")
    assert handler.tracker.usage.embedding_tokens > 0


def test_bad_arguments_are_named(plain):
    with pytest.raises(TypeError, match="embeddings must be a LangChain Embeddings, not str"):
        MeteredEmbeddings("text-embedding-3-small", make_handler())
    with pytest.raises(TypeError, match="handler must be a LangChainCostHandler"):
        MeteredEmbeddings(plain, None)
