import warnings

import pytest

from executionkit_integrations import CostWarning
from tests.loopback import Provider, langchain_models, runaway

from .helpers import TOKENS


@pytest.fixture
def provider():
    """Every call costs 0.1, and one that has tools asks for the first."""
    with Provider() as provider:
        provider.reply = runaway(**TOKENS)
        yield provider


@pytest.fixture
def model(provider):
    return langchain_models.openai_chat(provider, max_tokens=20, stream_usage=True)


@pytest.fixture(autouse=True)
def nothing_is_estimated_unasked():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CostWarning)
        yield
    assert [str(each.message) for each in caught if each.category is CostWarning] == []
