import warnings

import pytest
from llama_index.core import Settings

from executionkit_integrations import CostWarning
from tests.llama_index.helpers import REPLY
from tests.loopback import Reply, llama_index_models


@pytest.fixture
def provider(provider):
    provider.reply = Reply(**REPLY)
    return provider


@pytest.fixture
def llm(provider):
    return llama_index_models.openai_chat(provider, max_tokens=20)


@pytest.fixture(autouse=True)
def fresh_settings():
    before = dict(vars(Settings))
    vars(Settings).update(dict.fromkeys(before))
    yield
    vars(Settings).update(before)


@pytest.fixture(autouse=True)
def no_unexpected_cost_warning():
    # Recorded and not raised, as LlamaIndex would swallow the error in some places.
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", CostWarning)
        yield
    assert [str(each.message) for each in given if each.category is CostWarning] == []
