"""One request counts once, however many events it fires, and whatever its reply looks like."""

import asyncio
import base64
import json

import pytest
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent
from llama_index.core.llms import ChatMessage, CompletionResponse, ImageBlock, LLMMetadata
from llama_index.core.llms.callbacks import llm_completion_callback
from llama_index.core.tools import QueryEngineTool
from llama_index.core.workflow import StartEvent, StopEvent, Workflow, step
from llama_index.llms.langchain import LangChainLLM
from openai import APIConnectionError, APITimeoutError, RateLimitError

from executionkit_integrations import BudgetExceededError, CostWarning, Rates
from executionkit_integrations.langchain import LangChainCostHandler
from tests.llama_index.helpers import (
    CALL,
    METHODS,
    RATES,
    REPLY,
    Local,
    add,
    assert_exact,
    call,
    make_handler,
    make_index,
    until,
)
from tests.loopback import Reply, ToolCall, langchain_models
from tests.loopback import llama_index_models as models


@pytest.mark.parametrize("method", METHODS)
async def test_a_custom_models_nested_pairs_count_once_and_raise_once(method):
    llm = Local()
    with make_handler(max_cost=2 * CALL) as handler:
        reply = await call(llm, method)
        with pytest.raises(BudgetExceededError) as caught:
            await call(llm, method)
    assert type(caught.value.response) is type(reply)
    assert (llm.requests, handler.tracker.total_cost, handler.tracker.reserved) == (2, 2 * CALL, 0)


@pytest.mark.parametrize("make", [models.ollama, models.bedrock, models.gemini])
async def test_a_providers_nested_pairs_count_once_under_a_cap_with_room_for_one(make, provider):
    llm = make(provider)
    methods = ["acomplete", "astream_complete"]
    with make_handler(max_cost=3 * CALL, max_wait=5) as handler:
        for method in methods:
            await call(llm, method)
    assert_exact(handler, provider, calls=2)


class Bridged(LangChainLLM):
    @property
    def metadata(self):
        return LLMMetadata(model_name="bridged", is_chat_model=True)


def bridged(provider, **options):
    return Bridged(langchain_models.openai_chat(provider, stream_usage=True, **options))


@pytest.mark.parametrize("method", ["chat", "achat", "stream_chat", "stream_complete"])
async def test_a_langchain_model_is_exact(method, provider):
    with make_handler() as handler:
        await call(bridged(provider), method)
        await until(lambda: not handler.tracker.reserved)
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("method", ["chat", "achat", "stream_chat", "stream_complete"])
async def test_an_unwatched_langchain_model_counts_once(method, provider):
    import executionkit_integrations.langchain  # noqa: F401 (its wraps then see the model's figures)

    with make_handler(watch="off") as handler:
        await call(bridged(provider), method)
        await until(lambda: not handler.tracker.reserved)
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("method", ["chat", "achat", "stream_chat"])
async def test_a_langchain_model_under_both_frameworks_handlers_is_exact(method, provider):
    handler = make_handler(max_cost=1)
    other = LangChainCostHandler(handler.tracker, input_rate=1e-5, output_rate=5e-5)
    with handler:
        await call(bridged(provider, callbacks=[other]), method)
        with other:
            await call(bridged(provider), method)
    assert_exact(handler, provider, calls=2)


def test_an_unwatched_gemini_stream_whose_last_chunk_is_dropped_is_an_estimate(provider):
    text = {"content": {"role": "model", "parts": [{"text": "Hi"}]}}
    chunks = [
        {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 100, **output}}
        for candidate, output in [(text, {}), ({"finishReason": "STOP"}, {"thoughtsTokenCount": 9})]
    ]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    provider.replay(body, "text/event-stream")
    with (
        make_handler(watch="off") as handler,
        pytest.warns(CostWarning, match="dropped the last chunk"),
    ):
        list(models.gemini(provider).stream_complete("Hello"))
    assert handler.tracker.usage.input_tokens == 100
    assert handler.tracker.estimated_part == handler.tracker.total_cost


class Wrapper(Local):
    """Asks another model twice, and replies with `raw`."""

    inner: object

    @llm_completion_callback()
    def complete(self, prompt, formatted=False, **kwargs):
        self.inner.complete(prompt)
        return CompletionResponse(text=self.inner.complete(prompt).text, raw=self.raw)


@pytest.mark.parametrize(
    ("tokens", "calls"),
    [(None, 2), ((100, 20), 2), ((200, 40), 2), ((50, 30), 3)],
    ids=["no usage", "the last call's", "their sum", "a request of its own"],
)
def test_a_model_that_calls_others_is_charged_only_for_its_own_request(tokens, calls, llm):
    raw = tokens and {"usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}}
    handler = make_handler()
    handler.attach(Wrapper(inner=llm, raw=raw)).chat([ChatMessage(content="Hello")])
    assert (handler.tracker.total_cost, handler.tracker.reserved) == (calls * CALL, 0)


async def test_an_async_method_that_runs_the_sync_one_in_a_thread_counts_once():
    class Threaded(Local):
        @llm_completion_callback()
        async def acomplete(self, prompt, formatted=False, **kwargs):
            return await asyncio.to_thread(self.complete, prompt)

    handler = make_handler(max_cost=2 * CALL, max_wait=5)
    await handler.attach(Threaded()).acomplete("Hello")
    assert (handler.tracker.total_cost, handler.tracker.reserved) == (CALL, 0)


async def test_an_async_method_that_runs_the_sync_one_in_an_executor_counts_once():
    class Threaded(Local):
        @llm_completion_callback()
        async def acomplete(self, prompt, formatted=False, **kwargs):
            return await asyncio.get_running_loop().run_in_executor(None, self.complete, prompt)

    handler = make_handler(max_cost=1, max_wait=5)
    llm = handler.attach(Threaded())
    await asyncio.gather(*(llm.acomplete(prompt) for prompt in ["Hello"] * 5 + ["a", "b"]))
    assert (handler.tracker.total_cost, handler.tracker.reserved) == (7 * CALL, 0)


@pytest.mark.parametrize("watch", ["calls", "off"])
@pytest.mark.parametrize("method", ["chat", "achat", "stream_chat"])
@pytest.mark.parametrize("make", [models.cohere, models.mistral])
async def test_coheres_and_mistrals_counts_are_read(make, method, watch, provider):
    provider.reply = Reply(usage="last_chunk", **REPLY)
    with make_handler(watch=watch) as handler:
        await call(make(provider), method)
    assert_exact(handler, provider, calls=1)


async def test_bedrocks_thread_is_watched_for_the_call_that_started_it(provider):
    # Only the watcher sees this header, so each handler's cost shows that it saw the request.
    provider.reply = Reply(headers={"x-amzn-bedrock-service-tier": "flex"}, **REPLY)
    tiers = []

    def price(model, usage):
        tiers.append(usage.service_tiers)
        return 1

    llm = models.bedrock(provider)
    handlers = [make_handler(input_rate=None, output_rate=None, rates=price) for _ in range(3)]

    async def ask(handler):
        with handler:
            await call(llm, "astream_chat")

    await asyncio.gather(*map(ask, handlers))
    assert tiers.count(("flex",)) == 3
    assert [handler.tracker.total_cost for handler in handlers] == [1, 1, 1]


def test_a_record_names_its_span_and_its_reply(llm):
    handler, records = make_handler(), []
    handler.tracker.subscribe(records.append)
    reply = handler.attach(llm).complete("Hello")
    [record] = records
    assert record.run_id.startswith("OpenAI.complete-")
    assert record.response_id == reply.raw.id


@pytest.mark.parametrize("make", [models.openai_chat, models.openai_responses, models.bedrock])
def test_a_model_named_in_the_call_is_the_one_whose_rate_is_needed(make, provider):
    llm = make(provider)
    rates = {"other": Rates(input=RATES["input"], output=RATES["output"])}
    with make_handler(input_rate=None, output_rate=None, rates=rates) as handler:
        llm.chat([ChatMessage(content="Hello")], model="other")
    assert_exact(handler, provider, calls=1)


async def test_a_default_function_agent_is_exact_with_its_tool_calls_intact(provider, llm):
    provider.script(Reply(tool_calls=[ToolCall("add", {"a": 20, "b": 22})], **REPLY))
    with make_handler() as handler:
        result = await FunctionAgent(tools=[add], llm=llm).run("Add")
    assert [request.stream for request in provider.requests] == [True, True]
    assert result.tool_calls[0].tool_output.raw_output == 42
    assert llm.additional_kwargs == {}
    assert_exact(handler, provider, calls=2)


def test_a_stream_is_estimated_when_its_usage_is_not_asked_for(provider, llm):
    with (
        make_handler(stream_usage=False) as handler,
        pytest.warns(CostWarning, match="stream_usage=True"),
    ):
        list(llm.stream_complete("Hello"))
    assert "stream_options" not in provider.requests[0]
    assert handler.tracker.usage.output_tokens == 20
    assert handler.tracker.estimated_part == handler.tracker.total_cost


def test_usage_repeated_on_each_chunk_counts_once(provider, llm):
    provider.reply = Reply(usage="every_chunk", **REPLY)
    with make_handler() as handler:
        list(llm.stream_complete("Hello"))
    assert_exact(handler, provider, calls=1)


def test_several_choices_count_once(provider, llm):
    with make_handler() as handler:
        llm.complete("Hello", n=3)
    assert handler.tracker.usage.output_tokens == 60
    assert_exact(handler, provider, calls=1)


class Hostile:
    def __getattr__(self, name):
        raise RuntimeError(name)


@pytest.mark.parametrize("method", ["complete", "stream_complete"])
@pytest.mark.parametrize(
    "raw",
    [None, "text", [1], {"usage": "many"}, {"usage": {"prompt_tokens": -1}}, Hostile()],
    ids=["none", "text", "list", "words", "negative", "raising"],
)
async def test_a_reply_that_cannot_be_read_is_delivered_and_estimated(raw, method):
    llm = Local()
    llm.raw = raw
    with make_handler() as handler, pytest.warns(CostWarning, match="estimate"):
        assert (await call(llm, method)).text == "One two"
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0
    assert handler.tracker.reserved == 0


def test_an_image_is_not_sized_by_its_encoding(provider, llm):
    provider.reply = Reply(usage="never", **REPLY)
    image = ImageBlock(image=base64.b64encode(bytes(300_000)), image_mimetype="image/png")
    with make_handler() as handler, pytest.warns(CostWarning):
        llm.chat([ChatMessage(blocks=[image])])
    assert 1000 <= handler.tracker.usage.input_tokens < 1100


def test_a_rejected_request_costs_nothing(provider, llm):
    provider.reply = Reply(status=429)
    with make_handler() as handler, pytest.raises(RateLimitError):
        llm.complete("Hello")
    assert_exact(handler, provider, calls=0)


def test_a_request_that_timed_out_is_estimated(provider):
    with (
        provider.hold(),
        make_handler() as handler,
        pytest.warns(CostWarning, match="Timeout"),
        pytest.raises(APITimeoutError),
    ):
        models.openai_chat(provider, max_tokens=20).complete("Hello", timeout=0.3)
    assert (handler.tracker.usage.output_tokens, handler.tracker.reserved) == (20, 0)


def test_a_request_whose_connection_broke_is_estimated(provider, llm):
    provider.reply = Reply(drop=True, **REPLY)
    with make_handler() as handler, pytest.warns(CostWarning), pytest.raises(APIConnectionError):
        llm.complete("Hello")
    assert handler.tracker.estimated_part == handler.tracker.total_cost > 0


@pytest.mark.parametrize("method", ["complete", "acomplete"])
async def test_a_rate_limiter_that_raises_leaves_nothing_reserved(method, provider, llm):
    class Closed:
        def acquire(self):
            raise LookupError

        async_acquire = acquire

    llm.rate_limiter = Closed()
    with make_handler(max_cost=1) as handler, pytest.raises(LookupError):
        await call(llm, method)
    assert_exact(handler, provider, calls=0)


def steps(handler):
    return {row["step"]: row["cost"] for row in handler.tracker.report(by="step").to_dicts()}


async def test_steps_are_named_for_their_agent_and_tool(provider, llm):
    tool = QueryEngineTool.from_defaults(make_index().as_query_engine(llm=llm), name="facts")
    provider.script(Reply(tool_calls=[ToolCall()], **REPLY))
    with make_handler(embedding_rate=0) as handler:
        await AgentWorkflow([FunctionAgent(name="planner", tools=[tool], llm=llm)]).run("Go")
    assert {name: float(cost) for name, cost in steps(handler).items()} == {
        "planner": 2 * CALL,
        "facts": CALL,
    }


async def test_steps_are_named_for_their_workflow_step_or_outermost_engine(llm):
    class Draft(Workflow):
        @step
        async def outline(self, ev: StartEvent) -> StopEvent:
            return StopEvent(await make_index().as_query_engine(llm=llm).aquery("Where?"))

    with make_handler(embedding_rate=0) as handler:
        await Draft().run()
        list(make_index().as_query_engine(llm=llm, streaming=True).query("Where?").response_gen)
        list(make_index().as_chat_engine("context", llm=llm).stream_chat("Where?").response_gen)
        llm.complete("Hello")
    assert {name: float(cost) for name, cost in steps(handler).items()} == dict.fromkeys(
        ["outline", "RetrieverQueryEngine", "ContextChatEngine", ""], CALL
    )
