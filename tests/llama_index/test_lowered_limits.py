"""Under "before_limit", a call's output limit is lowered to what the budget can pay for."""

import asyncio
import contextlib
import copy

import pytest
from google.genai.types import GenerateContentConfig

from executionkit_integrations import BudgetExceededError
from tests.llama_index.helpers import (
    MESSAGES,
    PROMPT,
    City,
    Local,
    call,
    make_handler,
    room_for,
)
from tests.loopback import Reply
from tests.loopback import llama_index_models as models

LONG = Reply(input_tokens=10, output_tokens=400)


MODELS = {
    "OpenAI": (models.openai_chat, {}),
    "OpenAI with a limit": (models.openai_chat, {"max_tokens": 300}),
    "OpenAI with one among its extras": (
        models.openai_chat,
        {"additional_kwargs": {"max_completion_tokens": 300}},
    ),
    "a reasoning model": (models.openai_chat, {"model": "o3"}),
    "a reasoning model with a limit": (models.openai_chat, {"model": "o3", "max_tokens": 300}),
    "legacy completions": (models.openai_completions, {}),
    "Azure": (models.azure, {"max_tokens": 300}),
    "Responses": (models.openai_responses, {"max_output_tokens": 300}),
    "Bedrock": (models.bedrock, {"max_tokens": 300}),
    "Gemini": (models.gemini, {"max_tokens": 300}),
}


@pytest.mark.parametrize("name", MODELS)
async def test_the_limit_is_lowered_for_that_request_alone(name, provider):
    make, options = MODELS[name]
    llm = make(provider, **options)
    await call(llm, "achat")
    for method in ("achat", "astream_complete"):
        provider.script(LONG)
        # Gemini's integration raises on any reply that ends at its limit.
        cut = contextlib.suppress(RuntimeError) if name == "Gemini" else contextlib.nullcontext()
        with room_for(50) as handler, cut:
            await call(llm, method)
        assert provider.requests[-1].limit == provider.bill[-1].output_tokens == 50
        assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.05, 0)
    await call(llm, "achat")
    assert provider.requests[-1] == provider.requests[0]


@pytest.mark.parametrize(
    ("model", "key"), [("gpt-4o", "max_tokens"), ("o3", "max_completion_tokens")]
)
def test_only_the_key_that_the_model_takes_is_sent(model, key, provider):
    with room_for(50):
        models.openai_chat(provider, model=model).complete("Hello")
    assert {name for name in provider.requests[0] if name.startswith("max_")} == {key}


def test_a_limit_that_fits_is_sent_as_it_is(provider, llm):
    with room_for(50):
        llm.complete("Hello")
    assert provider.requests[0].limit == 20


def test_the_users_messages_and_options_are_not_changed(provider, llm):
    messages, extra = copy.deepcopy(MESSAGES), {"top_k": 3}
    with room_for(10):
        llm.chat(messages, extra_body=extra)
    assert (provider.requests[0].limit, provider.requests[0]["top_k"]) == (10, 3)
    assert (messages, extra, llm.max_tokens) == (MESSAGES, {"top_k": 3}, 20)


def test_the_room_is_shared_among_choices(provider, llm):
    with room_for(30):
        llm.complete("Hello", n=3)
    assert provider.requests[0].limit == 10


async def test_a_call_that_waited_gets_what_is_left(provider, llm):
    with room_for(30):
        await asyncio.gather(llm.acomplete("First"), llm.acomplete("Second"))
    assert [request.limit for request in provider.requests] == [20, 10]


def test_no_limit_below_the_providers_minimum_is_sent(provider):
    with room_for(15), pytest.raises(BudgetExceededError):
        models.openai_responses(provider).complete("Hello")
    assert provider.requests == []


@pytest.mark.parametrize("make", [models.openai_responses, models.gemini])
def test_an_eventless_structured_call_is_lowered_too(make, provider):
    with room_for(50):
        make(provider).structured_predict(City, PROMPT)
    assert provider.requests[0].limit == 50


def test_a_custom_model_needs_a_limit_of_its_own():
    class Limited(Local):
        max_tokens: int = 20

    with room_for(50) as handler:
        with pytest.raises(BudgetExceededError, match="needs an output limit"):
            Local().complete("Hello")
        Limited().chat(MESSAGES)
    assert handler.tracker.total_cost == 0.02


def test_geminis_system_instruction_counts_towards_the_worst_case(provider):
    config = GenerateContentConfig(system_instruction="Be brief. " * 2000, max_output_tokens=20)
    with (
        make_handler(max_cost=0.02, stop="before_limit"),
        pytest.raises(BudgetExceededError, match="could cost"),
    ):
        models.gemini(provider, generation_config=config).chat(MESSAGES)
    assert provider.requests == []


def test_openais_functions_count_towards_the_worst_case(provider, llm):
    functions = [{"name": "add", "description": "Adds numbers. " * 2000}]
    with (
        make_handler(max_cost=0.02, stop="before_limit"),
        pytest.raises(BudgetExceededError, match="could cost"),
    ):
        llm.chat(MESSAGES, functions=functions)
    assert provider.requests == []


SENT_LIMITS = {
    "Cohere, which never sends its own": (models.cohere, {"max_tokens": 10}),
    "Mistral": (models.mistral, {"max_tokens": 10, "additional_kwargs": {"max_tokens": 4000}}),
    "Ollama": (models.ollama, {}),
    "extra_body": (models.openai_chat, {"additional_kwargs": {"extra_body": {"max_tokens": 4000}}}),
}


@pytest.mark.parametrize("name", SENT_LIMITS)
def test_the_limit_that_is_really_sent_is_the_one_lowered(name, provider):
    make, options = SENT_LIMITS[name]
    provider.reply = LONG
    with room_for(50) as handler:
        make(provider, **options).chat(MESSAGES)
    assert provider.bill.output_tokens == handler.tracker.usage.output_tokens == 50


THINKING = {"type": "enabled", "budget_tokens": 2000}


@pytest.mark.parametrize(
    "options",
    [
        {"thinking": THINKING},
        {"additional_kwargs": {"thinking": THINKING}},
        {"additional_kwargs": {"additionalModelRequestFields": {"thinking": THINKING}}},
        {"additional_kwargs": {"additionalModelRequestFields": {"reasoning_config": THINKING}}},
    ],
)
def test_bedrocks_limit_stays_above_its_thinking_budget(options, provider):
    llm = models.bedrock(provider, max_tokens=4000, **options)
    with room_for(2000), pytest.raises(BudgetExceededError):
        llm.chat(MESSAGES)
    with room_for(2001):
        llm.chat(MESSAGES)
    assert [request.limit for request in provider.requests] == [2001]


@pytest.mark.parametrize("name", SENT_LIMITS)
def test_unwatched_a_limit_that_cannot_be_lowered_is_refused(name, provider):
    make, options = SENT_LIMITS[name]
    with room_for(50, watch="off"), pytest.raises(BudgetExceededError):
        make(provider, **options).chat(MESSAGES)
    assert provider.requests == []
