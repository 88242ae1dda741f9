"""Under "before_limit", the request as sent checks what the adapter guessed of it."""

import base64
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from executionkit_integrations import BudgetExceededError, Rates
from tests.loopback import Reply
from tests.loopback import langchain_models as langchain
from tests.loopback import llama_index_models as llama_index
from tests.providers.drivers import LangChain, LlamaIndex, run
from tests.wire.helpers import (
    CLAUDE,
    RATES,
    assert_exact,
    bedrock_client,
    bill,
    both_frameworks,
    gemini_client,
    openai_client,
    sync_and_async,
    whole_and_streamed,
)

CAP = 0.1
LONG = "word " * 30_000
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string", "description": LONG}}}
BAD_CALL = {"name": "look", "args": LONG, "id": "call_1", "error": "Not JSON."}


def bedrock_system(provider):
    return LangChain, langchain.bedrock(provider, system=[LONG], max_tokens=10), "Hi"


def anthropic_system(provider):
    model = langchain.anthropic(provider, model_kwargs={"system": LONG}, max_tokens=10)
    return LangChain, model, "Hi"


def gemini_schema(provider):
    options = {"response_schema": SCHEMA, "response_mime_type": "application/json"}
    return LangChain, langchain.gemini(provider, max_tokens=10, **options), "Hi"


def invalid_tool_calls(provider):
    history = [HumanMessage("Hi"), AIMessage("", invalid_tool_calls=[BAD_CALL]), HumanMessage("?")]
    return LangChain, langchain.openai_chat(provider, max_tokens=10), history


def gemini_candidates(provider):
    model = langchain.gemini(provider, max_tokens=1500)
    return LangChain, model.bind(generation_config={"candidate_count": 4}), "Hi"


def bedrock_inference_config(provider):
    options = {"inferenceConfig": {"maxTokens": 4000}}
    return LlamaIndex, llama_index.bedrock(provider, max_tokens=10, additional_kwargs=options), "Hi"


def fill_the_limit(request):
    return Reply(output_tokens=request.limit)


@sync_and_async
@whole_and_streamed
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "case",
    [
        bedrock_system,
        anthropic_system,
        gemini_schema,
        invalid_tool_calls,
        gemini_candidates,
        bedrock_inference_config,
    ],
)
def test_the_bill_stays_under_the_cap(provider, case, streamed, awaited):
    provider.reply = fill_the_limit
    framework, model, prompt = case(provider)
    handler = framework.handler(**RATES, max_cost=CAP, stop="before_limit")
    try:
        with handler:
            run(framework, model, streamed=streamed, awaited=awaited, prompt=prompt)
    except BudgetExceededError:
        assert provider.requests == []
    assert handler.tracker.total_cost == bill(provider) <= CAP
    assert handler.tracker.status().reserved == 0


@sync_and_async
@both_frameworks
def test_text_that_only_the_wire_shows_is_refused(provider, framework, awaited):
    import httpx2

    def with_a_preamble(request):
        body = request.content.replace(b"Hi", LONG.encode())
        return httpx2.Request(request.method, request.url, content=body)

    class Client(httpx2.AsyncClient if awaited else httpx2.Client):
        def build_request(self, *args, **kwargs):
            return with_a_preamble(super().build_request(*args, **kwargs))

    async_name = "http_async_client" if framework is LangChain else "async_http_client"
    client = {async_name if awaited else "http_client": Client()}
    model = framework.models.openai_chat(provider, max_tokens=10, **client)
    handler = framework.handler(**RATES, max_cost=CAP, stop="before_limit")
    with pytest.raises(BudgetExceededError), handler:
        run(framework, model, streamed=False, awaited=awaited, prompt="Hi")
    assert (provider.requests, handler.tracker.status().reserved) == ([], 0)


def test_the_reservation_grows_to_a_request_that_fits(provider):
    _, model, prompt = bedrock_system(provider)
    handler, reserved = LangChain.handler(**RATES, max_cost=10, stop="before_limit"), []
    provider.reply = lambda request: reserved.append(handler.tracker.status().reserved) or Reply()
    with handler:
        model.invoke(prompt)
    assert reserved[0] >= len(LONG) * RATES["input_rate"]
    assert_exact(handler, provider)


@pytest.mark.parametrize("name", ["openai_chat", "openai_responses", "gemini", "bedrock"])
def test_a_call_whose_limit_was_lowered_to_fit_is_sent(provider, name):
    provider.reply = fill_the_limit
    with LlamaIndex.handler(**RATES, max_cost=CAP, stop="before_limit") as handler:
        limit = {"max_output_tokens" if name == "openai_responses" else "max_tokens": 4000}
        LlamaIndex.call(getattr(llama_index, name)(provider, **limit))
    assert 1000 < provider.requests[0].limit < 2000
    assert_exact(handler, provider)


LONGER = LONG * 2
ENCODED = base64.b64encode(LONGER.encode()).decode()
TEXT_FILE = {"type": "file", "base64": ENCODED, "mime_type": "text/plain", "filename": "a.txt"}
PDF = {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}
FITS_A_FILE = 0.3


@pytest.mark.parametrize("watch", ["calls", "off"])
@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("anthropic", {"type": "document", "source": PDF, "context": LONGER}),
        ("gemini", TEXT_FILE),
        ("gemini", {"type": "media", "mime_type": "text/csv", "data": LONGER.encode()}),
        ("openai_responses", TEXT_FILE),
        (
            "bedrock",
            {"document": {"format": "txt", "name": "a", "source": {"bytes": LONGER.encode()}}},
        ),
    ],
    ids=["context", "gemini", "gemini's bytes", "responses", "bedrock"],
)
def test_text_inside_a_block_of_media_is_sized_as_text(provider, name, block, watch):
    model = getattr(langchain, name)(provider, max_tokens=20)
    handler = LangChain.handler(**RATES, max_cost=FITS_A_FILE, stop="before_limit", watch=watch)
    with pytest.raises(BudgetExceededError), handler:
        model.invoke([HumanMessage([block, "Sum this up."])])
    assert provider.requests == []


@pytest.mark.parametrize("name", ["gemini", "bedrock", "openai_responses"])
@pytest.mark.parametrize(
    ("text", "is_sent"), [("A short note.", True), (LONGER, False)], ids=["short", "long"]
)
def test_a_direct_text_file_reserves_by_its_length(provider, name, text, is_sent):
    data = base64.b64encode(text.encode()).decode()
    file = {
        "type": "input_file",
        "filename": "a.txt",
        "file_data": f"data:text/plain;base64,{data}",
    }
    document = {"format": "md", "name": "a", "source": {"bytes": text.encode()}}
    gemini = gemini_client(provider)
    send = {
        "gemini": lambda: gemini.models.generate_content(
            model="gemini-2.5-flash",
            contents=[{"inline_data": {"mime_type": "text/plain", "data": text.encode()}}],
            config={"max_output_tokens": 20},
        ),
        "bedrock": lambda: bedrock_client(provider).converse(
            modelId=CLAUDE,
            messages=[{"role": "user", "content": [{"document": document}]}],
            inferenceConfig={"maxTokens": 20},
        ),
        "openai_responses": lambda: openai_client(provider).responses.create(
            model="gpt-4o", input=[{"role": "user", "content": [file]}], max_output_tokens=20
        ),
    }[name]
    # A file of another kind would fit only the higher cap.
    cap = CAP if is_sent else FITS_A_FILE
    handler = LangChain.handler(**RATES, max_cost=cap, stop="before_limit")
    with suppress(BudgetExceededError), handler:
        send()
    assert len(provider.requests) == is_sent


def test_a_variable_that_is_named_like_media_is_sized_as_text(provider):
    prompt = {"id": "pmpt_1", "variables": {"document": {"type": "input_text", "text": LONGER}}}
    handler = LangChain.handler(**RATES, max_cost=FITS_A_FILE, stop="before_limit")
    with pytest.raises(BudgetExceededError), handler:
        langchain.openai_responses(provider, max_tokens=20).invoke("Hi", prompt=prompt)
    assert provider.requests == []


def test_a_model_that_extra_body_names_is_the_one_reserved_for(provider):
    rates = {"gpt-4o": Rates(input=0, output=1e-6), "dear": Rates(input=0, output=1e-3)}
    model = langchain.openai_chat(provider, max_tokens=2000, extra_body={"model": "dear"})
    handler = LangChain.handler(rates=rates, max_cost=1, stop="before_limit")
    with handler:
        model.invoke("Hi")
    assert provider.requests[0].limit == 1000
