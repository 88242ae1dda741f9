"""Whether a failed call is charged, by the errors that real clients raise."""

import asyncio
import socket
import threading
import warnings
from contextlib import contextmanager, suppress

import aiohttp
import executionkit.provider
import httpx2
import pytest
from executionkit import Provider

from executionkit_integrations import CostWarning
from executionkit_integrations.executionkit import MeteredProvider
from tests.loopback import Reply
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.wire.helpers import CHAT

pytestmark = pytest.mark.filterwarnings("ignore::executionkit_integrations.CostWarning")
both_frameworks = pytest.mark.parametrize("framework", [LangChain, LlamaIndex])
watched_or_not = pytest.mark.parametrize("watch", ["calls", "off"])

RATES = {"input_rate": 1e-6, "output_rate": 2e-6}
FAILURES = "Error code: 4|Connection|SSL"
FILTERED = {"error": {"code": "content_filter", "message": "The prompt was filtered."}}


@contextmanager
def server_that_says(answer):
    """The address of a server that sends these bytes to its one client, and hangs up."""

    def serve():
        with suppress(OSError), listener.accept()[0] as client:
            client.recv(65536)
            client.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def server_that_is_silent():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def failed(framework, model, **options):
    """The tracker after a call that fails."""
    with framework.handler(**RATES, **options) as handler, pytest.raises(Exception, match=FAILURES):
        run(framework, model, streamed=False)
    assert handler.tracker.reserved == 0
    return handler.tracker


@both_frameworks
@watched_or_not
@pytest.mark.parametrize(
    ("reply", "is_billed"),
    [
        (Reply(status=400, error=FILTERED), True),
        (Reply(status=408), True),
        (Reply(status=400), False),
    ],
    ids=["filtered", "408", "another 400"],
)
def test_azure_bills_some_errors(provider, framework, reply, is_billed, watch):
    provider.reply = reply
    tracker = failed(framework, framework.models.azure(provider), watch=watch)
    assert tracker.total_cost == tracker.estimated_part
    assert (tracker.total_cost > 0) == is_billed


@watched_or_not
def test_a_proxy_that_refuses_the_tunnel_costs_nothing(watch):
    refusal = b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n"
    with server_that_says(refusal) as proxy, server_that_is_silent() as target:
        client = httpx2.Client(proxy=f"http://{proxy}")
        model = LangChain.models.openai_chat(f"https://{target}", http_client=client)
        assert failed(LangChain, model, watch=watch).total_cost == 0


@both_frameworks
@watched_or_not
@pytest.mark.parametrize(
    "answer", [b"HTTP/1.1 400 Bad Request\r\n\r\n", b""], ids=["not TLS", "cut"]
)
def test_a_failed_handshake_on_bedrock_costs_nothing(framework, answer, watch):
    with server_that_says(answer) as address, warnings.catch_warnings():
        warnings.simplefilter("error", CostWarning)
        model = framework.models.bedrock(f"https://{address}")
        assert failed(framework, model, watch=watch).total_cost == 0


@watched_or_not
def test_a_timeout_while_async_gemini_connects_costs_nothing(watch):
    with server_that_is_silent() as address, LangChain.handler(**RATES, watch=watch) as handler:
        model = LangChain.models.gemini(f"https://{address}", timeout=0.2)
        with pytest.raises(TimeoutError):
            run(LangChain, model, streamed=False, awaited=True)
    assert (handler.tracker.total_cost, handler.tracker.reserved) == (0, 0)


@pytest.mark.parametrize(("scheme", "was_sent"), [("https", False), ("http", True)])
@pytest.mark.parametrize("limits", [{"total": 0.2}, {"connect": 0.2, "sock_read": 0.2}])
def test_aiohttps_timeouts_are_billed_once_the_request_is_sent(scheme, was_sent, limits):
    async def post(url):
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(**limits)) as session:
            await session.post(url, json=CHAT | {"max_tokens": 4000})

    handler = LangChain.handler(**RATES)
    with server_that_is_silent() as address, handler, pytest.raises(TimeoutError):
        asyncio.run(post(f"{scheme}://{address}/v1/chat/completions"))
    # Only a timeout is booked at the whole output limit.
    assert handler.tracker.usage.output_tokens == (4000 if was_sent else 0)
    assert (handler.tracker.total_cost > 0) == was_sent


def fail_over_urllib(monkeypatch, url, streamed):
    """The tracker after a call that ExecutionKit makes without httpx, and that fails."""
    monkeypatch.setattr(executionkit.provider, "_HTTPX_AVAILABLE", False)
    metered = MeteredProvider(
        Provider(base_url=f"{url}/v1", model="m", api_key="k", timeout=0.5), **RATES
    )
    messages = [{"role": "user", "content": "Hello there."}]

    async def call():
        if streamed:
            return [text async for text in metered.stream(messages)]
        return await metered.complete(messages)

    with pytest.raises(Exception, match=r"Transport failure|IncompleteRead"):
        asyncio.run(call())
    return metered.tracker


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_a_read_timeout_over_urllib_is_an_estimate(monkeypatch, streamed):
    with server_that_is_silent() as address:
        tracker = fail_over_urllib(monkeypatch, f"http://{address}", streamed)
    assert tracker.total_cost == tracker.estimated_part > 0


def test_a_cut_body_over_urllib_is_an_estimate(monkeypatch, provider):
    provider.reply = Reply(drop=True)
    tracker = fail_over_urllib(monkeypatch, provider, streamed=False)
    assert tracker.total_cost == tracker.estimated_part > 0


@pytest.mark.filterwarnings("error::executionkit_integrations.CostWarning")
@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_a_refused_connection_over_urllib_costs_nothing(monkeypatch, streamed):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert fail_over_urllib(monkeypatch, url, streamed).total_cost == 0
