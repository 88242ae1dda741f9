"""The watcher under LlamaIndex's Anthropic class, whose older SDK is on httpx."""

import pytest

from executionkit_integrations import BudgetExceededError
from tests.providers.drivers import LlamaIndex, run
from tests.wire import test_retries
from tests.wire.conftest import backoffs  # noqa: F401 (It is a fixture.)
from tests.wire.helpers import RATES, allows_estimates, sync_and_async, whole_and_streamed

pytestmark = [
    pytest.mark.llama_index_anthropic,
    pytest.mark.usefixtures("backoffs"),
    allows_estimates,
]


@sync_and_async
def test_the_cap_holds_when_every_second_reply_is_lost(provider, awaited):
    test = test_retries.test_the_cap_holds_when_every_second_reply_is_lost
    test(provider, LlamaIndex, "anthropic", awaited)


@sync_and_async
def test_a_refused_retry_reaches_the_caller_at_once(provider, awaited, request):
    test = test_retries.test_a_refused_retry_reaches_the_caller_at_once
    test(provider, LlamaIndex, "anthropic", awaited, request.getfixturevalue("backoffs"))


@sync_and_async
@whole_and_streamed
def test_a_request_that_is_larger_as_sent_is_refused(provider, streamed, awaited):
    model = LlamaIndex.models.anthropic(provider, max_tokens=10)
    model.additional_kwargs["extra_body"] = {"system": "Be brief. " * 10_000}
    handler = LlamaIndex.handler(**RATES, max_cost=0.1, stop="before_limit")
    with pytest.raises(BudgetExceededError), handler:
        run(LlamaIndex, model, streamed=streamed, awaited=awaited)
    assert provider.requests == []
