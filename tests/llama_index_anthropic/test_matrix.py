import pytest

from tests.providers import matrix, recorded
from tests.providers.drivers import LlamaIndex

pytestmark = pytest.mark.llama_index_anthropic


@pytest.mark.parametrize("awaited", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("cell", [c for c in matrix.cells() if c.needs_own_environment], ids=str)
def test_each_cell_of_the_docs_table(cell, provider, awaited):
    matrix.check(cell, provider, awaited)


@pytest.mark.parametrize("name", recorded.names("a*"))
def test_recorded_replies(name, provider):
    recorded.check(name, LlamaIndex, provider)
