"""Copies of a model, in this process and in an ingestion pipeline's workers, stay under the cap."""

import copy
import json
import pickle
import threading
from contextlib import nullcontext

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.callbacks import CallbackManager
from llama_index.core.ingestion import IngestionPipeline
from llama_index.core.schema import TextNode
from llama_index.core.workflow import Context

from executionkit_integrations import BudgetExceededError, CostTracker, StoreUnavailableError
from tests.llama_index.helpers import RATES, assert_exact, finish, make_handler
from tests.loopback import llama_index_models as models


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def use(model):
    return getattr(model, "complete", None) or model.get_text_embedding


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize("make", [models.openai_chat, models.openai_embeddings, models.ollama])
@pytest.mark.parametrize("attached", [True, False], ids=["attach", "manager"])
def test_a_copy_and_its_original_both_count(attached, make, duplicate, provider):
    handler, model = make_handler(), make(provider)
    if attached:
        handler.attach(model)
    else:
        model.callback_manager = CallbackManager([handler])
    use(duplicate(model))("Copy")
    use(model)("Original")
    assert_exact(handler, provider, calls=2)


def test_attaching_to_a_copy_leaves_the_original_alone(provider, llm):
    first, second = make_handler(), make_handler()
    second.attach(first.attach(llm).model_copy())
    llm.complete("Hello")
    assert second.tracker.total_cost == 0
    assert_exact(first, provider, calls=1)


def test_a_rate_limiter_that_cannot_be_pickled_does_not_take_the_handler_with_it(provider, llm):
    llm.rate_limiter = threading.Semaphore(5)
    handler = make_handler()
    pickled(handler.attach(llm)).complete("Hello")
    assert_exact(handler, provider, calls=1)


def test_the_copy_of_a_handler_that_cannot_be_pickled_refuses_calls(provider, llm):
    handler = make_handler(tokenizer=lambda text: len(text))
    with pytest.raises(StoreUnavailableError, match="could not be pickled"):
        pickled(handler.attach(llm)).complete("Hello")
    llm.complete("Hello")
    assert_exact(handler, provider, calls=1)


def test_an_attached_model_is_serialised_and_cached_as_before(provider):
    model = models.openai_embeddings(provider)
    before = model.to_json()
    assert make_handler().attach(model).to_json() == before


async def test_an_agents_context_is_saved_without_its_handler(llm):
    agent = FunctionAgent(llm=make_handler().attach(llm))
    await agent.run("Hello", ctx=(context := Context(agent)))
    assert "executionkit" not in json.dumps(context.to_dict())


def pipeline_of(model):
    return IngestionPipeline(transformations=[model], disable_cache=True)


def nodes():
    return [TextNode(text=f"This text is longer than it is dear, number {n}") for n in range(40)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("method", "way"), [("run", "with"), ("arun", "with"), ("arun", "attach")])
@pytest.mark.matrix
async def test_a_pipelines_workers_share_a_budget_on_sqlite(method, way, provider, sqlite_url):
    handler = make_handler(CostTracker(store=sqlite_url, max_cost=450 * RATES["embedding"]))
    model = models.openai_embeddings(provider, embed_batch_size=4)
    pipeline = pipeline_of(handler.attach(model) if way == "attach" else model)
    with handler if way == "with" else nullcontext(), pytest.raises(BudgetExceededError):
        await finish(getattr(pipeline, method)(nodes=nodes(), num_workers=2))
    assert type(pipeline.transformations) is list
    assert_exact(handler, provider, calls=5)
    handler.tracker.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_pipelines_workers_refuse_a_budget_kept_in_memory(provider):
    pipeline = pipeline_of(models.openai_embeddings(provider))
    with make_handler(), pytest.raises(StoreUnavailableError, match="another process"):
        await pipeline.arun(nodes=nodes(), num_workers=2)
    assert provider.requests == []
