"""What the tables make of requests as the real clients send them, and whether the APIs agree."""

import json
from urllib.request import Request, urlopen

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool

from executionkit_integrations import Rates
from executionkit_integrations._pricing.price_list import PriceList
from executionkit_integrations._pricing.quote import Quote
from executionkit_integrations._providers import limits, stream_usage
from executionkit_integrations._providers.apis import find_api
from executionkit_integrations._providers.evidence import has_evidence
from executionkit_integrations._providers.options import Options
from executionkit_integrations._providers.tool_results import new_tool_results
from tests.loopback import Reply, runaway
from tests.loopback import langchain_models as models

WITH_TOOLS = ["openai_chat", "openai_responses", "anthropic", "gemini", "bedrock", "ollama"]
CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"


@tool
def look(query: str) -> str:
    """Look something up."""


def calling(*names):
    calls = [{"name": name, "args": {}, "id": f"call_{name}"} for name in names]
    return AIMessage("", tool_calls=calls)


def step(*names):
    return [calling(*names), *(ToolMessage("Done.", tool_call_id=f"call_{name}") for name in names)]


def post(provider, path, body):
    request = Request(provider.url + path, json.dumps(body).encode())
    with urlopen(request) as response:
        return response.read()


def limited(path, body, limit, host="localhost"):
    return limits.with_output_limit(find_api(path), host, path, body, limit)


@pytest.mark.parametrize("api", [*WITH_TOOLS, "azure", "bedrock_invoke"])
def test_a_real_clients_request_is_known_by_its_sdk_and_takes_a_limit(provider, api):
    provider.reply = Reply(output_tokens=100)
    getattr(models, api)(provider).invoke("Hi")
    [sent] = provider.requests
    path = sent.path.partition("?")[0]
    assert has_evidence("localhost", path, sent.headers, None)
    body = limited(path, sent, 40)
    for each in (body, limited(path, body, 20), limited(path, body, 60)):
        post(provider, sent.path, each)
    assert [call.output_tokens for call in provider.bill] == [100, 40, 20, 40]


@pytest.mark.parametrize(
    ("host", "path", "body", "is_a_models"),
    [
        ("fraud.example", "/model/fraud/invoke", {"model": "v2", "amount": 3}, False),
        ("shop.example", "/search/completions", {"prompt": "sho"}, False),
        ("shop.cloudapp.azure.com", "/images/generations", None, False),
        ("notopenai.com", "/v1/sessions", {}, False),
        ("localhost", "/v1/models/fraud:predict", {"instances": []}, False),
        ("adb-1.2.azuredatabricks.net", "/serving-endpoints/m/invocations", {}, True),
        ("localhost", CHAT, {"model": "llama", "messages": []}, True),
        ("api.openai.com", "/v1/audio/transcriptions", None, True),
        ("bedrock-runtime.us-east-1.amazonaws.com", "/model/m/invoke", {}, True),
        ("us-east5-aiplatform.googleapis.com", "/v1/projects/p/locations/l/tuningJobs", {}, True),
    ],
)
def test_a_path_alone_is_no_evidence(host, path, body, is_a_models):
    signature = "AWS4-HMAC-SHA256 Credential=key/20260101/us-east-1/execute-api/aws4_request"
    headers = {"user-agent": "python-httpx/1", "x-stainless-lang": "python"}
    assert has_evidence(host, path, headers | {"authorization": signature}, body) == is_a_models


@pytest.mark.parametrize(
    ("host", "path", "body", "added"),
    [
        ("api.openai.com", CHAT, {"model": "gpt-4o"}, {"max_completion_tokens": 9}),
        ("gateway", CHAT, {"model": "openai/o3"}, {"max_completion_tokens": 9}),
        ("gateway", "/openai/deployments/d/chat/completions", {}, {"max_completion_tokens": 9}),
        ("gateway", CHAT, {"model": "gpt-oss-20b"}, {"max_tokens": 9}),
        ("gateway", CHAT, {"max_tokens": 0}, {"max_tokens": 9}),
        ("", "/v1/responses", {}, {"max_output_tokens": 16}),
        ("", "/v2/chat", {}, {"max_tokens": 9}),
        ("", "/api/chat", {"options": {"num_predict": -1}}, {"options": {"num_predict": 9}}),
        (
            "",
            "/models/m:generateContent",
            {"generation_config": {"seed": 1}},
            {"generation_config": {"seed": 1, "maxOutputTokens": 9}},
        ),
        (
            "",
            MESSAGES,
            {"max_tokens": 5000, "thinking": {"budget_tokens": 1024}},
            {"max_tokens": 1025},
        ),
        ("", MESSAGES, {"max_tokens": 0}, {}),
        ("", "/v1/responses/compact", {"model": "gpt-5"}, {}),
        ("", "/v1/completions", {"model": "gpt-3.5-turbo-instruct"}, {"max_tokens": 9}),
    ],
)
def test_a_limit_is_set_as_its_provider_takes_it(host, path, body, added):
    assert limited(path, body, 9, host) == body | added
    assert (limits.lowest_limit(find_api(path), Options(body)) is None) == (not added)


def test_a_limit_that_is_zero_or_implied_is_known():
    assert limits.output_limit(find_api(MESSAGES), Options({"max_tokens": 0})) == 0
    completion = {"model": "gpt-3.5-turbo-instruct"}
    assert limited("/v1/completions", completion, 4096) == completion


def test_each_fallback_is_reserved_for_and_lowered():
    fallbacks = [{"model": "dear", "max_tokens": 8000}, {"model": "unlisted"}]
    body = {"model": "cheap", "max_tokens": 100, "fallbacks": fallbacks}
    assert limits.output_limit(find_api(MESSAGES), Options(body)) == 8000
    lowered = [{"model": "dear", "max_tokens": 500}, {"model": "unlisted"}]
    assert limited(MESSAGES, body, 500) == body | {"fallbacks": lowered}
    rates = {"cheap": Rates(input=0, output=1e-12), "dear": Rates(input=0, output=10e-12)}
    prices = PriceList(None, None, None, rates)
    quote = Quote(prices, "cheap", fallbacks=Options(body).fallback_models())
    assert quote.worst_case(0, 500) == 500 + 5000 + 500


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"cachedContent": "cachedContents/1"}, "cached_content"),
        (
            {"thread": {"type": "continue", "previous_message_id": "m"}},
            "thread.previous_message_id",
        ),
        ({"thread": {"type": "create"}, "previous_response_id": None, "prompt": "Hi"}, ""),
    ],
)
def test_input_that_the_provider_keeps_is_named(body, field):
    assert limits.kept_input(body) == field


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_asking_for_usage_adds_one_event_that_is_known(provider, path):
    body = {"model": "m", "messages": [], "prompt": "Hi", "stream": True}
    asking = stream_usage.with_stream_usage(find_api(path), "localhost", body)
    plain, with_usage = (post(provider, path, each).split(b"data: ") for each in (body, asking))
    [extra] = filter(stream_usage.is_usage_only, with_usage)
    assert (len(with_usage), json.loads(extra)["usage"]["completion_tokens"]) == (
        len(plain) + 1,
        10,
    )


@pytest.mark.parametrize(
    ("choice", "is_extra"),
    [
        ({"delta": {"content": None}}, True),
        ({"delta": {"content": "Hi"}}, False),
        ({"finish_reason": "stop"}, False),
    ],
)
def test_usage_beside_output_or_an_ending_is_no_extra_event(choice, is_extra):
    event = {"choices": [choice], "usage": {"prompt_tokens": 1}}
    assert stream_usage.is_usage_only(json.dumps(event).encode()) == is_extra


@pytest.mark.parametrize(
    ("host", "path", "fields"),
    [
        ("localhost", CHAT, {"stream": False}),
        ("localhost", CHAT, {"stream_options": {"include_usage": False}}),
        ("localhost", CHAT, {"data_sources": []}),
        ("api.mistral.ai", CHAT, {}),
        ("localhost", "/v1/responses", {}),
    ],
)
def test_usage_is_not_asked_for_without_need(host, path, fields):
    assert stream_usage.with_stream_usage(find_api(path), host, {"stream": True, **fields}) is None


def test_a_server_that_rejects_the_option_is_told_from_other_errors(provider):
    provider.rejects_stream_options = True
    provider.reply = Reply(status=400)
    for asks in (True, False):
        with pytest.raises(Exception, match="400") as caught:
            list(models.openai_chat(provider, stream_usage=asks).stream("Hi"))
        assert stream_usage.rejects_stream_usage(400, caught.value.response.content) == asks


@pytest.mark.parametrize("api", WITH_TOOLS)
def test_only_the_results_after_the_last_reply_are_new(provider, api):
    model = getattr(models, api)(provider).bind_tools([look])
    history = [HumanMessage("Hi"), *step("old"), *step("look", "add")]
    for messages in (history[:1], history, [*history, AIMessage("So."), HumanMessage("And?")]):
        model.invoke(messages)
    assert list(map(new_tool_results, provider.requests)) == [(), ("look", "add"), ()]


@pytest.mark.parametrize(
    ("api", "choice"),
    [
        ("openai_chat", "none"),
        ("openai_responses", "none"),
        ("anthropic", {"type": "none"}),
        ("gemini", "none"),
    ],
)
def test_a_model_that_may_not_call_its_tools_answers_in_text(provider, api, choice):
    provider.reply = runaway()
    reply = getattr(models, api)(provider).bind_tools([look], tool_choice=choice).invoke("Hi")
    [sent] = provider.requests
    assert (bool(reply.text), reply.tool_calls, sent.forbids_tools, len(sent.tools)) == (
        True,
        [],
        True,
        1,
    )


@pytest.mark.parametrize(
    "api", ["openai_chat", "openai_responses", "anthropic", "gemini", "bedrock"]
)
def test_a_tool_call_with_no_result_is_rejected(provider, api):
    model = getattr(models, api)(provider).bind_tools([look])
    with pytest.raises(Exception, match="have no results"):
        model.invoke([HumanMessage("Hi"), calling("look"), HumanMessage("Go on.")])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/model/m/converse", {"messages": [{"content": [{"toolResult": {"toolUseId": "1"}}]}]}),
        (MESSAGES, {"model": "m", "max_tokens": 1024, "thinking": {"budget_tokens": 1024}}),
    ],
    ids=["results with no tools", "no room beyond thinking"],
)
def test_a_last_answer_that_is_asked_for_wrongly_is_rejected(provider, path, body):
    with pytest.raises(OSError, match="400"):
        post(provider, path, body)
