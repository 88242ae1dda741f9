"""A model that is called from a hook of an HTTP client, while that client sends another request."""

import httpx
import httpx2
import pytest
import requests

from executionkit_integrations import BudgetExceededError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import Reply, langchain_models
from tests.wire.helpers import (
    CHAT,
    RATES,
    allows_estimates,
    assert_exact,
    both_frameworks,
    openai_client,
)

either_event = pytest.mark.parametrize("event", ["request", "response"])


def post_with_httpx(provider, hook, event="response"):
    with httpx.Client(event_hooks={event: [lambda _: hook()]}) as client:
        client.post(f"{provider}/v1/chat/completions", json=CHAT)


def post_with_requests(provider, hook):
    def on_response(response, **options):
        hook()

    requests.post(f"{provider}/v1/chat/completions", json=CHAT, hooks={"response": on_response})


either_library = pytest.mark.parametrize("post", [post_with_httpx, post_with_requests])


def ask_the_sdk(provider):
    openai_client(provider).chat.completions.create(**CHAT)


@either_library
def test_a_direct_call_in_a_hook_counts(provider, post):
    with LangChainCostHandler(**RATES) as handler:
        post(provider, lambda: ask_the_sdk(provider))
    assert len(provider.bill) == 2
    assert_exact(handler, provider)


@either_event
@both_frameworks
@pytest.mark.parametrize("watch", ["calls", "all"])
def test_a_frameworks_call_in_the_hook_of_another_counts(provider, framework, event, watch):
    judge = framework.models.openai_chat(provider)
    client = httpx2.Client(event_hooks={event: [lambda _: framework.call(judge, "Grade this.")]})
    with framework.handler(**RATES, watch=watch) as handler:
        framework.call(framework.models.openai_chat(provider, http_client=client))
    assert len(provider.bill) == 2
    assert_exact(handler, provider)


@either_event
async def test_an_async_hook_counts(provider, event):
    async def hook(_):
        await openai_client(provider, awaited=True).chat.completions.create(**CHAT)

    client = httpx2.AsyncClient(event_hooks={event: [hook]})
    with LangChainCostHandler(**RATES) as handler:
        await langchain_models.openai_chat(provider, http_async_client=client).ainvoke("Hi")
    assert len(provider.bill) == 2
    assert_exact(handler, provider)


@allows_estimates
@either_library
def test_the_cap_stops_a_hook_and_the_reply_that_it_held_up_still_counts(provider, post):
    provider.reply = Reply(input_tokens=10, output_tokens=100)
    handler = LangChainCostHandler(**RATES, max_cost=0.05)
    with pytest.raises(BudgetExceededError), handler:
        post(provider, lambda: [ask_the_sdk(provider) for _ in range(50)])
    assert handler.tracker.usage.llm_calls == len(provider.bill) <= 10


@allows_estimates
@both_frameworks
def test_a_frameworks_call_does_not_wait_for_the_call_whose_hook_makes_it(provider, framework):
    provider.reply = Reply(input_tokens=10, output_tokens=100)
    judge = framework.models.openai_chat(provider)

    def grade_often(_):
        for _ in range(50):
            framework.call(judge, "Grade this.")

    client = httpx2.Client(event_hooks={"response": [grade_often]})
    with pytest.raises(BudgetExceededError), framework.handler(**RATES, max_cost=0.05) as handler:
        framework.call(framework.models.openai_chat(provider, http_client=client))
    assert handler.tracker.usage.llm_calls == len(provider.bill) <= 10
    assert handler.tracker.status().reserved == 0


def test_a_request_that_its_hook_stops_costs_nothing(provider):
    handler = LangChainCostHandler(**RATES, tracker=CostTracker(name="app"))

    def hook():
        handler.tracker.override_cap(0)
        ask_the_sdk(provider)

    with pytest.raises(BudgetExceededError), handler:
        post_with_httpx(provider, hook, "request")
    assert (handler.tracker.total_cost, provider.requests) == (0, [])


def test_a_hook_that_sends_a_rejected_request_again_counts_once(provider):
    session = requests.Session()

    def sign_in_again(response, **options):
        return session.send(response.request, **options) if response.status_code == 401 else None

    provider.script(Reply(status=401))
    with LangChainCostHandler(**RATES) as handler:
        url = f"{provider}/v1/chat/completions"
        assert session.post(url, json=CHAT, hooks={"response": sign_in_again}).json()["choices"]
    assert_exact(handler, provider)
