"""Providers' own integration packages, which pass on less than the provider sent."""

import pytest
from langchain_core.messages import HumanMessage

from executionkit_integrations import Rates
from tests.loopback import Reply
from tests.providers import hard_replies, matrix
from tests.providers.drivers import LangChain, LlamaIndex, run

pytestmark = pytest.mark.filterwarnings("error::executionkit_integrations.CostWarning")
whole_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])

COUNTS = {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150}
PERPLEXITY_COST = {"input_tokens_cost": 0.0001, "output_tokens_cost": 0.0002, "total_cost": 0.0123}


def calls_of_the_table():
    for cell in filter(lambda cell: cell.is_neighbour, matrix.cells()):
        yield pytest.param(cell, False, id=f"{cell}-sync")
        # LlamaIndex's Cohere.astream_chat raises TypeError, with or without a handler.
        if (cell.row, cell.framework, cell.streamed) != ("Cohere", LlamaIndex, True):
            yield pytest.param(cell, True, id=f"{cell}-async")


@pytest.mark.parametrize(("cell", "awaited"), list(calls_of_the_table()))
def test_each_cell_of_the_docs_table(cell, provider, awaited):
    matrix.check(cell, provider, awaited)


@whole_and_streamed
@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
@pytest.mark.parametrize("case", hard_replies.cases("cohere-v2"))
def test_a_hard_reply_from_cohere_costs_what_was_billed(case, framework, provider, streamed):
    hard_replies.check(case, framework, provider, streamed)


@whole_and_streamed
@pytest.mark.parametrize(("api", "cost"), [("openrouter", 0.0123), ("perplexity", PERPLEXITY_COST)])
def test_the_stated_cost_is_taken(provider, api, cost, streamed):
    provider.reply = Reply(usage="last_chunk", stated_usage=COUNTS | {"cost": cost})
    with LangChain.handler(rates=Rates(input=1e-6, output=1e-6, stated_cost=True)) as handler:
        run(LangChain, getattr(LangChain.models, api)(provider), streamed=streamed)
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.0123, 0)


def test_a_hugging_face_model_finds_its_rate_by_name(provider):
    rates = {"Qwen/Qwen3-8B": Rates(input=1e-6, output=2e-6)}
    with LangChain.handler(rates=rates, max_cost=1) as handler:
        LangChain.call(LangChain.models.hugging_face(provider))
    assert handler.tracker.total_cost == provider.cost(input=1e-6, output=2e-6) > 0


def test_several_prompts_to_groq_count_once_each(provider):
    provider.reply = Reply(input_tokens=1000, cache_read_tokens=600, reasoning_tokens=5)
    with LangChain.handler(rates=Rates(**matrix.RATES)) as handler:
        LangChain.models.groq(provider).generate([[HumanMessage(text)] for text in "abc"])
    assert len(provider.bill) == 3
    assert handler.tracker.total_cost == provider.cost(**matrix.RATES)
