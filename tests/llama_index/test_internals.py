"""What the adapter assumes about LlamaIndex's insides. A failure here says what has changed."""

import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import pytest
from llama_index.core import MockEmbedding, async_utils
from llama_index.core.callbacks import CallbackManager, CBEventType, EventPayload
from llama_index.core.callbacks.base_handler import BaseCallbackHandler
from llama_index.core.chat_engine.types import StreamingAgentChatResponse
from llama_index.core.embeddings import MultiModalEmbedding
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.span import active_span_id
from llama_index.llms.openai_like import OpenAILike

from executionkit_integrations.llama_index import _runs, _spans
from executionkit_integrations.llama_index._internals import clients, embeddings, frames, gate
from executionkit_integrations.llama_index._internals import models as classes
from tests.llama_index.helpers import MESSAGES, PROMPT, City, Local, call, finish, make_handler
from tests.loopback import llama_index_models as models


class Spy(BaseCallbackHandler):
    def __init__(self, on_start):
        super().__init__([], [])
        self.on_start = on_start

    def on_event_start(self, event_type, payload=None, **kwargs):
        if event_type == CBEventType.LLM:
            self.on_start(payload)

    def on_event_end(self, *args, **kwargs):
        pass

    start_trace = end_trace = on_event_end


def spied(llm, on_start):
    llm.callback_manager = CallbackManager([Spy(on_start)])
    return llm


async def test_a_start_event_fires_inside_a_span_named_for_its_method(llm):
    spans = []
    await call(spied(llm, lambda _: spans.append(active_span_id.get())), "astream_chat")
    assert [classes.method_of(span) for span in spans] == ["astream_chat"]


def test_a_start_event_holds_the_very_options_that_are_sent(provider, llm):
    spied(llm, lambda payload: payload[EventPayload.ADDITIONAL_KWARGS].update(seed=7))
    llm.chat(MESSAGES)
    assert provider.requests[0]["seed"] == 7


async def test_a_rate_limiter_set_at_the_start_event_is_awaited_before_the_request(provider, llm):
    seen = []

    class Limiter:
        async def async_acquire(self):
            seen.append(len(provider.requests))

    await spied(llm, lambda _: setattr(llm, "rate_limiter", Limiter())).achat(MESSAGES)
    assert seen == [0]


@pytest.mark.parametrize(
    ("make", "family", "limit"),
    [
        (models.openai_chat, "OpenAI", "max_tokens"),
        (models.azure, "OpenAI", "max_tokens"),
        (lambda _, **options: OpenAILike(model="any", **options), "OpenAI", "max_tokens"),
        (models.openai_responses, "OpenAIResponses", "max_output_tokens"),
        (models.bedrock, "BedrockConverse", "max_tokens"),
        (models.gemini, "GoogleGenAI", "max_tokens"),
    ],
)
def test_each_class_is_known_and_shows_what_it_will_send(make, family, limit, provider):
    llm = make(provider, **{limit: 77})
    assert classes.family_of(llm) == family
    assert 77 in classes.sent_options(llm, {}).values()
    for paths in clients.STRUCTURED_METHODS.get(family, ()):
        assert all(callable(attrgetter(path)(llm)) for path in paths)


@pytest.mark.parametrize("make", [models.openai_responses, models.gemini])
async def test_these_structured_calls_still_fire_no_event(make, provider):
    events = []
    await spied(make(provider), events.append).astructured_predict(City, PROMPT)
    assert (events, len(provider.requests)) == ([], 1)


def test_embedding_models_have_the_methods_that_are_wrapped(provider):
    for name in embeddings.REQUEST_METHODS:
        assert callable(getattr(MultiModalEmbedding, name))
        assert inspect.iscoroutinefunction(getattr(MultiModalEmbedding, f"_a{name[1:]}"))
    model = models.openai_embeddings(provider)
    for getter in embeddings.OPENAI_CLIENT_GETTERS:
        assert callable(getattr(model, getter)().embeddings.create)


def test_the_functions_that_hold_up_a_loop_have_these_names():
    functions = (async_utils.asyncio_run, StreamingAgentChatResponse.response_gen.fget)
    names = [(each.__module__, each.__name__) for each in functions]
    assert names == [frames.ASYNC_HELPER, frames.CHAT_READER]


def test_a_loop_that_the_async_helper_runs_itself_is_not_held_up():
    async def ask():
        return frames.is_loop_held_up(threading.get_ident())

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(async_utils.asyncio_run, ask()).result() is False


def test_a_note_on_a_closed_generator_is_not_found_from_one_that_reuses_its_memory():
    notes = frames.StreamNotes()

    def look():
        yield notes.around_here()

    streams = [look() for _ in range(50)]
    for stream in streams:
        notes.add(stream, "mine")
    assert next(streams[0]) == ["mine"]
    for stream in streams:
        stream.close()
    assert [next(look()) for _ in range(5)] == [[]] * 5


def test_hooks_are_installed_once():
    def hooks():
        root = get_dispatcher()
        return CallbackManager.on_event_start, len(root.span_handlers), len(root.event_handlers)

    make_handler()
    before = hooks()
    make_handler()
    assert hooks() == before


async def test_nothing_is_kept_of_finished_calls_models_and_handlers():
    def kept():
        gc.collect()
        tables = (_runs.open_runs, _runs.runs_by_span, _spans.open_spans, _spans.makers.by_frame)
        return {key for table in (*tables, gate._attached) for key in table}

    before = kept()
    handler, llm = make_handler(max_cost=1, embedding_rate=0), Local()
    with handler:
        await call(handler.attach(llm), "astream_chat")
        await finish(llm.astream_chat(MESSAGES))
        llm.stream_chat(MESSAGES)
        handler.attach(MockEmbedding(embed_dim=2)).get_text_embedding("Hello")
    references = [weakref.ref(handler), weakref.ref(llm)]
    del handler, llm
    assert kept() <= before
    assert [reference() for reference in references] == [None, None]
