"""An error inside HTTP 200 before any output, and a blocked prompt, cost nothing."""

from contextlib import suppress

import pytest

from executionkit_integrations import Rates
from tests.loopback import Reply
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.wire.helpers import cost_warnings

APIS = [
    "anthropic",
    "openai_chat",
    "openai_responses",
    "gemini",
    "bedrock",
    "bedrock_invoke",
    "ollama",
]
RATES = Rates.per_million(input=1, output=1)
whole_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def charged(provider, api, streamed, framework=LangChain):
    """The total, its estimated part, and the warnings."""
    model = getattr(framework.models, api)(provider)
    # Each client has an error of its own for such a reply, and some raise none.
    with cost_warnings() as warned, framework.handler(rates=RATES) as handler, suppress(Exception):
        run(framework, model, streamed=streamed)
    assert (len(provider.requests), handler.tracker.reserved) == (1, 0)
    return handler.tracker.total_cost, handler.tracker.estimated_part, warned


@pytest.mark.parametrize(
    ("api", "streamed"), [*((api, True) for api in APIS), ("openai_chat", False)]
)
def test_an_error_before_any_output_is_free(provider, api, streamed):
    provider.reply = Reply(input_tokens=1000, fails_after=0)
    assert charged(provider, api, streamed) == (0, 0, [])


@pytest.mark.parametrize("api", APIS)
def test_an_error_after_some_output_is_charged(provider, api):
    provider.reply = Reply(input_tokens=1000, fails_after=2)
    total, estimated, _ = charged(provider, api, streamed=True)
    assert total == estimated > 0


@whole_and_streamed
@pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
def test_a_prompt_that_a_guardrail_blocks_is_free(provider, framework, streamed):
    trace = {"trace": {"guardrail": {"actionReason": "Guardrail blocked."}}}
    provider.reply = Reply(text="Sorry, no.", is_blocked=True, fields=trace)
    assert charged(provider, "bedrock", streamed, framework) == (0, 0, [])


@whole_and_streamed
def test_a_reply_that_a_guardrail_blocks_is_charged(provider, streamed):
    provider.reply = Reply(
        input_tokens=900, output_tokens=100, finish_reason="guardrail_intervened"
    )
    assert charged(provider, "bedrock", streamed) == (0.001, 0, [])
