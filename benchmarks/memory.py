"""Whether memory grows with use, on the memory store."""

import gc
import sys

import httpx

from benchmarks.timing import repeated
from executionkit_integrations.langchain import LangChainCostHandler

CALLS = [10_000, 100_000, 1_000_000]
REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
REPLY = {"model": "gpt-4o", "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}


def measure() -> list[list[str]]:
    """Each call is an HTTP request in one `with` block, to a transport that answers at once."""
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=REPLY)))

    def call():
        client.post("http://model.test/v1/chat/completions", json=REQUEST)

    kept = []
    with LangChainCostHandler(input_rate=3e-6, output_rate=15e-6, max_cost=10**6) as handler:
        call()  # The first use imports modules.
        before = _bytes_in_use()
        for calls in CALLS:
            repeated(call, calls - handler.tracker.usage.llm_calls)()
            assert handler.tracker.usage.input_tokens == 1000 * calls
            kept.append(f"{(_bytes_in_use() - before) / 1e6:.2f} MB")
    return [["Calls", *(f"{calls:,}" for calls in CALLS)], ["Memory kept", *kept]]


def _bytes_in_use() -> int:
    """The size of all live Python objects. Tracing allocations would slow each call severalfold."""
    gc.collect()
    seen, total, pending = set(), 0, gc.get_objects()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            total += sys.getsizeof(each)
            pending += gc.get_referents(each)
            if type(each) is dict:
                pending += each  # The collector leaves out keys that are all strings.
    return total
