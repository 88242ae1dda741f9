"""The loopback provider's own rules, which the other tests rely on."""

import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, IncompleteRead

import pytest

from tests.loopback import Bill, BilledCall, Provider, Reply


def send(provider, path="/v1/chat/completions", **body):
    connection = HTTPConnection(provider.url.removeprefix("http://"))
    connection.request("POST", path, json.dumps({"model": "gpt-4o", **body}))
    return connection


def call(provider, **body):
    with send(provider, **body).getresponse() as response:
        return response.read().decode()


def test_the_cost_is_exact_and_charges_each_token_once():
    counts = {"cache_read_tokens": 1, "cache_write_5m_tokens": 2, "cache_write_1h_tokens": 3}
    bill = Bill([BilledCall(api="any", model="m", input_tokens=10, output_tokens=5, **counts)])
    rates = {"cache_read": 10, "cache_write": 100, "cache_write_1h": 1000, "output": 10_000}
    assert bill.cost(input=1, **rates) == 53214
    assert bill.cost(input=0, output=0, cache_write_1h=0.1) == 0.3
    with pytest.raises(TypeError, match="output="):
        bill.cost(input=1)


def test_each_choice_is_cut_at_the_output_limit(provider):
    choices = json.loads(call(provider, max_tokens=3, n=2))["choices"]
    endings = [(choice["message"]["content"], choice["finish_reason"]) for choice in choices]
    assert endings == [("The quick brown", "length")] * 2
    assert provider.bill.output_tokens == 6


def test_responses_rejects_a_small_limit(provider):
    assert ">= 16" in call(provider, path="/v1/responses", max_output_tokens=15)
    assert (len(provider.requests), provider.bill) == (1, [])


@pytest.mark.parametrize(
    ("usage", "asked", "times"),
    [("once", False, 0), ("once", True, 1), ("never", True, 0), ("every_chunk", False, 12)],
)
def test_a_stream_carries_usage_as_told(provider, usage, asked, times):
    provider.reply = Reply(usage=usage)
    body = call(provider, stream=True, stream_options={"include_usage": asked})
    assert body.count('"usage"') == times
    assert provider.bill.output_tokens == 10


@pytest.mark.parametrize(("stream", "after_chunks", "billed"), [(True, 3, 3), (False, None, 10)])
def test_a_client_that_leaves_stops_only_the_bill_of_a_stream(
    provider, stream, after_chunks, billed
):
    provider.hold(after_chunks=after_chunks)
    connection = send(provider, stream=stream)
    provider.wait_for_held(1)
    connection.close()
    provider.wait_idle()
    assert provider.bill.output_tokens == billed


@pytest.mark.parametrize(("stream", "billed"), [(True, 5), (False, 10)])
def test_a_dropped_reply_is_billed(provider, stream, billed):
    provider.reply = Reply(drop=True)
    with pytest.raises(IncompleteRead):
        call(provider, stream=stream)
    assert provider.bill.output_tokens == billed


def test_held_replies_go_in_order_of_release(provider):
    with ThreadPoolExecutor(2) as pool, provider.hold():
        first = pool.submit(call, provider, model="first")
        provider.wait_for_held(1)
        pool.submit(call, provider, model="second")
        provider.wait_for_held(2)
        provider.release(1)
        first.result()
        assert [billed.model for billed in provider.bill] == ["first"]
    assert len(provider.bill) == 2


@pytest.mark.matrix
def test_a_thousand_clients_are_served_at_once(provider):
    with provider.hold():
        connections = [send(provider) for _ in range(1000)]
        provider.wait_for_requests(1000)
    for connection in connections:
        connection.getresponse().read()
    assert provider.peak_in_flight == len(provider.bill) == 1000


def test_a_script_comes_before_a_replayed_body(provider):
    provider.replay("recorded", "text/plain", input_tokens=4)
    provider.script(Reply("scripted", input_tokens=3))
    assert "scripted" in call(provider)
    assert call(provider, stream=True) == "recorded"
    assert provider.bill.input_tokens == 7


def test_a_fault_in_a_reply_function_fails_the_test():
    def use_faulty_provider():
        with Provider() as provider:
            provider.reply = lambda request: request["missing"]
            call(provider)

    with pytest.raises(KeyError, match="missing"):
        use_faulty_provider()
