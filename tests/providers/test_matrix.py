import pytest

from executionkit_integrations import Rates
from tests.providers import matrix, recorded
from tests.providers.drivers import LangChain, LlamaIndex

CELLS = [cell for cell in matrix.cells() if not (cell.needs_own_environment or cell.is_neighbour)]


@pytest.mark.parametrize("awaited", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_each_cell_of_the_docs_table(cell, provider, awaited):
    matrix.check(cell, provider, awaited)


@pytest.mark.parametrize("name", recorded.names())
@pytest.mark.parametrize("watch", ["calls", "off"])
def test_recorded_replies_in_langchain(name, provider, watch):
    recorded.check(name, LangChain, provider, watch)


@pytest.mark.parametrize("name", recorded.names("[!a]*"))
@pytest.mark.parametrize("watch", ["calls", "off"])
def test_recorded_replies_in_llama_index(name, provider, watch):
    recorded.check(name, LlamaIndex, provider, watch)


@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
@pytest.mark.parametrize("name", recorded.names("openrouter*") + recorded.names("xai*"))
def test_the_cost_that_the_provider_states_is_taken_on_request(name, framework, provider):
    stated = {"openrouter-cost-cache": 0.00219855, "xai-reasoning-outside-completion": 0.00011765}
    handler = framework.handler(rates=Rates(input=1e-3, output=1e-3, stated_cost=True))
    recorded.replay(name, framework, provider, handler)
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (stated[name], 0)
