"""Which requests are counted, refused or left alone."""

import json
import sys
import types
from contextlib import closing, suppress

import httpx
import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import CallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from llama_index.core import MockEmbedding

from executionkit_integrations import (
    BudgetError,
    BudgetExceededError,
    CostTracker,
    CostWarning,
    Rates,
    UnknownModelError,
)
from tests.core.clients import RATES, LangChain, LlamaIndex, billed, frameworks
from tests.loopback import Reply, langchain_models, llama_index_models
from tests.loopback.server import Server
from tests.wire.helpers import (
    CHAT,
    CLAUDE,
    MESSAGES,
    anthropic_client,
    cost_warnings,
    openai_client,
)

FILE = ("talk.mp3", b"sound")
NEED_A_RATE = {
    "LlamaIndex": lambda url: llama_index_models.openai_embeddings(url).get_text_embedding("Hi"),
    "LangChain": lambda url: langchain_models.openai_embeddings(url).embed_query("Hi"),
    "image": lambda url: openai_client(url).images.generate(model="gpt-image-1", prompt="A fox."),
    "speech": lambda url: openai_client(url).audio.speech.create(
        model="tts-1", input="Hi", voice="ash"
    ),
    "transcript": lambda url: openai_client(url).audio.transcriptions.create(
        model="whisper-1", file=FILE
    ),
}
UNPRICED = {
    "batch": lambda client: client.batches.create(
        input_file_id="file", endpoint="/v1/chat/completions", completion_window="24h"
    ),
    "container": lambda client: client.containers.create(name="box"),
    "tuning": lambda client: client.fine_tuning.jobs.create(model="gpt-4o", training_file="file"),
}


@frameworks
@pytest.mark.parametrize("send", NEED_A_RATE)
def test_under_a_cap_nothing_is_sent_without_a_rate(provider, framework, send):
    with pytest.raises(UnknownModelError, match="Add "), framework.Handler(**RATES, max_cost=1):
        NEED_A_RATE[send](provider)
    assert provider.requests == []


@pytest.mark.parametrize("options", [{}, {"max_cost": 1, "stop": "never"}])
@pytest.mark.parametrize("send", NEED_A_RATE)
def test_with_no_cap_it_is_sent_with_a_warning(provider, send, options):
    with pytest.warns(CostWarning, match="rate"), LlamaIndex.Handler(**RATES, **options):
        NEED_A_RATE[send](provider)
    assert len(provider.requests) == 1


def test_a_local_embedding_model_needs_no_rate():
    with LlamaIndex.Handler(**RATES, max_cost=1):
        assert MockEmbedding(embed_dim=2).get_text_embedding_batch(["a", "b"]) == [[0.5, 0.5]] * 2


def test_images_are_priced_by_their_counts_and_capped(provider):
    provider.reply = Reply(input_tokens=100, output_tokens=8000)
    rates = {"gpt-image-1": Rates.per_million(input=5, output=40)}
    handler = LangChain.Handler(rates=rates, max_cost=0.5)
    for _ in range(10):
        with suppress(BudgetExceededError), handler:
            NEED_A_RATE["image"](provider)
    assert handler.tracker.total_cost == provider.cost(input=5e-6, output=40e-6) == 0.641
    assert handler.tracker.estimated_part == 0


@pytest.mark.parametrize(("send", "model"), [("speech", "tts-1"), ("transcript", "whisper-1")])
def test_audio_with_no_counts_goes_by_its_rate_for_a_request(provider, send, model):
    provider.reply = Reply(usage="never")
    rates = {model: Rates(input=0, output=0, per_request=0.3)}
    handler = LangChain.Handler(rates=rates, max_cost=0.5, stop="next_call")
    with pytest.raises(BudgetExceededError), handler:  # noqa: PT012
        for _ in range(3):
            NEED_A_RATE[send](provider)
    assert handler.tracker.total_cost == handler.tracker.estimated_part == 0.6


@pytest.mark.parametrize("send", UNPRICED)
def test_what_cannot_be_priced_warns_once_and_is_refused_on_a_spent_budget(provider, send):
    client, handler = openai_client(provider), LangChain.Handler(**RATES, max_cost=1)
    with cost_warnings() as warned, handler:
        UNPRICED[send](client)
        UNPRICED[send](client)
    handler.max_cost = 0
    with pytest.raises(BudgetExceededError), handler:
        UNPRICED[send](client)
    assert (len(warned), len(provider.requests)) == (1, 2)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/model/fraud/invoke", {"amount": 12}),
        ("/search/completions", {"prompt": "fo"}),
        ("/images/generations", {"size": "large"}),
        ("/batches", {"requests": [1, 2]}),
        ("/embeddings", {"input": "A fox."}),
    ],
)
def test_the_users_own_service_is_left_alone_whatever_its_path(path, body):
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json={})))
    with LangChain.Handler(**RATES, max_cost=0):
        assert client.post(f"http://shop.test{path}", json=body).json() == {}


@pytest.mark.parametrize(
    "pick",
    [
        lambda company: company.child(None, max_cost=2, per="day"),
        lambda company: company.child(None, max_cost=2).child("drafts"),
        lambda company: company.child(None).child("drafts", max_cost=2),
        lambda company: CostTracker(name="ann", max_cost=2),
    ],
)
def test_a_budget_function_whose_cap_would_start_afresh_is_refused(provider, pick):
    company = CostTracker(name="acme")
    with (
        pytest.raises(BudgetError, match="id is not None"),
        LangChain.Handler(lambda _: pick(company), **RATES),
    ):
        LangChain(provider).ask()
    assert provider.requests == []


def test_a_budget_function_may_give_an_unnamed_budget_that_the_user_keeps(provider):
    run = CostTracker(name="acme").child(max_cost=2)
    with LangChain.Handler(lambda _: run.child(), **RATES):
        LangChain(provider).ask()
    assert run.total_cost == billed(provider)


def test_a_block_raises_what_a_run_that_was_opened_by_hand_swallowed(provider):
    with pytest.raises(BudgetExceededError), LangChain.Handler(**RATES, max_cost=0):  # noqa: PT012
        run = CallbackManager.configure().on_chain_start({"name": "evaluation"}, {})
        with suppress(Exception):
            openai_client(provider).chat.completions.create(**CHAT)
        run.on_chain_end({})


def test_the_key_of_a_bedrock_id_wins_over_that_of_its_base_model(provider):
    rates = {
        f"us.{CLAUDE}": Rates(input=0, output=0.001),
        "claude-sonnet-*": Rates(input=0, output=0.002),
    }
    model = langchain_models.bedrock_invoke(
        provider, model=f"us.{CLAUDE}", base_model="claude-sonnet-4-5"
    )
    with LangChain.Handler(rates=rates) as handler:
        model.invoke("Hi")
    assert handler.tracker.total_cost == billed(provider)


@pytest.mark.parametrize(("is_hit", "total"), [(True, 0), (None, 0.02)])
def test_only_a_marked_hit_in_litellms_cache_is_free(monkeypatch, is_hit, total):
    """The mark is where LiteLLM 1.114 puts it, and ChatLiteLLM drops it as this class does."""
    litellm = types.ModuleType("litellm")
    response = types.SimpleNamespace(_hidden_params={"cache_hit": is_hit})
    litellm.completion = litellm.acompletion = lambda **options: response
    monkeypatch.setitem(sys.modules, "litellm", litellm)

    class Chat(BaseChatModel):
        _llm_type = "litellm"

        def _generate(self, messages, stop=None, run_manager=None):
            litellm.completion(messages=messages)
            usage = {"input_tokens": 5, "output_tokens": 20, "total_tokens": 25}
            return ChatResult(
                generations=[ChatGeneration(message=AIMessage("Hi", usage_metadata=usage))]
            )

    with LangChain.Handler(**RATES) as handler:
        Chat().invoke("Hi")
    assert handler.tracker.total_cost == total


class TestBeforeLimit:
    @pytest.fixture
    def handler(self):
        return LangChain.Handler(
            input_rate=1e-5, output_rate=1e-4, max_cost=0.5, stop="before_limit"
        )

    def test_a_fallbacks_limit_is_reserved_for(self, provider, handler):
        fallbacks = [{"model": "claude-opus-4-5", "max_tokens": 40_000}]
        with handler:
            anthropic_client(provider).messages.create(
                model="claude-sonnet-4-5",
                messages=MESSAGES,
                max_tokens=100,
                extra_body={"fallbacks": fallbacks},
            )
        [sent] = provider.requests
        assert sent["max_tokens"] == 100
        assert (sent["max_tokens"] + sent["fallbacks"][0]["max_tokens"]) * 1e-4 < 0.5

    def test_history_that_the_provider_keeps_is_reserved_for_or_refused(self, provider, handler):
        provider.reply = Reply(input_tokens=20_000, output_tokens=10)
        ask = {"model": "gpt-4o", "input": "And then?", "max_output_tokens": 16}
        create = openai_client(provider).responses.create
        with handler:
            with pytest.raises(BudgetExceededError, match="previous_response_id"):
                create(**ask, previous_response_id="resp_of_another_process")
            second = create(**ask, previous_response_id=create(**ask).id)
            with pytest.raises(BudgetExceededError, match=r"could cost 0\.2"):
                create(**ask, previous_response_id=second.id)
        assert handler.tracker.total_cost == 0.402

    def test_a_request_that_only_warms_the_cache_is_sent_as_it_is(self, provider, handler):
        with handler:
            anthropic_client(provider).messages.create(
                model="claude-sonnet-4-5", messages=MESSAGES, max_tokens=0
            )
            langchain_models.anthropic(provider, max_tokens=0).invoke("Hi")
        assert [request["max_tokens"] for request in provider.requests] == [0, 0]

    def test_a_compaction_is_sent_as_it_is(self, provider, handler):
        with handler:
            openai_client(provider).responses.compact(model="gpt-4o", input="A long talk.")
        assert "max_output_tokens" not in provider.requests[0]
        assert handler.tracker.total_cost == provider.cost(input=1e-5, output=1e-4)


def test_a_routers_classifier_is_counted_and_capped(provider):
    from langchain.agents.middleware.model_router import ModelChoice, ModelRouterMiddleware
    from langchain_openai.decisions import OpenAIClassifier

    odds = [{"value": name, "probability": 0.5} for name in ("small", "large")]
    answer = {"name": "model_route", "type": "choice", "choice": "small", "confidence": 0.5}
    usage, asked = {"input_tokens": 100, "output_tokens": 20}, []
    decision = {"model": "gpt-4o", "usage": usage, "answers": [answer | {"probabilities": odds}]}

    def decide(connection):
        if connection.read():
            asked.append(connection)
            connection.send_whole(200, "application/json", json.dumps(decision).encode())

    provider.reply = Reply(**usage)
    model = langchain_models.openai_chat(provider)
    handler = LangChain.Handler(input_rate=0, output_rate=0.001, max_cost=0.07, stop="next_call")
    with closing(Server(decide)) as server:
        url = f"http://127.0.0.1:{server.port}/v1"
        router = ModelRouterMiddleware(
            choices={name: ModelChoice(model, f"{name} tasks") for name in ("small", "large")},
            instructions="Pick one.",
            classifier=OpenAIClassifier(model="gpt-4o", api_key="key", base_url=url),
        )
        agent = create_agent(model, middleware=[router]).with_config(callbacks=[handler])
        for _ in range(2):
            agent.invoke({"messages": ["Hi"]})
        with pytest.raises(BudgetExceededError):
            agent.invoke({"messages": ["Hi"]})
    assert (len(asked), len(provider.bill), handler.tracker.total_cost) == (2, 2, 0.08)


def test_a_direct_call_in_a_classic_chain_is_covered_by_its_handler(provider):
    from langchain_classic.chains import TransformChain

    def ask(_):
        return {"answer": openai_client(provider).chat.completions.create(**CHAT).id}

    chain = TransformChain(input_variables=[], output_variables=["answer"], transform=ask)
    handler = LangChain.Handler(**RATES)
    chain.invoke({}, {"callbacks": [handler]})
    assert handler.tracker.total_cost == billed(provider) > 0
