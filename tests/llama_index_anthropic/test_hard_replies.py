import pytest

from tests.providers import hard_replies
from tests.providers.drivers import LlamaIndex

pytestmark = pytest.mark.llama_index_anthropic


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", hard_replies.cases("anthropic"))
def test_a_hard_reply_costs_what_was_billed(case, provider, streamed):
    hard_replies.check(case, LlamaIndex, provider, streamed)
