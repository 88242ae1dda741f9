"""The tables of APIs, options and replies, for providers whose clients the tests do not run."""

import base64
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from executionkit_integrations import CallUsage, Rates
from executionkit_integrations._providers.apis import find_api
from executionkit_integrations._providers.estimate import Content
from executionkit_integrations._providers.models import is_same_model
from executionkit_integrations._providers.options import Options
from executionkit_integrations._providers.output import output_text
from executionkit_integrations._providers.replies import ReplyReader, read_reply
from executionkit_integrations.langchain import LangChainCostHandler

VERTEX = "/v1/projects/p/locations/l/publishers"
DATABRICKS = "/serving-endpoints/m/invocations"
DASHSCOPE = "/api/v1/services/aigc/text-generation/generation"
LONG = "x" * 50_000


@pytest.mark.parametrize(
    ("path", "body", "kind", "model"),
    [
        ("/openai/deployments/prod/chat/completions", {"messages": []}, "chat", "prod"),
        (f"{VERTEX}/anthropic/models/claude@1:streamRawPredict", {}, "chat", "claude@1"),
        (
            f"{VERTEX}/google/models/text-embedding-005:predict",
            {},
            "embedding",
            "text-embedding-005",
        ),
        (f"{VERTEX}/google/models/imagen-4:predict", {}, "image", "imagen-4"),
        ("/v1beta/models/gemini-embedding:batchEmbedContents", {}, "embedding", "gemini-embedding"),
        ("/model/meta.llama-v1%3A0/invoke", {}, "chat", "meta.llama-v1:0"),
        ("/model/amazon.titan-embed-text/invoke", {}, "embedding", "amazon.titan-embed-text"),
        ("/model/cohere.rerank-v3/invoke", {}, "rerank", "cohere.rerank-v3"),
        (
            "/hf-inference/models/a/b/pipeline/feature-extraction",
            {"inputs": ""},
            "embedding",
            "a/b",
        ),
        ("/v1/agents/completions", {"messages": []}, "chat", ""),
        ("/v2/rerank", {"model": "rerank-v3.5", "documents": []}, "rerank", "rerank-v3.5"),
        ("/v1/audio/speech", {"model": "tts-1"}, "speech", "tts-1"),
        ("/openai/deployments/prod/embeddings", {"model": "m", "input": ""}, "embedding", "prod"),
    ],
)
def test_a_path_gives_the_kind_and_the_model(path, body, kind, model):
    api = find_api(path)
    assert api.is_request(body)
    assert (api.kind_of(path, body), api.model(path, body)) == (kind, model)


@pytest.mark.parametrize(
    "path",
    [
        "/v1/messages/count_tokens",
        "/v1/responses/input_tokens",
        "/v1beta/models/gemini:countTokens",
        f"{VERTEX}/anthropic/models/count-tokens:rawPredict",
        "/model/claude/count-tokens",
        "/api/show",
        "/v1/files",
        "/v1/moderations",
        "/v1/containers/c/files",
        "/v1/batches/b/cancel",
        "/v1/messages/batches/b/cancel",
        "/v1/responses/r/cancel",
        "/v1/fine_tuning/jobs/j/pause",
        "/v1/sessions/s/archive",
        "/v1/projects/p/locations/l/tuningJobs/1:cancel",
        "/v1/projects/p/locations/l/endpoints/1:predict",
        "/model-invocation-job/j/stop",
    ],
)
def test_free_apis_are_not_listed(path):
    assert find_api(path) is None


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages/batches", {"requests": []}),
        ("/v1/sessions", {"agent": "a"}),
        (
            "/v1/sessions/s/events",
            {"events": [{"type": "user.interrupt"}, {"type": "user.message"}]},
        ),
        ("/v1/deployments/d/run", None),
        ("/v1/agents/sessions", {"agent_id": "a"}),
        ("/v1/agents/sessions/s/events", {"events": [{"type": "agent.session.input.message"}]}),
        ("/v1/containers", {"name": "c"}),
        ("/v1/threads/t/runs/r/submit_tool_outputs", {"tool_outputs": []}),
        ("/v1/fine_tuning/jobs", {"model": "m"}),
        ("/v1/videos", None),
        ("/v1/projects/p/locations/l/batchPredictionJobs", {}),
        ("/v1/projects/p/locations/l/tuningJobs", {}),
        (f"{VERTEX}/google/models/veo-3:predictLongRunning", {}),
        ("/model-customization-jobs", {}),
        (DATABRICKS, {"input": [{"role": "user", "content": "Hi"}]}),
    ],
)
def test_paid_apis_that_no_rate_fits_are_known(path, body):
    api = find_api(path)
    assert (api.kind_of(path, body), api.is_request(body)) == ("unpriced", True)


@pytest.mark.parametrize("event", ["user.interrupt", "agent.session.input.cancel"])
def test_stopping_a_hosted_agent_is_free(event):
    assert not find_api("/v1/sessions/s/events").is_request({"events": [{"type": event}]})


@pytest.mark.parametrize("path", ["/rooms/7/messages", "/v1/chat", "/api/chat", "/search/rerank"])
def test_another_services_request_is_not_a_models(path):
    assert not find_api(path).is_request({"messages": ["Hello"], "documents": []})


@pytest.mark.parametrize(
    ("given", "limit", "choices", "lowest"),
    [
        ({"parameters": {"max_new_tokens": 70}}, 70, 1, 1),
        ({"additional_kwargs": {"inferenceConfig": {"maxTokens": 70}}, "max_tokens": 5}, 70, 1, 1),
        ({"generationConfig": {"maxOutputTokens": "70", "candidateCount": 4}}, 70, 4, 1),
        ({"options": {"num_predict": -1}}, None, 1, 1),
        ({"prompt": ["a", "b", "c"], "n": 2}, None, 6, 1),
        ({"prompt": [11, 12, 13]}, None, 1, 1),
        (
            {"additionalModelRequestFields": {"reasoning_config": {"budget_tokens": 2000}}},
            None,
            1,
            2001,
        ),
        ({"extra_body": {"reasoning": {"max_tokens": 2000}}}, None, 1, 2001),
    ],
)
def test_options_are_found_under_any_spelling(given, limit, choices, lowest):
    options = Options(given)
    found = options.output_limit(), options.choices(), options.lowest_limit()
    assert found == (limit, choices, lowest)


@pytest.mark.parametrize(
    "body",
    [
        {"generationConfig": {"responseSchema": {"description": LONG}}},
        {"a_field_of_next_year": {"notes": [LONG]}},
        {"contents": [{"parts": [{"functionCall": {"args": {"type": "file", "id": LONG}}}]}]},
        {"messages": [{"content": [{"document": {"source": {"text": LONG}}}]}]},
        {"input": [list(range(25_000))] * 2},
        {"query": LONG[:500], "documents": ["a"] * 100},
    ],
    ids=["schema", "unknown field", "arguments", "text document", "token ids", "reranker"],
)
def test_all_of_a_body_that_is_billed_is_sized(body):
    content = Content()
    Options(body).add_all_input(content)
    assert 50_000 <= content.most_tokens() < 50_200


@pytest.mark.parametrize(
    "message",
    [{"parts": [{"inlineData": {"data": LONG}}]}, {"content": "", "images": [LONG]}],
)
def test_media_is_not_sized_by_its_length(message):
    content = Content()
    Options({"messages": [message]}).add_all_input(content)
    assert 10_000 <= content.most_tokens() < 21_000


@pytest.mark.parametrize(
    ("asked", "served", "is_same"),
    [
        ("claude-3-5-sonnet-latest", "claude-3-5-sonnet-20241022", True),
        ("us.anthropic.claude-opus-4-5-20251101-v1:0", "claude-opus-4-5-20251101", True),
        ("anthropic/claude-sonnet-4.5", "anthropic/claude-4.5-sonnet-20250929", True),
        ("models/gemini-2.0-flash", "gemini-2.0-flash-001", True),
        ("llama3.2", "llama3.2:latest", True),
        ("llama3.2:1b", "llama3.2:70b", False),
        ("gpt-4o", "gpt-4o-mini-2024-07-18", False),
        ("gpt-4.5", "gpt-5.4", False),
    ],
)
def test_a_model_is_known_under_its_other_names(asked, served, is_same):
    assert is_same_model(asked, served) == is_same


@pytest.mark.parametrize(
    ("kind", "body", "usage"),
    [
        ("embedding", {"inputTextTokenCount": 7}, CallUsage(embedding_tokens=7)),
        ("embedding", {"prompt_eval_count": 7}, CallUsage(embedding_tokens=7)),
        (
            "embedding",
            {"predictions": [{"embeddings": {"statistics": {"token_count": 7}}}] * 2},
            CallUsage(embedding_tokens=14),
        ),
        ("rerank", {"usage": {"total_tokens": 7}}, CallUsage(embedding_tokens=7)),
        ("rerank", {"meta": {"billed_units": {"search_units": 2}}}, CallUsage(searches=2)),
    ],
)
def test_embeddings_and_rerankers_are_read(kind, body, usage):
    reply = ReplyReader(kind=kind).read_whole(body)
    assert (reply.usage, reply.doubt, reply.unknown_fields) == (usage, "", ())


def tracker_after(path, body, response):
    """After one direct request to the model "m", whose input costs 1e-4 and output 1e-3."""
    handler = LangChainCostHandler(rates={"m": Rates(input=1e-4, output=1e-3, cache_read=0)})
    with handler, httpx.Client(transport=httpx.MockTransport(lambda _: response)) as client:
        headers = {"user-agent": "databricks-sdk-py/1"} if path == DATABRICKS else {}
        client.post(f"http://127.0.0.1{path}", json=body, headers=headers)
    return handler.tracker


PROMPT_OF_7 = {"usage": {"prompt_tokens": 7, "total_tokens": 7}}
TOTAL_OF_7 = {"usage": {"total_tokens": 7}}
RANKING = {"model": "m", "query": {"text": "a"}, "passages": [{"text": "b"}]}
DIRECT = {
    "Pinecone": ("/embed", {"model": "m", "inputs": [{"text": "a"}]}, TOTAL_OF_7),
    "Nomic": ("/v1/embedding/text", {"model": "m", "texts": ["a"]}, PROMPT_OF_7),
    "DashScope embeddings": (
        "/api/v1/services/embeddings/text-embedding/text-embedding",
        {"model": "m", "input": {"texts": ["a"]}},
        TOTAL_OF_7,
    ),
    "DashScope chat": (
        DASHSCOPE,
        {"model": "m", "input": {"prompt": "a"}},
        {"usage": {"input_tokens": 9, "prompt_tokens_details": {"cached_tokens": 2}}},
    ),
    "watsonx embeddings": (
        "/ml/v1/text/embeddings",
        {"model_id": "m", "inputs": ["a"]},
        {"input_token_count": 7},
    ),
    "watsonx chat": (
        "/ml/v1/text/chat",
        {"model_id": "m", "messages": []},
        {"model_version": "3.3.0", "model_id": "m", **PROMPT_OF_7},
    ),
    "Databricks chat": (DATABRICKS, {"messages": []}, PROMPT_OF_7),
    "Databricks embeddings": (DATABRICKS, {"input": ["a"]}, PROMPT_OF_7),
    "NVIDIA's own ranking": ("/v1/retrieval/nvidia/m/reranking", RANKING, PROMPT_OF_7),
    "NVIDIA's ranking server": ("/v1/ranking", RANKING, PROMPT_OF_7),
}


@pytest.mark.parametrize("api", DIRECT)
def test_a_direct_request_is_charged(api):
    path, body, reply = DIRECT[api]
    tracker = tracker_after(path, body, httpx.Response(200, json=reply))
    assert (tracker.total_cost, tracker.estimated_part) == (0.0007, 0)


def test_a_users_own_model_at_databricks_passes_untouched():
    tracker = tracker_after(DATABRICKS, {"dataframe_records": [{}]}, httpx.Response(200, json={}))
    assert not list(tracker.calls())


@pytest.mark.filterwarnings("ignore:.*ended before its last count")
@pytest.mark.parametrize("has_choices", [False, True])
@pytest.mark.parametrize(("ending", "estimated"), [("stop", 0), ("null", 0.0037)])
def test_dashscopes_stream_is_exact_once_it_has_finished(has_choices, ending, estimated):
    events = ""
    for tokens, reason in enumerate(["null", "null", ending], 1):
        output = {"text": "word " * tokens, "finish_reason": reason}  # It repeats all the text.
        usage = {"input_tokens": 7, "output_tokens": tokens}
        event = {"output": {"choices": [output]} if has_choices else output, "usage": usage}
        events += f":HTTP_STATUS/200\ndata:{json.dumps(event | {'request_id': '1'})}\n\n"
    response = httpx.Response(200, text=events, headers={"content-type": "text/event-stream"})
    tracker = tracker_after(DASHSCOPE, {"model": "m", "input": {"prompt": "a"}}, response)
    assert (tracker.total_cost, tracker.estimated_part) == (0.0037, estimated)


def test_bedrocks_invoke_model_is_read_from_its_headers_or_its_last_event():
    headers = {"X-Amzn-Bedrock-Input-Token-Count": "9", "X-Amzn-Bedrock-Output-Token-Count": "4"}
    reader = ReplyReader()
    reader.note_headers(headers)
    assert reader.read_whole({"generation": "Hi"}).usage == CallUsage(9, 4)
    metrics = {"inputTokenCount": 9, "outputTokenCount": 4, "invocationLatency": 80}
    event = json.dumps({"generation": "Hi", "amazon-bedrock-invocationMetrics": metrics})
    wrapped = {"bytes": base64.b64encode(event.encode()).decode()}
    reply = read_reply(wrapped)
    assert (reply.usage, reply.unknown_fields, output_text(wrapped)) == (CallUsage(9, 4), (), "Hi")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"output": [{"type": "file_search_call"}]}, "file_search_call"),
        ({"tool_usage": {"sandbox": {"minutes": 2}}}, "tool_usage.sandbox.minutes"),
        ({"trace": {"guardrail": {"actionReason": "No action."}}}, "trace.guardrail"),
    ],
)
def test_a_fee_outside_the_usage_is_named(fields, name):
    reply = read_reply({"usage": {"input_tokens": 5, "output_tokens": 5}, **fields})
    assert reply.unknown_fields == (name,)


def test_a_streams_counts_are_running_until_its_last():
    reader = ReplyReader()
    opening = {"input_tokens": 9, "cache_read_input_tokens": 90, "output_tokens": 1}
    reader.feed({"type": "message_start", "message": {"id": "m1", "usage": opening}})
    assert reader.reply().is_running
    reader.feed({"type": "message_delta", "usage": {"input_tokens": 0, "output_tokens": 30}})
    reply = reader.reply()
    assert (reply.usage, reply.id, reply.is_running) == (CallUsage(99, 30, 90), "m1", False)


def test_a_declined_attempt_with_no_output_is_billed_in_some_categories():
    def total_after(category):
        attempts = [
            {"type": "message", "model": "big-20260101", "input_tokens": 500, "output_tokens": 0},
            {"type": "fallback_message", "model": "small", "input_tokens": 400, "output_tokens": 9},
        ]
        block = {"type": "fallback", "from": {"model": "big"}, "trigger": {"category": category}}
        usage = {"input_tokens": 400, "output_tokens": 9, "iterations": attempts}
        return read_reply({"content": [block], "usage": usage}).total_usage.input_tokens

    assert (total_after("cyber"), total_after("bio")) == (400, 900)


def test_a_stream_is_priced_as_the_model_that_took_it_over():
    reader = ReplyReader()
    reader.feed(
        {"type": "message_start", "message": {"model": "big", "usage": {"input_tokens": 9}}}
    )
    answer = {"type": "fallback_message", "model": "small", "input_tokens": 8, "output_tokens": 5}
    reader.feed({"type": "message_delta", "usage": {"output_tokens": 5, "iterations": [answer]}})
    assert reader.reply().model == "small"


def test_the_users_own_labels_are_not_the_providers_word():
    labels = {"model": "free", "service_tier": "flex", "usage": "testing"}
    reply = read_reply({"model": "big", "metadata": labels, "usage": {"input_tokens": 9}})
    assert (reply.model, reply.usage) == ("big", CallUsage(9))


def is_parsed_mid_stream(event):
    reader = ReplyReader()
    reader.feed({"choices": [{"delta": {"content": "Hi"}}]})
    return reader.wants(json.dumps(event).encode())


def test_a_chunk_of_text_need_not_be_parsed():
    choice = {"delta": {"content": 'Say "usage": {'}, "finish_reason": None}
    assert not is_parsed_mid_stream({"choices": [choice], "usage": None})
    assert is_parsed_mid_stream({"choices": [], "usage": {"prompt_tokens": 1}})


@pytest.mark.parametrize("name", ["usage", "token_usage", "usage_metadata", "usageMetadata"])
def test_an_event_is_parsed_under_any_name_for_its_usage(name):
    event = {name: {"prompt_tokens": 7}}
    assert read_reply(event).usage == CallUsage(7)
    assert is_parsed_mid_stream(event)


NAMES = ["usage", "prompt_tokens", "input_tokens", "iterations", "choices", "message", "type"]
NAMES += ["output", "tool_usage", "bytes", "cost", "model", "status", "content", "meta", "object"]
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=12,
)


@given(JUNK)
def test_no_reply_breaks_the_reader(body):
    usage = read_reply(body).total_usage
    assert usage is None or min(usage[:6]) >= 0
    assert isinstance(output_text(body), str)
