"""No reply, and no fault of the watcher's, breaks a call."""

import gc
import gzip
import json
import pickle
import struct
import tracemalloc
import weakref
from base64 import b64encode

import httpx
import httpx2
import pytest
from langchain_core.language_models import LLM

from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.loopback import Reply, langchain_models, llama_index_models
from tests.wire.helpers import CHAT, RATES, assert_exact, cost_warnings, openai_client

SSE, JSON, AWS = "text/event-stream", "application/json", "application/vnd.amazon.eventstream"
USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
TEXT = 'Braces } {, a quote ", a slash \\ and é.'
MESSAGE = {"role": "assistant", "content": TEXT}
WHOLE = json.dumps({"choices": [{"index": 0, "message": MESSAGE}], "usage": USAGE}).encode()
DELTA = json.dumps({"choices": [{"index": 0, "delta": MESSAGE}], "usage": None}).encode()
LAST = json.dumps({"choices": [], "usage": USAGE}).encode()
EVENTS = b": ping\n\ndata: %s\n\ndata: %s\n\ndata: [DONE]\n\n" % (DELTA, LAST)
MEGABYTE = 2**20
HUGE = WHOLE.replace(b'"usage"', b'"labels": [%s""], "usage"' % (b'"%s", ' % (b"x" * 96) * 30_000))


def aws_message(event_type, payload):
    name = event_type.encode()
    headers = b"\x0b:event-type\x07" + len(name).to_bytes(2) + name
    size = 16 + len(headers) + len(payload)
    return struct.pack(">III", size, len(headers), 0) + headers + payload + bytes(4)


def aws_chunk(event):
    return aws_message("chunk", b'{"bytes": "%s"}' % b64encode(event))


def serving(library, chunks, content_type, **headers):
    def answer(request):
        return library.Response(200, content=iter(chunks), headers=headers | types)

    types = {"content-type": content_type}
    return library.Client(transport=library.MockTransport(answer))


def post(client, path="/v1/chat/completions", body=CHAT, host="provider.test"):
    """Returns the handler, its warnings, and the size of what came through."""
    handler = LangChainCostHandler(**RATES)
    with (
        cost_warnings() as warned,
        handler,
        client.stream("POST", f"http://{host}{path}", json=body) as response,
    ):
        size = sum(map(len, response.iter_bytes()))
    assert handler.tracker.status().reserved == 0
    return handler, warned, size


def in_pieces(body, size):
    return [body[start : start + size] for start in range(0, len(body), size)]


FRAMED = {
    "json": (JSON, WHOLE),
    "sse": (f"{SSE}; charset=utf-8", EVENTS),
    "sse with CRLF": (SSE, EVENTS.replace(b"\n", b"\r\n")),
    "sse with no last newline": (SSE, b"data:%s\n\ndata:%s" % (DELTA, LAST)),
    "sse in several lines": (SSE, b"data: %s\n\n" % LAST.replace(b", ", b",\ndata: ")),
    "ndjson": ("application/x-ndjson", b"%s\n\n%s" % (DELTA, LAST)),
    "array": (JSON, b"[%s\r\n,\r\n%s\n]" % (DELTA, LAST)),
    "aws": (AWS, aws_chunk(DELTA) + aws_chunk(LAST)),
}


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("framing", FRAMED)
def test_each_framing_is_read_however_it_is_split(framing, size):
    content_type, body = FRAMED[framing]
    handler, warned, passed = post(serving(httpx, in_pieces(body, size), content_type))
    usage = handler.tracker.usage
    assert (usage.input_tokens, usage.output_tokens, warned, passed) == (100, 20, [], len(body))


def test_a_frameworks_stream_is_read_wherever_it_is_split():
    last = json.dumps({"choices": [], "usage": USAGE | {"cost": 0.25}}).encode()
    first, rest = b"data: %s\n\n" % DELTA, b"data: %s\n\ndata: %s\n\n" % (DELTA, last)
    chunks = []
    model = langchain_models.openai_chat(
        "http://provider.test", http_client=serving(httpx2, chunks, SSE)
    )
    for place in range(0, len(rest), 5):
        chunks[:] = [first, rest[:place], rest[place:], b"data: [DONE]\n\n"]
        with LangChainCostHandler(rates=lambda name, usage: usage.stated_cost or 0) as handler:
            list(model.stream("Hi"))
        assert handler.tracker.total_cost == 0.25
    with LangChainCostHandler(rates=lambda name, usage: usage.stated_cost or 0, watch="off") as off:
        list(model.stream("Hi"))
    assert off.tracker.total_cost == 0  # LangChain drops a stream's stated cost.


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize("framing", ["json", "sse"])
def test_a_compressed_reply_is_read(library, framing):
    content_type, body = FRAMED[framing]
    chunks = in_pieces(gzip.compress(body), 16)
    handler, warned, _ = post(
        serving(library, chunks, content_type, **{"content-encoding": "gzip"})
    )
    assert (handler.tracker.usage.input_tokens, warned) == (100, [])


@pytest.mark.parametrize("content_type", [JSON, SSE, AWS, "application/x-ndjson", "text/html"])
@pytest.mark.parametrize(
    "body",
    [b"", WHOLE[:40], EVENTS[:40], gzip.compress(WHOLE), b"<html>", b"[" * 100_000, bytes(64)],
    ids=["empty", "cut", "cut stream", "undeclared gzip", "html", "deep", "zeros"],
)
def test_an_unreadable_reply_passes_whole_and_is_estimated(content_type, body):
    handler, warned, passed = post(serving(httpx, in_pieces(body, 4096), content_type))
    assert passed == len(body)
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0
    assert any("could not read" in each for each in warned)


@pytest.mark.parametrize(
    ("content_type", "start", "piece"),
    [
        (JSON, b'{"text": "', b"x"),
        (JSON, b'[{"text": "', b"x"),
        (SSE, b"data: ", b"x"),
        (SSE, b"", b"data: " + b"x" * 1017 + b"\n"),
        (SSE, b"", b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % (b"word " * 800)),
        (AWS, b"\xff" * 12, b"x"),
    ],
    ids=["document", "array item", "line", "event", "stream", "aws message"],
)
def test_memory_does_not_grow_with_a_replys_length(content_type, start, piece):
    chunk = piece * (2**16 // len(piece))
    chunks = [start, *[chunk] * 320]
    client = serving(httpx, chunks, content_type)
    tracemalloc.start()
    try:
        _, warned, passed = post(client)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert passed == sum(map(len, chunks)) > 19 * MEGABYTE
    assert peak < 8 * MEGABYTE
    assert warned


def test_a_huge_embeddings_reply_is_exact():
    vectors = [{"index": index, "embedding": [0.123456789] * 1536} for index in range(200)]
    usage = {"prompt_tokens": 77, "total_tokens": 77}
    body = json.dumps({"data": vectors, "model": "small", "usage": usage}, indent=1).encode()
    client = serving(httpx, in_pieces(body, 3000), JSON)
    handler, warned, _ = post(client, "/v1/embeddings", {"model": "small", "input": ["A fox."]})
    assert (handler.tracker.usage.embedding_tokens, warned) == (77, [])


@pytest.mark.parametrize(
    ("body", "content_type"),
    [(HUGE, JSON), (EVENTS, JSON), (EVENTS, "text/plain")],
    ids=["huge", "stream called JSON", "stream called text"],
)
def test_the_frameworks_figures_count_for_an_unreadable_reply(provider, body, content_type):
    provider.replay(body, content_type, input_tokens=100, output_tokens=20)
    model = langchain_models.openai_chat(provider, streaming=body is EVENTS)
    with cost_warnings() as warned, LangChainCostHandler(**RATES) as handler:
        assert model.invoke("Hi").content.endswith("and é.")
    assert_exact(handler, provider)
    (warning,) = warned
    assert "could not read" in warning


@pytest.mark.parametrize(
    "broken",
    [
        "_wire.outgoing._request_of",
        "_wire.framing.parse",
        "_wire.exchange.Body",
    ],
)
def test_a_fault_of_ours_lets_the_request_go_on(provider, monkeypatch, broken):
    def fail(*args, **kwargs):
        raise KeyError("a prompt")

    monkeypatch.setattr(f"executionkit_integrations.{broken}", fail)
    with cost_warnings() as warned, LangChainCostHandler(**RATES) as handler:
        langchain_models.openai_chat(provider).invoke("Hi")
    assert_exact(handler, provider)
    assert {("watcher" in each, "a prompt" in each) for each in warned} == {(True, False)}


def test_a_response_that_was_watched_can_be_pickled(provider):
    with LangChainCostHandler(**RATES), httpx.Client() as client:
        request = client.build_request("POST", f"{provider.openai_url}/chat/completions", json=CHAT)
        response = client.send(request, stream=True)
        response.read()
    assert pickle.loads(pickle.dumps(response)).json() == response.json()


def test_a_request_that_was_never_sent_costs_nothing():
    import openai

    from tests.loopback import Provider

    with Provider() as gone:
        client = openai_client(gone, max_retries=0)
    handler = LangChainCostHandler(**RATES)
    with cost_warnings() as warned, handler, pytest.raises(openai.APIConnectionError):
        client.chat.completions.create(**CHAT)
    assert (handler.tracker.total_cost, handler.tracker.status().reserved, warned) == (0, 0, [])


def test_fetching_a_background_job_corrects_its_estimate(provider):
    job = {"id": "resp_1", "object": "response", "model": "gpt-4o", "background": True}
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    provider.script(Reply(raw=(json.dumps(job | {"status": "queued"}).encode(), JSON)))
    done = json.dumps(job | {"status": "completed", "usage": usage}).encode()
    with cost_warnings(), LangChainCostHandler(**RATES) as handler:
        create = openai_client(provider).responses.create
        create(model="gpt-4o", input="Hi", background=True, max_output_tokens=1000)
    assert handler.tracker.estimated_part >= 1000 * RATES["output_rate"]
    openai_client(provider, http_client=serving(httpx2, [done], JSON)).responses.retrieve("resp_1")
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.002, 0)


def gemini_stream(provider, *last_events):
    """Returns the handler and its warnings. The text ends with running counts of 100 and 5."""
    candidate = {"content": {"role": "model", "parts": [{"text": "Hi"}]}}
    counts = {"promptTokenCount": 100, "candidatesTokenCount": 5}
    opening = {"candidates": [candidate], "usageMetadata": counts}
    events = [json.dumps(opening).encode(), *last_events]
    provider.replay(b"".join(b"data: %s\n\n" % event for event in events), SSE)
    path = "/v1beta/models/gemini-2.5-flash:streamGenerateContent?alt=sse"

    class Gemini(LLM):
        _llm_type = "gemini"

        def _call(self, prompt, stop=None, run_manager=None, **kwargs):
            body = {"contents": [{"parts": [{"text": prompt}]}]}
            return httpx.post(f"{provider}{path}", json=body).text

    with cost_warnings() as warned, LangChainCostHandler(**RATES) as handler:
        Gemini().invoke("Hi")
    return handler, warned


FINISHED = b'{"candidates": [{"finishReason": "STOP"}]}'
TOTAL = b'{"usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 20}}'


def test_geminis_last_counts_are_not_hidden_by_an_event_with_none(provider):
    empty = b'{"usageMetadata": {"trafficType": "ON_DEMAND"}}'
    handler, warned = gemini_stream(provider, FINISHED, TOTAL, empty)
    assert (handler.tracker.total_cost, handler.tracker.estimated_part, warned) == (0.002, 0, [])


def test_geminis_earlier_counts_are_not_exact_if_the_last_are_cut(provider):
    finished = json.dumps(json.loads(FINISHED) | json.loads(TOTAL.replace(b"20", b"9"))).encode()
    handler, warned = gemini_stream(provider, finished, TOTAL[:-9])
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0
    assert any("could not read" in each for each in warned)


def test_geminis_counts_that_are_too_deep_to_parse_do_not_break_the_call(provider):
    handler, warned = gemini_stream(provider, b'{"usageMetadata": {"a": ' + b"[" * 100_000)
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0
    assert not any("watcher failed" in each for each in warned)


def test_a_finished_stream_that_is_still_held_keeps_no_header(provider):
    headers = []
    hooks = {"response": [lambda response: headers.append(weakref.ref(response.headers))]}
    model = llama_index_models.openai_chat(provider, http_client=httpx2.Client(event_hooks=hooks))
    with LlamaIndexCostHandler(**RATES) as handler:
        stream = model.stream_complete("Hi")
        assert list(stream)
    gc.collect()
    assert handler.tracker.total_cost > 0
    assert [each() for each in headers] == [None]
