"""What is particular to LlamaIndex's Anthropic class."""

import asyncio
import copy
import json
import pickle

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms.callbacks import llm_completion_callback

from executionkit_integrations import BudgetExceededError, CostWarning, Rates
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.llama_index.helpers import (
    CALL,
    LONG_TOOL_CALL,
    MESSAGES,
    METHODS,
    PROMPT,
    RATES,
    REPLY,
    WRITE,
    City,
    Local,
    add,
    assert_exact,
    call,
    finish,
    make_handler,
    room_for,
)
from tests.loopback import Reply, ToolCall, runaway
from tests.loopback import llama_index_models as models

pytestmark = [
    pytest.mark.llama_index_anthropic,
    pytest.mark.filterwarnings("error::executionkit_integrations.CostWarning"),
]

WITH_CACHE = Rates(input=RATES["input"], output=RATES["output"], cache_read=RATES["input"])


@pytest.fixture
def llm(provider):
    provider.reply = Reply(**REPLY)
    return models.anthropic(provider, max_tokens=100)


async def test_nested_pairs_count_once_and_do_not_wait_for_themselves(provider, llm):
    with make_handler(max_cost=8.5 * CALL, max_wait=5) as handler:
        for method in METHODS[::2]:
            await call(llm, method)
        await asyncio.gather(*(call(llm, m) for m in ("acomplete", "astream_complete")))
        await call(llm, "complete")
        await call(llm, "stream_complete")
    assert not any("stream_options" in request for request in provider.requests)
    assert_exact(handler, provider, calls=8)


async def test_a_runaway_agent_stops_within_one_call(provider, llm):
    provider.reply = runaway(**REPLY)
    with make_handler(max_cost=2.5 * CALL) as handler, pytest.raises(BudgetExceededError):
        await FunctionAgent(tools=[add], llm=llm).run("Go")
    assert_exact(handler, provider, calls=3)


def replay_a_cache_read_that_only_the_first_event_has(provider):
    usage = {"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 90}
    message = {"id": "1", "role": "assistant", "model": "served", "content": [], "usage": usage}
    events = [
        {"type": "message_start", "message": {"type": "message", **message}},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 20}},
        {"type": "message_stop"},
    ]
    body = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
    provider.replay(body, "text/event-stream", cache_read_tokens=90, **REPLY)


@pytest.mark.parametrize("method", ["stream_chat", "astream_complete"])
async def test_a_stream_keeps_what_only_its_first_event_says(method, provider, llm):
    replay_a_cache_read_that_only_the_first_event_has(provider)
    with LlamaIndexCostHandler(rates=WITH_CACHE) as handler:
        await call(llm, method)
    assert handler.tracker.usage.cache_read_tokens == 90
    assert [row["model"] for row in handler.tracker.report().to_dicts()] == ["served"]
    assert_exact(handler, provider, calls=1)


def test_a_model_that_passes_such_a_stream_on_adds_nothing(provider, llm):
    class Wrapper(Local):
        @llm_completion_callback()
        def stream_complete(self, prompt, formatted=False, **kwargs):
            yield from llm.stream_complete(prompt)

    replay_a_cache_read_that_only_the_first_event_has(provider)
    with LlamaIndexCostHandler(rates=WITH_CACHE) as handler:
        list(Wrapper().stream_complete("Hello"))
    assert_exact(handler, provider, calls=1)


@pytest.mark.filterwarnings("ignore:.*ended early")  # Unless the usage has arrived by then.
def test_a_stream_left_inside_a_tool_call_is_charged_for_its_arguments(provider):
    provider.reply = Reply(tool_calls=[LONG_TOOL_CALL])
    llm = models.anthropic(provider, max_tokens=1000)
    with make_handler() as handler:
        stream = llm.stream_chat_with_tools([WRITE], user_msg="Write")
        while next(stream).raw["type"] != "content_block_stop":
            pass
        stream.close()
    provider.wait_idle()
    assert handler.tracker.usage.output_tokens == pytest.approx(
        provider.bill.output_tokens, rel=0.3
    )


@pytest.mark.parametrize("method", ["stream_chat", "stream_complete", "astream_chat"])
async def test_a_stream_that_is_never_read_was_sent_and_is_estimated(method, provider, llm):
    with make_handler(max_cost=1) as handler:
        stream = getattr(llm, method)(MESSAGES if "chat" in method else "Hello")
        if method.startswith("a"):
            stream = await stream
        with pytest.warns(CostWarning, match="ended early"):
            del stream
    assert len(provider.requests) == handler.tracker.usage.llm_calls == 1
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0
    assert handler.tracker.reserved == 0


def test_a_stream_left_half_way_is_charged_its_input_and_what_was_seen(provider, llm):
    with make_handler() as handler:
        stream = llm.stream_chat(MESSAGES)
        for _ in range(5):
            next(stream)
        with pytest.warns(CostWarning, match="ended early"):
            stream.close()
    usage = handler.tracker.usage
    assert (usage.input_tokens, usage.output_tokens, handler.tracker.reserved) == (100, 5, 0)


@pytest.mark.parametrize("prefix", ["", "a", "stream_", "astream_"])
async def test_eventless_structured_predict_is_exact_and_capped(prefix, provider, llm):
    predict = getattr(llm, f"{prefix}structured_predict")
    with make_handler(max_cost=CALL, stop="next_call") as handler:
        assert isinstance(await finish(predict(City, PROMPT)), City)
        with pytest.raises(BudgetExceededError):
            await finish(predict(City, PROMPT))
    assert_exact(handler, provider, calls=1)


def test_a_structured_reply_that_was_cut_short_is_still_exact(provider, llm):
    provider.reply = Reply('{"name": "Par', **REPLY)
    with make_handler() as handler, pytest.raises(ValueError, match="JSON"):
        llm.structured_predict(City, PROMPT)
    assert_exact(handler, provider, calls=1)


async def test_the_limit_is_lowered_for_that_request_alone(provider, llm):
    for method in METHODS:
        with room_for(50):
            await call(llm, method)
    with room_for(50):
        llm.structured_predict(City, PROMPT)
    llm.chat(MESSAGES)
    assert [request.limit for request in provider.requests] == [50] * 9 + [100]


def test_the_limit_stays_above_the_thinking_budget(provider):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    llm = models.anthropic(provider, max_tokens=4000, thinking_dict=thinking)
    with room_for(1024), pytest.raises(BudgetExceededError):
        llm.chat(MESSAGES)
    with room_for(1025):
        llm.chat(MESSAGES)
    assert [request.limit for request in provider.requests] == [1025]


def test_a_copy_stays_attached(provider, llm):
    handler = make_handler(max_cost=0)
    handler.attach(llm)
    for duplicate in (copy.copy(llm), pickle.loads(pickle.dumps(llm))):
        with pytest.raises(BudgetExceededError):
            duplicate.chat(MESSAGES)
    assert provider.requests == []


async def test_an_agent_ends_with_an_answer_within_the_cap(provider):
    def search():
        """Finds pages."""
        return "The fox ran on. " * 1000

    provider.reply = lambda request: (
        Reply("Foxes run.") if request.forbids_tools else Reply(tool_calls=[ToolCall("search")])
    )
    agent = FunctionAgent(tools=[search], llm=models.anthropic(provider))
    rates = {"input_rate": 3e-6, "output_rate": 15e-6}
    with LlamaIndexCostHandler(**rates, max_cost=0.4, on_limit="answer") as handler:
        assert str(await agent.run("Research foxes.")) == "Foxes run."
    assert 0.2 < handler.tracker.total_cost == provider.cost(input=3e-6, output=15e-6) <= 0.4
