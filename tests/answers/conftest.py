import pytest

from tests.answers.agents import researcher
from tests.defaults.conftest import no_unexpected_cost_warning  # noqa: F401 (it is a fixture)


@pytest.fixture
def provider(provider):
    provider.reply = researcher()
    return provider
