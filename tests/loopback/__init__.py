"""A model provider on loopback that keeps its own bill, for the real clients to call.

Take the `provider` fixture, or write `with Provider() as provider:`. It speaks OpenAI (chat,
Responses, completions, embeddings, Azure), Anthropic, Gemini, Bedrock, Cohere and Ollama,
and OpenAI's images and audio. It accepts batches and other jobs, and bills each as one request.

Models:
    from tests.loopback import langchain_models, llama_index_models
    model = langchain_models.openai_chat(provider, max_tokens=50)  # or a URL, in a subprocess
    `provider.url` is the root; `provider.openai_url` ends in /v1.

Replies (see `Reply`). One word is one token and one chunk; input is the request's bytes / 4:
    provider.reply = Reply(input_tokens=100, output_tokens=20)
    provider.reply = lambda request: Reply(text=request.model)
    provider.reply = runaway(input_tokens=100, output_tokens=20)  # or react_runaway(...)
    provider.script(Reply(status=429), Reply(tool_calls=[ToolCall("add", {"a": 1})]))
    provider.replay(body, content_type)

Like the real APIs, it answers in text where tools are forbidden (`request.forbids_tools`), and
rejects tool calls with no result, and a limit that is not above a thinking budget:
    provider.rejects_unanswered_calls = False
    provider.rejects_stream_options = True     # as some compatible servers do

What happened:
    provider.cost(input=3e-6, output=15e-6)    # exact; see `Bill.cost`
    provider.bill.output_tokens, len(provider.bill), provider.bill[0].tier
    provider.bill.where(model="gpt-4o").cost(input=1, output=2)
    provider.requests[0]["max_tokens"], provider.requests[0].limit, provider.peak_in_flight

Concurrency without sleeps (in async tests, wait through `asyncio.to_thread`):
    with provider.hold():                      # or hold(after_chunks=3)
        ...                                    # start the calls
        provider.wait_for_requests(10)         # or wait_for_held(10)
        provider.release(1)                    # the oldest; the rest go when the block ends

A finished call is on the bill before its client sees the end. A stream whose client leaves is
billed for what was sent: hold it (or else it is all sent at once), close it, then `wait_idle()`.
"""

from .bill import Bill, BilledCall
from .provider import Provider
from .reply import DEFAULT_TEXT, Reply, ToolCall, react_runaway, runaway
from .request import Request

__all__ = [
    "DEFAULT_TEXT",
    "Bill",
    "BilledCall",
    "Provider",
    "Reply",
    "Request",
    "ToolCall",
    "react_runaway",
    "runaway",
]
