"""What is patched, and that other traffic passes untouched."""

import asyncio
import subprocess
import sys
from unittest import mock

import aiohttp
import httpx
import pytest

from executionkit_integrations import BudgetExceededError
from executionkit_integrations._wire.libraries.botocore import asend
from executionkit_integrations._wire.patches import PATCHES
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import Reply, langchain_models
from tests.wire.helpers import CHAT, RATES, assert_exact, cost_warnings

NOTHING_IS_PATCHED = """
import aiohttp, botocore.httpsession, httpx, httpx2, requests, urllib3
from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler

def methods():
    classes = [httpx.Client, httpx.AsyncClient, httpx2.Client, httpx2.AsyncClient]
    classes += [aiohttp.ClientSession, botocore.httpsession.URLLib3Session]
    classes += [requests.Session, urllib3.Retry]
    return [[id(method) for method in vars(each).values()] for each in classes]

before = methods()
assert not hasattr(httpx.Client.send, "__wrapped__")
for kind in (LangChainCostHandler, LlamaIndexCostHandler):
    with kind(input_rate=0, output_rate=0, watch="off"):
        assert methods() == before
LangChainCostHandler(input_rate=0, output_rate=0)
assert all(now != then for now, then in zip(methods(), before))
"""


@pytest.mark.matrix
def test_off_patches_nothing():
    subprocess.run([sys.executable, "-c", NOTHING_IS_PATCHED], check=True)


@pytest.mark.matrix
def test_a_library_that_is_missing_is_skipped_and_one_that_has_changed_is_named():
    program = """
import sys, botocore.httpsession
from executionkit_integrations.langchain import LangChainCostHandler
sys.modules["aiohttp"] = sys.modules["aiohttp.client"] = None
del botocore.httpsession.URLLib3Session.send
LangChainCostHandler(input_rate=0, output_rate=0)
"""
    ran = subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True
    )
    assert ran.stderr.count("CostWarning: ") == 1
    assert "URLLib3Session.send is missing" in ran.stderr


def test_a_wrap_is_made_once_and_can_be_undone():
    LangChainCostHandler(**RATES)
    wrapped = vars(httpx.Client)["send"]
    LangChainCostHandler(**RATES)
    assert vars(httpx.Client)["send"] is wrapped
    PATCHES.uninstall()
    try:
        assert httpx.Client.send is wrapped.__wrapped__
    finally:
        LangChainCostHandler(**RATES)


def test_a_wrap_under_somebody_elses_counts_once(provider, monkeypatch):
    LangChainCostHandler(**RATES)
    send = httpx.Client.send
    monkeypatch.setattr(httpx.Client, "send", lambda *args, **kwargs: send(*args, **kwargs))
    with LangChainCostHandler(**RATES) as handler:
        httpx.post(f"{provider.openai_url}/chat/completions", json=CHAT)
        with httpx.stream("POST", f"{provider.openai_url}/chat/completions", json=CHAT) as reply:
            reply.read()
    assert_exact(handler, provider)


def test_a_call_puts_back_a_wrap_that_went_with_somebody_elses(provider):
    handler = LangChainCostHandler(**RATES)
    PATCHES.uninstall()
    provider.script(Reply(status=408))
    model = langchain_models.openai_chat(provider, max_retries=1)
    with cost_warnings():
        model.invoke("Hi", {"callbacks": [handler]})
    assert handler.tracker.estimated_part > 0


def test_a_tests_mock_is_left_alone():
    with mock.patch.object(httpx.Client, "send") as send:
        LangChainCostHandler(**RATES)
        assert httpx.Client.send is send


@pytest.mark.parametrize(
    ("method", "path", "options"),
    [
        ("GET", "/v1/chat/completions", {}),
        ("POST", "/orders", {"json": CHAT}),
        ("POST", "/v1/messages", {"json": {"to": "ann", "messages": ["Hi"]}}),
        ("POST", "/v1/messages", {"data": {"to": "ann"}}),
        ("POST", "/v1/messages", {"files": {"photo": b"pixels"}}),
        ("POST", "/v1/messages", {"json": ["Hi"]}),
        ("POST", "/v1/messages/count_tokens", {"json": CHAT}),
    ],
)
def test_other_traffic_passes_untouched(method, path, options):
    response = httpx.Response(200, content=iter([b"Fine."]))
    client = httpx.Client(transport=httpx.MockTransport(lambda request: response))
    handler = LangChainCostHandler(**RATES, max_cost=0)
    with (
        cost_warnings() as warned,
        handler,
        client.stream(method, f"http://shop.test{path}", **options) as received,
    ):
        assert received is response
        assert "iter_bytes" not in vars(response)
    assert (handler.tracker.usage.llm_calls, warned) == (0, [])


async def test_other_traffic_through_aiohttp_passes_untouched(provider):
    with LangChainCostHandler(**RATES, max_cost=0):
        async with aiohttp.ClientSession() as session:
            for send in (session.post(f"{provider}/orders"), session.request("GET", provider.url)):
                async with send as response:
                    assert response.status == 404
                    assert type(response.content) is aiohttp.StreamReader


def test_the_watcher_changes_no_byte_of_a_request(provider):
    sent = []

    def answer(request):
        sent.append((request.url, request.headers.raw, request.content))
        return httpx.Response(400)

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    url = f"{provider.openai_url}/chat/completions"
    asyncio.run(client.post(url, json=CHAT))
    with LangChainCostHandler(**RATES):
        asyncio.run(client.post(url, json=CHAT))
    assert sent[0] == sent[1]


async def test_a_refusal_is_taken_out_of_aiobotocores_error(provider):
    """aiobotocore pins an older botocore than these tests have, so this mirrors its `send`."""
    from botocore.exceptions import HTTPClientError

    async def send(session, url):
        try:
            return await session.request("POST", url=url, json=CHAT)
        except Exception as error:
            raise HTTPClientError(error=error)  # noqa: B904

    async with aiohttp.ClientSession() as session:
        with pytest.raises(HTTPClientError):
            await asend(send, None, (session, "not a URL"), {})
        handler = LangChainCostHandler(**RATES, max_cost=0)
        with pytest.raises(BudgetExceededError), handler:
            await asend(send, None, (session, f"{provider}/chat/completions"), {})


@pytest.mark.matrix
def test_a_library_is_wrapped_when_the_program_imports_it_and_not_before():
    program = """
import sys
from executionkit_integrations import BudgetExceededError
from executionkit_integrations.langchain import LangChainCostHandler

before = set(sys.modules)
with LangChainCostHandler(input_rate=1e-6, output_rate=1e-6, max_cost=0) as handler:
    assert not {"aiohttp", "botocore", "httpx"} & (set(sys.modules) - before)
    import aiohttp, botocore.httpsession, httpx

    assert type(httpx.__loader__) is type(httpx.__spec__.loader) is type(aiohttp.__loader__)
    for method in (aiohttp.ClientSession.post, botocore.httpsession.URLLib3Session.send):
        assert method.__wrapped__
    client = httpx.Client(transport=httpx.MockTransport(lambda request: sys.exit("It was sent.")))
    client.post("http://provider.test/v1/chat/completions", json={"model": "a", "messages": []})
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "BudgetExceededError" in ran.stderr.splitlines()[-1]


def test_a_tests_mock_of_a_whole_class_is_left_alone():
    with cost_warnings() as warned, mock.patch("httpx.Client"):
        LangChainCostHandler(**RATES)
    assert warned == []
