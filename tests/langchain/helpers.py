"""What the LangChain tests share."""

import asyncio
import gc
import threading
import time
from importlib.util import find_spec

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph

from executionkit_integrations import CostWarning
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import Reply

INPUT_RATE, OUTPUT_RATE = 1e-5, 0.00495
TOKENS = {"input_tokens": 100, "output_tokens": 20}  # 0.1 at those rates.
QUESTION = {"messages": [("user", "Go")]}
THREAD = {"configurable": {"thread_id": "1"}}
HAS_GEMINI = find_spec("langchain_google_genai") is not None


def make_handler(tracker=None, **options):
    return LangChainCostHandler(tracker, input_rate=INPUT_RATE, output_rate=OUTPUT_RATE, **options)


def using(*handlers):
    return {"callbacks": list(handlers)}


def reply(**fields):
    return Reply(**TOKENS | fields)


def prompts(*texts):
    return [[HumanMessage(text)] for text in texts]


def bill(provider):
    return provider.cost(input=INPUT_RATE, output=OUTPUT_RATE)


def totals(handler):
    """What is spent, the part of it that is estimated, and what is reserved."""
    status = handler.tracker.status()
    return status.total_cost, status.estimated_part, status.reserved


def assert_exact(handler, provider, calls):
    """So many calls were billed, the total is the bill, and nothing is reserved."""
    assert len(provider.bill) == calls
    assert totals(handler) == (bill(provider), 0, 0)


def assert_estimated(handler):
    spent, estimated, reserved = totals(handler)
    assert spent == estimated > 0
    assert reserved == 0


def warns_of_estimate():
    return pytest.warns(CostWarning, match="is an estimate")


def make_tool(body=lambda: "pong", name="ping", **options):
    @tool(name, **options)
    def function() -> str:
        """Does one thing."""
        return body()

    return function


def make_agent(model, *middleware, tools=None, **options):
    return create_agent(
        model, [make_tool()] if tools is None else tools, middleware=middleware, **options
    )


def make_graph(*nodes, checkpointer=None, **node_options):
    """The nodes, side by side."""
    builder = StateGraph(MessagesState)
    for place, node in enumerate(nodes):
        builder.add_node(f"node{place}", node, **node_options).add_edge(START, f"node{place}")
    return builder.compile(checkpointer=checkpointer)


def as_node(model):
    return (lambda state: state["messages"]) | model | (lambda message: {"messages": [message]})


async def drain(stream):
    return [item async for item in stream]


async def _astream_v3(runnable, question, config):
    stream = await runnable.astream_events(question, config, version="v3")
    output = stream.output
    return await (output() if callable(output) else output)


_SYNC = {
    "invoke": lambda runnable, *arguments: runnable.invoke(*arguments),
    "stream": lambda runnable, *arguments: list(runnable.stream(*arguments)),
    "batch": lambda runnable, question, config: runnable.batch([question], config),
    "v3": lambda runnable, *arguments: runnable.stream_events(*arguments, version="v3").output,
}
_ASYNC = {
    "ainvoke": lambda runnable, *arguments: runnable.ainvoke(*arguments),
    "astream": lambda runnable, *arguments: drain(runnable.astream(*arguments)),
    "abatch": lambda runnable, question, config: runnable.abatch([question], config),
    "v2": lambda runnable, *arguments: drain(runnable.astream_events(*arguments, version="v2")),
    "async_v3": _astream_v3,
}
BOTH = ["invoke", "ainvoke"]
MODES = [*BOTH, "stream", "astream", "batch", "abatch", "v2"]
V3_MODES = ["v3", "async_v3"]


def run(mode, runnable, question, config=None):
    """Run to the end in one of LangChain's ways, from sync code."""
    if mode in _SYNC:
        return _SYNC[mode](runnable, question, config)
    return asyncio.run(_ASYNC[mode](runnable, question, config))


def generate(method, model, texts, *handlers):
    inputs = prompts(*texts) if isinstance(model, BaseChatModel) else list(texts)
    result = getattr(model, method)(inputs, callbacks=list(handlers) or None)
    return asyncio.run(result) if method == "agenerate" else result


def in_thread(function, *arguments):
    """Start a call. Returns a function that waits for its result, or for its error."""
    outcome = []

    def work():
        try:
            outcome.append(function(*arguments))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return lambda: (thread.join(), outcome[0])[1]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


async def auntil(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def collected(handler):
    """Whether nothing is reserved, once errors and streams that were dropped are freed."""
    if handler.tracker.reserved:
        gc.collect()
    return not handler.tracker.reserved


class Guard(BaseCallbackHandler):
    """Somebody else's handler, which raises at one event."""

    raise_error = run_inline = True

    def __init__(self, event):
        setattr(self, event, self._refuse)

    def _refuse(self, *args, **kwargs):
        raise PermissionError("Not allowed.")


def kinds(state):
    return [message.type for message in state["messages"]]


def assert_valid(messages):
    """Each tool call is answered before any other message comes, as providers require."""
    unanswered = []
    for message in messages:
        if message.type == "tool":
            unanswered.remove(message.tool_call_id)
        else:
            assert not unanswered
            unanswered = [call["id"] for call in getattr(message, "tool_calls", ())]
    assert not unanswered


class Diary(BaseCallbackHandler):
    """Somebody else's handler, which notes each run's first and last events."""

    def __init__(self, run_inline=False):
        self.run_inline = run_inline
        self.runs = {}
        for kind in ("llm", "tool", "chain"):
            for event in ("start", "end", "error"):
                setattr(self, f"on_{kind}_{event}", self._noting(f"{kind}_{event}"))
        self.on_chat_model_start = self.on_llm_start

    def _noting(self, event):
        return lambda *args, run_id, **kwargs: self.runs.setdefault(run_id, []).append(event)

    def assert_all_ended_once(self):
        for events in self.runs.values():
            kind = events[0].partition("_")[0]
            assert events in ([f"{kind}_start", f"{kind}_end"], [f"{kind}_start", f"{kind}_error"])


class AsyncDiary(Diary):
    def _noting(self, event):
        note = super()._noting(event)

        async def callback(*args, **kwargs):
            note(*args, **kwargs)

        return callback
