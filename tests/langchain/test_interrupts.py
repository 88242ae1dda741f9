"""A KeyboardInterrupt at any line of a call leaves no reservation, and no paid call uncounted."""

import gc
import sys
import uuid
import warnings
from contextlib import nullcontext

import pytest
from langchain_core.embeddings import FakeEmbeddings
from langchain_core.language_models import BaseChatModel, FakeListLLM
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from executionkit_integrations import CostWarning
from executionkit_integrations.langchain import MeteredEmbeddings

from .helpers import TOKENS, make_handler, prompts, using

# The core's own lines are interrupted in its own tests.
TRACED = (
    "executionkit_integrations.langchain",
    "langchain_core.language_models",
    "langchain_core.callbacks.manager",
)
USAGE = TOKENS | {"total_tokens": 120}


class Instant(BaseChatModel):
    max_tokens: int = 20
    _llm_type = "instant"

    def _generate(self, messages, stop=None, **kwargs):
        message = AIMessage("Hi", usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, stop=None, **kwargs):
        yield ChatGenerationChunk(message=AIMessageChunk("Hi", usage_metadata=USAGE))


class Interrupter:
    """Raises at the first line that it has not raised at before."""

    def __init__(self):
        self._done = set()

    def __call__(self, frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith(TRACED):
            return None
        place = (frame.f_code, frame.f_lineno)
        if event == "line" and place not in self._done:
            self._done.add(place)
            raise KeyboardInterrupt
        return self

    def interrupts(self, call):
        before = sys.gettrace()
        sys.settrace(self)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False


KEPT_ID = uuid.uuid4()
CALLS = {
    "in_block": lambda handler: Instant().invoke("Hi", using(handler)),
    "kept_id": lambda handler: Instant().invoke("Hi", using(handler) | {"run_id": KEPT_ID}),
    "stream": lambda handler: list(Instant().stream("Hi", using(handler))),
    "batch": lambda handler: Instant().generate(prompts("a", "b"), callbacks=[handler]),
    "text": lambda handler: FakeListLLM(responses=["Hi"]).invoke("Hi", using(handler)),
    "embed": lambda handler: MeteredEmbeddings(FakeEmbeddings(size=1), handler).embed_query("Hi"),
}


@pytest.fixture(autouse=True)
def cheap_collections():
    gc.collect()
    gc.freeze()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.matrix
def test_no_reservation_stays(kind):
    handler = make_handler(max_cost=10**6, embedding_rate=0.001)
    interrupter, interrupts = Interrupter(), 0
    with warnings.catch_warnings(action="ignore", category=CostWarning):
        CALLS[kind](handler)
        while True:
            with handler if kind == "in_block" else nullcontext():
                was_interrupted = interrupter.interrupts(lambda: CALLS[kind](handler))
            if not was_interrupted:
                break
            interrupts += 1
            if handler.tracker.reserved:
                gc.collect()
            assert handler.tracker.reserved == 0
    assert interrupts > 50
    gc.collect()  # A run that had reserved nothing yet is closed when it is freed.


def test_a_block_settles_a_call_whose_interrupt_is_kept(provider, model, monkeypatch):
    """A notebook keeps the last error, and with it all that the call refers to."""

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(type(model), "_combine_llm_outputs", interrupt)
    with pytest.raises(KeyboardInterrupt) as kept, make_handler() as handler:
        model.invoke("Hi")
    assert kept.traceback
    assert (handler.tracker.total_cost, handler.tracker.reserved) == (0.1, 0)
