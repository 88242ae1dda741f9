"""Requests to a model's API that are sent with the `requests` library."""

import gzip
import io
import json
import pickle
from contextlib import closing, suppress

import pytest
import requests
import urllib3
from langchain_core.language_models import LLM
from requests.adapters import BaseAdapter, HTTPAdapter

from executionkit_integrations import BudgetExceededError, Rates
from executionkit_integrations.langchain import LangChainCostHandler, MeteredEmbeddings
from tests.loopback import Provider, Reply
from tests.loopback.server import Server
from tests.wire.helpers import (
    CHAT,
    RATES,
    allows_estimates,
    assert_exact,
    bill,
    cost_warnings,
    lose_every_second_reply,
)
from tests.wire.test_bad_bodies import FRAMED, JSON, WHOLE

PATH = "/v1/chat/completions"
STREAMED = CHAT | {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def handler():
    return LangChainCostHandler(**RATES)


def post(provider, body=CHAT, session=requests, **options):
    return session.post(f"{provider}{PATH}", json=body, **options)


def retrying(**options):
    session = requests.Session()
    retry = urllib3.Retry(total=2, allowed_methods=["POST"], **options)
    session.mount("http://", HTTPAdapter(max_retries=retry))
    return session


class OwnModel(LLM):
    """It passes on no usage, so only the watcher can know it."""

    url: str
    session: object = requests
    _llm_type = "own"

    def _call(self, prompt, stop=None, run_manager=None, **kwargs):
        return post(self.url, session=self.session).json()["choices"][0]["message"]["content"]


def test_a_direct_call_is_exact_and_arrives_unchanged(provider, handler):
    with cost_warnings() as warned, handler:
        response = post(provider)
    assert_exact(handler, provider)
    assert (dict(provider.requests[0]), warned) == (CHAT, [])
    assert pickle.loads(pickle.dumps(response)).json() == response.json()


@pytest.mark.parametrize("watch", ["calls", "all"])
def test_a_frameworks_own_call_counts_once(provider, watch):
    with cost_warnings() as warned, LangChainCostHandler(**RATES, watch=watch) as handler:
        OwnModel(url=provider.url).invoke("Hi")
    assert_exact(handler, provider)
    assert (handler.tracker.usage.llm_calls, warned) == (1, [])


def decoded_by_attribute(response):
    response.raw.decode_content = True
    return b"".join(iter(lambda: response.raw.read(7), b""))


def as_text_file(response):
    response.raw.decode_content, response.raw.auto_close = True, False
    with response.raw as raw:
        return "".join(io.TextIOWrapper(raw, encoding="utf-8", newline="")).encode()


DECODING_READERS = {
    "content": lambda response: response.content,
    "iter_content": lambda response: b"".join(response.iter_content(7)),
    "lines of raw": lambda response: b"".join(response.raw),
    "readlines": lambda response: b"".join(response.raw.readlines(10_000)),
    "attribute": decoded_by_attribute,
    "text file": as_text_file,
}
RAW_READERS = {
    "read": lambda response: response.raw.read(),
    "read bytes": lambda response: b"".join(iter(lambda: response.raw.read(1), b"")),
    "readline": lambda response: b"".join(iter(response.raw.readline, b"")),
    "next": lambda response: b"".join(iter(lambda: next(response.raw, b""), b"")),
    "data": lambda response: response.raw.data,
    "stream": lambda response: b"".join(response.raw.stream(7)),
}
READERS = DECODING_READERS | RAW_READERS


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "gzip"])
@pytest.mark.parametrize("framing", ["json", "sse"])
@pytest.mark.parametrize("reader", READERS)
def test_each_way_to_read_is_exact(provider, handler, reader, framing, compressed):
    content_type, body = FRAMED[framing]
    sent = gzip.compress(body) if compressed else body
    headers = {"Content-Encoding": "gzip"} if compressed else {}
    provider.replay(sent, content_type, input_tokens=100, output_tokens=20, headers=headers)
    with cost_warnings() as warned, handler, post(provider, stream=True) as response:
        assert READERS[reader](response) == (sent if reader in RAW_READERS else body)
    assert_exact(handler, provider)
    assert warned == []


def test_a_stream_is_not_read_ahead(provider, handler):
    with handler, provider.hold(after_chunks=2):
        lines = post(provider, STREAMED, stream=True).iter_lines()
        assert next(lines).startswith(b"data: ")
        assert handler.tracker.total_cost == 0 < handler.tracker.status().reserved
        provider.release()
        assert b"data: [DONE]" in list(lines)
    assert_exact(handler, provider)


@pytest.mark.parametrize("way", ["closed", "dropped", "dropped unread"])
def test_a_stream_that_is_left_is_estimated_at_once(provider, handler, way):
    with cost_warnings() as warned, handler, provider.hold(after_chunks=2):
        response = post(provider, STREAMED, stream=True)
        lines = response.iter_lines()
        if way != "dropped unread":
            next(lines)
        if way == "closed":
            response.close()
        else:
            del response, lines
        status = handler.tracker.status()
    assert status.estimated_part == status.total_cost > status.reserved == 0
    assert "ended early" in warned[0]


@allows_estimates
@pytest.mark.parametrize("reader", ["content", "readline"])
def test_a_stream_that_runs_to_the_cap_is_cut(provider, reader):
    provider.reply = Reply(output_tokens=5000)
    handler = LangChainCostHandler(**RATES, max_cost=0.01)
    with provider.hold(after_chunks=1000):
        with pytest.raises(BudgetExceededError), handler:
            READERS[reader](response := post(provider, STREAMED, stream=True))
        assert response.raw.closed
        assert bill(provider) < 0.06
    assert 0.01 <= handler.tracker.total_cost < 0.02


def test_a_refusal_reaches_the_caller_and_nothing_is_sent(provider):
    with pytest.raises(BudgetExceededError), LangChainCostHandler(**RATES, max_cost=0):
        post(provider, session=retrying())
    assert provider.requests == []


def test_the_reply_that_reaches_the_cap_is_on_the_error(provider):
    handler = LangChainCostHandler(**RATES, max_cost=1e-6)
    with pytest.raises(BudgetExceededError) as raised, handler:
        post(provider)
    assert raised.value.response["choices"]
    assert_exact(handler, provider)


@allows_estimates
@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(drop=True), requests.exceptions.ChunkedEncodingError),
        (Reply(delay=30), requests.ReadTimeout),
    ],
    ids=["cut", "timed out"],
)
def test_a_lost_reply_is_estimated(provider, handler, reply, error):
    provider.reply = reply
    with handler, pytest.raises(error):
        post(provider, timeout=(30, 0.2 if reply.delay else 30))
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0


def test_what_the_provider_rejects_or_never_gets_costs_nothing(provider, handler):
    provider.reply = Reply(status=429)
    with Provider() as gone:
        pass
    with cost_warnings() as warned, handler:
        assert post(provider).status_code == 429
        with pytest.raises(requests.HTTPError):
            post(provider, hooks={"response": lambda response, **_: response.raise_for_status()})
        with pytest.raises(requests.exceptions.RetryError):
            post(provider, session=retrying(status_forcelist=[429]))
        for session in (requests, retrying()):
            with pytest.raises(requests.ConnectionError):
                post(gone, session=session)
    status = handler.tracker.status()
    assert (status.total_cost, status.reserved, warned) == (0, 0, [])


@pytest.mark.parametrize(
    ("scheme", "options", "error"),
    [
        ("htp", {}, requests.exceptions.InvalidSchema),
        ("https", {"verify": "no-such-bundle.pem"}, OSError),
        ("http", {"timeout": -1}, ValueError),
    ],
)
def test_a_request_with_a_bad_argument_costs_nothing(provider, handler, scheme, options, error):
    with cost_warnings() as warned, handler, pytest.raises(error):
        post(provider.url.replace("http", scheme), **options)
    assert (handler.tracker.total_cost, warned) == (0, [])


@allows_estimates
def test_a_refused_retry_gives_its_connection_back(provider):
    provider.reply = Reply(status=408)
    session = retrying(status_forcelist=[408])
    handler = LangChainCostHandler(**RATES, max_cost=1e-6)
    with pytest.raises(BudgetExceededError), handler:
        post(provider, session=session)
    pools = session.get_adapter(provider.url).poolmanager.pools
    (key,) = pools.keys()
    assert pools[key].pool.full()


def losing_replies(count):
    """A server that hangs up on so many requests before it answers, and a list of them all."""
    received = []

    def answer(connection):
        if request := connection.read():
            received.append(request)
            if len(received) > count:
                connection.send_whole(200, JSON, WHOLE)

    server = Server(answer)
    return closing(server), f"http://127.0.0.1:{server.port}", received


@allows_estimates
@pytest.mark.parametrize("is_direct", [True, False], ids=["direct", "framework's"])
def test_urllib3s_retries_are_each_charged(handler, is_direct):
    server, url, received = losing_replies(2)
    with server, handler:
        if is_direct:
            post(url, session=retrying())
        else:
            OwnModel(url=url, session=retrying()).invoke("Hi")
    assert len(received) == 3
    spent, estimated = handler.tracker.total_cost, handler.tracker.estimated_part
    assert spent - estimated == pytest.approx(0.002)
    # Only a model's run knows that a request is a retry, whose figures then correct the estimate.
    assert estimated > 0.004 if is_direct else estimated == 0.004


@allows_estimates
def test_urllib3s_retries_are_each_charged_when_all_are_lost(handler):
    server, url, received = losing_replies(3)
    with server, handler, pytest.raises(requests.ConnectionError):
        post(url, session=retrying())
    assert len(received) == handler.tracker.usage.llm_calls == 3
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0


@allows_estimates
def test_the_cap_stops_urllib3s_retries():
    server, url, received = losing_replies(2)
    handler = LangChainCostHandler(**RATES, max_cost=1e-6)
    with server, pytest.raises(BudgetExceededError), handler:
        post(url, session=retrying())
    assert (len(received), handler.tracker.status().reserved) == (1, 0)
    assert handler.tracker.total_cost > 0


def test_a_retry_after_a_rejection_counts_once(provider, handler):
    provider.script(Reply(status=503))
    with handler:
        post(provider, session=retrying(status_forcelist=[503]))
    assert_exact(handler, provider)


@allows_estimates
def test_the_cap_holds_when_every_second_reply_is_lost(provider):
    lose_every_second_reply(provider, output_tokens=20)
    provider.script(Reply(output_tokens=20))  # The estimates go by the replies so far.

    def post_until_refused():
        for _ in range(100):
            with suppress(requests.RequestException):
                post(provider)

    handler = LangChainCostHandler(**RATES, max_cost=0.02)
    with pytest.raises(BudgetExceededError), handler:
        post_until_refused()
    assert handler.tracker.total_cost == pytest.approx(bill(provider), rel=0.1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("first_path", [PATH, "/moved"])
def test_a_redirected_request_counts_once(provider, handler, first_path, stream):
    def redirect(connection):
        if connection.read():
            connection.reply_headers = {"Location": f"{provider}{PATH}"}
            connection.send_whole(307, "text/plain", b"")

    with cost_warnings() as warned, closing(Server(redirect)) as server, handler:
        url = f"http://127.0.0.1:{server.port}{first_path}"
        assert requests.post(url, json=CHAT, stream=stream).json()["choices"]
    assert_exact(handler, provider)
    assert warned == []


def test_an_adapter_may_answer_with_a_plain_file(handler):
    class FromMemory(BaseAdapter):
        def send(self, request, **options):
            response = requests.Response()
            response.status_code, response.raw = 200, io.BytesIO(WHOLE)
            return response

    session = requests.Session()
    session.mount("http://", FromMemory())
    with handler:
        assert post("http://provider.test", session=session, stream=True).content == WHOLE
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.002, 0)


def test_other_traffic_passes_untouched(provider):
    handler = LangChainCostHandler(**RATES, max_cost=0)
    with cost_warnings() as warned, handler:
        with requests.post(f"{provider}/v1/orders", json=CHAT, stream=True) as response:
            assert type(response.raw) is urllib3.HTTPResponse
        with pytest.raises(ValueError, match="PreparedRequests"):
            requests.Session().send(requests.Request("POST", f"{provider}{PATH}"), proxies={})
    assert warned == []


def test_a_fault_of_ours_lets_the_request_go_on(provider, handler, monkeypatch):
    monkeypatch.setattr("executionkit_integrations._wire.outgoing._request_of", None)
    with cost_warnings() as warned, handler:
        assert post(provider).json()["choices"]
    assert "watcher failed" in warned[0]


@allows_estimates
def test_fetching_a_background_job_corrects_its_estimate(handler):
    job = {"id": "resp_2", "object": "response", "model": "gpt-4o", "background": True}
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    replies = [job | {"status": "queued"}, job | {"status": "completed", "usage": usage}]

    def answer(connection):
        if connection.read():
            connection.send_whole(200, JSON, json.dumps(replies.pop(0)).encode())

    with closing(Server(answer)) as server, handler:
        url = f"http://127.0.0.1:{server.port}/v1/responses"
        requests.post(url, json={"model": "gpt-4o", "input": "Hi", "background": True})
        requests.get(f"{url}/resp_2?include=usage")
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.002, 0)


@pytest.mark.parametrize("metered", [False, True], ids=["bare", "metered"])
def test_jinas_embeddings_are_exact(provider, handler, monkeypatch, metered):
    from langchain_community.embeddings import jina

    monkeypatch.setattr(jina, "JINA_API_URL", f"{provider}/v1/embeddings")
    embeddings = jina.JinaEmbeddings(jina_api_key="key")
    with handler:
        (MeteredEmbeddings(embeddings, handler) if metered else embeddings).embed_query("A fox.")
    assert_exact(handler, provider)


def test_jinas_reranker_is_counted_and_refused(monkeypatch):
    from langchain_community.document_compressors import jina_rerank

    reply = {"results": [{"index": 0, "relevance_score": 0.9}], "usage": {"total_tokens": 50}}

    def answer(connection):
        if connection.read():
            connection.send_whole(200, JSON, json.dumps(reply).encode())

    reranker = jina_rerank.JinaRerank(jina_api_key="key")
    rates = {reranker.model: Rates(input=1e-4, output=0)}
    handler = LangChainCostHandler(rates=rates, max_cost=0.001, stop="next_call")
    with closing(Server(answer)) as server, handler:
        url = f"http://127.0.0.1:{server.port}/v1/rerank"
        monkeypatch.setattr(jina_rerank, "JINA_API_URL", url)
        assert reranker.rerank(["A fox."], "Fox?")
        with pytest.raises(BudgetExceededError):
            reranker.rerank(["A fox."], "Fox?")
    assert (handler.tracker.total_cost, handler.tracker.estimated_part) == (0.005, 0)
