"""Every way to attach a handler, and the set-ups in which LlamaIndex drops one."""

import asyncio
import warnings
from contextlib import nullcontext

import llama_index.core
import pytest
from llama_index.core import Settings, VectorStoreIndex, get_response_synthesizer
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.callbacks import (
    CallbackManager,
    CBEventType,
    EventPayload,
    TokenCountingHandler,
)
from llama_index.core.callbacks.base_handler import BaseCallbackHandler
from llama_index.core.llms import CompletionResponse
from llama_index.core.schema import TextNode
from llama_index.core.tools import FunctionTool

from executionkit_integrations import (
    BudgetExceededError,
    CostTracker,
    CostWarning,
    Rates,
    UnknownModelError,
)
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.llama_index.helpers import CALL, REPLY, Local, assert_exact, make_handler, make_index
from tests.loopback import Reply, ToolCall
from tests.loopback import llama_index_models as models


def in_the_models_manager(handler, provider, monkeypatch):
    return models.openai_chat(provider, callback_manager=CallbackManager([handler]))


def in_settings(handler, provider, monkeypatch):
    Settings.callback_manager = CallbackManager([handler])
    return models.openai_chat(provider)


def as_the_global_handler(handler, provider, monkeypatch):
    monkeypatch.setattr(llama_index.core, "global_handler", handler)
    return models.openai_chat(provider)


def attached(handler, provider, monkeypatch):
    return handler.attach(models.openai_chat(provider))


@pytest.mark.parametrize(
    "way", [in_the_models_manager, in_settings, as_the_global_handler, attached]
)
def test_each_way_of_attaching_counts_and_caps(way, provider, monkeypatch):
    handler = make_handler(max_cost=2 * CALL, stop="next_call")
    llm = way(handler, provider, monkeypatch)
    llm.complete("One")
    llm.complete("Two")
    with pytest.raises(BudgetExceededError):
        llm.complete("Three")
    assert isinstance(handler, BaseCallbackHandler)
    assert_exact(handler, provider, calls=2)


def through_settings(llm):
    assert Settings.callback_manager.handlers == []
    Settings.llm = llm
    Settings.llm.complete("Where?")


DROPPING = {
    "query engine": lambda llm: make_index().as_query_engine(llm=llm).query("Where?"),
    "synthesizer": lambda llm: get_response_synthesizer(llm=llm).get_response("Where?", ["Here"]),
    "context chat": lambda llm: make_index().as_chat_engine("context", llm=llm).chat("Where?"),
    "condense chat": lambda llm: (
        make_index().as_chat_engine("condense_question", llm=llm).chat("Where?")
    ),
    "default chat": lambda llm: make_index().as_chat_engine(llm=llm).chat("Where?"),
    "Settings.llm": through_settings,
}


@pytest.mark.parametrize("set_up", DROPPING)
def test_with_and_attach_hold_where_a_models_manager_is_replaced(set_up, provider):
    dropped, in_block, on_model = (make_handler(embedding_rate=0) for _ in range(3))
    llm = on_model.attach(models.openai_chat(provider, callback_manager=CallbackManager([dropped])))
    with in_block:
        DROPPING[set_up](llm)
    assert dropped.tracker.total_cost == 0
    assert_exact(in_block, provider, calls=1)
    assert_exact(on_model, provider, calls=1)


def test_with_and_attach_hold_where_an_index_replaces_an_embedding_models_manager(provider):
    dropped, in_block, on_model = (make_handler() for _ in range(3))
    model = models.openai_embeddings(provider, callback_manager=CallbackManager([dropped]))
    with in_block:
        VectorStoreIndex([TextNode(text="Paris")], embed_model=on_model.attach(model))
    assert dropped.tracker.total_cost == 0
    assert_exact(in_block, provider, calls=1)
    assert_exact(on_model, provider, calls=1)


def test_a_handler_stays_off_the_models_that_share_settings_list(provider):
    Settings.callback_manager = CallbackManager([counter := TokenCountingHandler(str.split)])
    handler = make_handler()
    ours, other = handler.attach(models.openai_chat(provider)), models.openai_chat(provider)
    with handler:
        ours.complete("Counted")
    other.complete("Not counted")
    assert handler.tracker.total_cost == CALL
    assert Settings.callback_manager.handlers == [counter]


def test_attach_keeps_the_users_rate_limiter_and_outlasts_a_new_one(provider, llm):
    class Limiter:
        acquired = 0

        def acquire(self):
            self.acquired += 1

    handler = make_handler()
    llm.rate_limiter = first = Limiter()
    handler.attach(llm).complete("One")
    llm.rate_limiter = second = Limiter()
    llm.complete("Two")
    assert (first.acquired, second.acquired, llm.rate_limiter.acquired) == (1, 1, 1)
    assert_exact(handler, provider, calls=2)


def test_attach_names_what_it_takes(llm):
    with pytest.raises(TypeError, match="an LLM or an embedding model, not FunctionAgent"):
        make_handler().attach(FunctionAgent(llm=llm))


def test_one_handler_attached_in_every_way_counts_once(provider):
    handler = make_handler()
    llm = models.openai_chat(provider, callback_manager=CallbackManager([handler, handler]))
    with handler, handler:
        handler.attach(handler.attach(llm)).complete("Hello")
    assert_exact(handler, provider, calls=1)


def test_several_handlers_on_one_tracker_count_once(provider):
    tracker = CostTracker()
    first, second, third = (make_handler(tracker) for _ in range(3))
    llm = models.openai_chat(provider, callback_manager=CallbackManager([first]))
    with second:
        third.attach(llm).complete("Hello")
    assert_exact(first, provider, calls=1)


def test_handlers_on_a_parent_and_its_child_count_once_in_each(provider, llm):
    parent = make_handler(CostTracker(name="team"))
    child = make_handler(parent.tracker.child("ada", max_cost=CALL))
    with child, pytest.raises(BudgetExceededError) as caught:
        parent.attach(llm).complete("Hello")
    assert caught.value.budget == "ada"
    assert_exact(parent, provider, calls=1)
    assert_exact(child, provider, calls=1)


def test_nested_blocks_count_at_their_own_rates_and_end_in_turn(llm):
    outer, inner = make_handler(), LlamaIndexCostHandler(input_rate=1e-3, output_rate=0)
    with outer:
        with inner:
            llm.complete("Both")
        llm.complete("Outer")
    llm.complete("Neither")
    assert (outer.tracker.total_cost, inner.tracker.total_cost) == (2 * CALL, 0.1)


def test_an_outer_blocks_cap_stops_calls_in_an_inner_one(provider, llm):
    inner = make_handler(max_cost=1)
    with make_handler(max_cost=0), inner, pytest.raises(BudgetExceededError):
        llm.complete("Hello")
    assert (provider.requests, inner.tracker.reserved) == ([], 0)


async def test_concurrent_requests_on_one_agent_are_counted_apart(provider, llm):
    agent = FunctionAgent(llm=llm)

    async def request(runs):
        async with make_handler() as handler:
            for _ in range(runs):
                await agent.run("Hello")
        return handler.tracker.usage.llm_calls

    assert await asyncio.gather(*map(request, (1, 2, 3, 1))) == [1, 2, 3, 1]


async def test_a_block_reaches_sync_tools_and_an_agent_awaited_after_it(provider, llm):
    tool = FunctionTool.from_defaults(lambda: llm.complete("Inner").text, name="ask")
    provider.script(Reply(tool_calls=[ToolCall()], **REPLY))
    with make_handler() as handler:
        run = FunctionAgent(tools=[tool], llm=llm).run("Hello")
    await run
    assert_exact(handler, provider, calls=3)


def test_the_users_other_handlers_see_the_reply_that_reached_the_cap(provider):
    counter = TokenCountingHandler(str.split)
    manager = CallbackManager([make_handler(max_cost=CALL), counter])
    with pytest.raises(BudgetExceededError):
        models.openai_chat(provider, callback_manager=manager).complete("Hello")
    assert counter.total_llm_token_count == 120


END = {EventPayload.COMPLETION: CompletionResponse(text="Hi", raw=Local().raw)}


@pytest.mark.parametrize("through_a_manager", [True, False])
def test_an_end_with_no_start_counts_once_and_raises_at_the_cap(through_a_manager):
    handler = make_handler(max_cost=2 * CALL)
    told = CallbackManager([handler]) if through_a_manager else handler
    told.on_event_end(CBEventType.LLM, END, event_id=f"first {id(told)}")
    told.on_event_end(CBEventType.LLM, END, event_id=f"first {id(told)}")
    assert handler.tracker.total_cost == CALL
    with pytest.raises(BudgetExceededError):
        told.on_event_end(CBEventType.LLM, END)
    assert handler.tracker.total_cost == 2 * CALL


def test_a_handler_added_in_the_middle_of_a_stream_counts_it(provider):
    llm = models.openai_responses(provider)
    stream = llm.stream_complete("Hello")
    next(stream)
    llm.callback_manager.handlers = [handler := make_handler()]
    list(stream)
    assert_exact(handler, provider, calls=1)


def test_an_embedding_event_from_other_code_is_estimated():
    handler = make_handler(tokenizer=str.split)
    with pytest.warns(CostWarning, match="estimate"):
        handler.on_event_end(CBEventType.EMBEDDING, {EventPayload.CHUNKS: ["a b", "c"]})
    assert handler.tracker.usage.embedding_tokens == 3


def test_a_model_with_no_rate_is_refused_with_the_line_to_add(provider, llm):
    with LlamaIndexCostHandler(rates={"gpt-4o": Rates(input=1e-5, output=5e-5)}):
        llm.complete("Hello")
        with pytest.raises(UnknownModelError, match=r"rates\['gpt-4o-mini'\]"):
            llm.complete("Hello", model="gpt-4o-mini")
    assert len(provider.requests) == 1


@pytest.mark.parametrize("key", ["my-deployment", "gpt-4o"])
def test_an_azure_deployment_goes_by_its_own_rate_or_its_models(key, provider):
    with LlamaIndexCostHandler(rates={key: Rates(input=1e-5, output=5e-5)}) as handler:
        models.azure(provider).complete("Hello")
    assert_exact(handler, provider, calls=1)


def test_calls_outside_any_handler_are_left_as_they_are(provider, llm):
    make_handler(max_cost=0)
    with warnings.catch_warnings(action="error", category=CostWarning):
        list(llm.stream_complete("Hello"))
    assert "stream_options" not in provider.requests[0]
    assert llm.rate_limiter is None


@pytest.mark.parametrize("in_a_block", [True, False])
def test_a_handler_that_another_forwards_events_to_counts_once(in_a_block, provider):
    handler = make_handler()

    class Forwarding(TokenCountingHandler):
        on_event_start = staticmethod(handler.on_event_start)
        on_event_end = staticmethod(handler.on_event_end)

    llm = models.openai_chat(provider, callback_manager=CallbackManager([Forwarding(str.split)]))
    with handler if in_a_block else nullcontext():
        llm.complete("Hello")
        list(llm.stream_complete("Hello", stream_options={"include_usage": True}))
    assert_exact(handler, provider, calls=2)
