"""A KeyboardInterrupt, at whichever line of the adapter it comes, leaves no reservation."""

import asyncio
import itertools
import sys
from contextlib import suppress

import pytest
from llama_index.core import MockEmbedding

from tests.llama_index.helpers import CALL, MESSAGES, Local, make_handler

pytestmark = [
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore::executionkit_integrations.CostWarning"),
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
]

TRACED = ("executionkit_integrations.llama_index", "llama_index.core.llms.callbacks")
DISPATCHER = "llama_index_instrumentation.dispatcher"


@pytest.fixture(autouse=True)
def no_unexpected_cost_warning():
    """An interrupted call is an estimate, with a warning."""


def run(coroutine):
    """These never wait, so they need no loop."""
    with suppress(StopIteration):
        coroutine.send(None)


async def read_stream(llm):
    async for _ in await llm.astream_complete("Hello"):
        pass


CALLS = {
    "complete": lambda: Local().complete("Hello"),
    "nested": lambda: Local().chat(MESSAGES),
    "stream": lambda: list(Local().stream_complete("Hello")),
    "async": lambda: run(Local().acomplete("Hello")),
    "async stream": lambda: run(read_stream(Local())),
    "embedding": lambda: MockEmbedding(embed_dim=2).get_text_embedding("Hello"),
    "async embedding": lambda: run(MockEmbedding(embed_dim=2).aget_text_embedding("Hello")),
}


def interrupt(function, line):
    """Raises at the nth different line that runs. Returns whether there was one."""
    seen = set()

    def on_line(frame, event, argument):
        if event == "line":
            seen.add((frame.f_code, frame.f_lineno, frame.f_back and frame.f_back.f_lineno))
            if len(seen) > line:
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        is_span = module == DISPATCHER and frame.f_code.co_name.endswith("wrapper")
        return on_line if is_span or module.startswith(TRACED) else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return len(seen) > line


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.matrix
async def test_an_interrupt_at_any_line_leaves_nothing_reserved(kind):
    for line in itertools.count():
        with make_handler(max_cost=1) as handler:
            came = interrupt(CALLS[kind], line)
            if handler.tracker.reserved:
                await let_generators_close()
            assert handler.tracker.reserved == 0, line
            spent = handler.tracker.total_cost
            Local().complete("The next call counts as ever.")
            assert handler.tracker.total_cost == pytest.approx(spent + CALL), line
        if not came:
            break
    assert line > 100


async def let_generators_close():
    for _ in range(3):
        await asyncio.sleep(0)
