"""Each HTTP request is charged to the right call, once, whatever `watch` says."""

from contextlib import nullcontext

import cohere
import httpx
import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.callbacks import CallbackManager
from llama_index.core.llms import CompletionResponse
from llama_index.core.llms.callbacks import llm_completion_callback
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.tools import FunctionTool
from llama_index.postprocessor.cohere_rerank import CohereRerank
from openai import OpenAI

from executionkit_integrations import BudgetExceededError, Rates
from executionkit_integrations.llama_index import LlamaIndexCostHandler
from tests.llama_index.helpers import (
    CALL,
    METHODS,
    PROMPT,
    REPLY,
    City,
    Local,
    assert_exact,
    call,
    finish,
    make_handler,
)
from tests.llama_index.test_streams import LATE
from tests.loopback import Reply, ToolCall
from tests.loopback import llama_index_models as models


def ask_directly(provider):
    client = OpenAI(base_url=f"{provider}/v1", api_key="key", max_retries=0)
    messages = [{"role": "user", "content": "Hello"}]
    return client.chat.completions.create(model="gpt-4o", messages=messages)


@pytest.mark.parametrize(
    "make", [models.openai_chat, models.openai_responses, models.gemini, models.ollama]
)
async def test_each_kind_of_call_counts_once(make, provider):
    llm = make(provider)
    with make_handler() as handler:
        for method in METHODS:
            if method.startswith("a"):
                await call(llm, method)
        await llm.astructured_predict(City, PROMPT)
        await finish(llm.astream_structured_predict(City, PROMPT))
        await models.openai_embeddings(provider).aget_text_embedding("Hello")
    assert_exact(handler, provider, calls=7)


@pytest.mark.parametrize("kind", LATE)
async def test_a_direct_call_between_making_and_reading_a_stream_is_its_own(kind, provider, llm):
    with make_handler(embedding_rate=0) as handler:
        stream = LATE[kind](llm)
        stream = await stream if hasattr(stream, "__await__") else stream
        ask_directly(provider)
        await finish(stream)
    assert_exact(handler, provider, calls=2)
    assert handler.tracker.usage.llm_calls == 2


@pytest.mark.parametrize("own_request_first", [True, False])
@pytest.mark.parametrize("watch", ["calls", "all", "off"])
def test_a_model_with_a_request_of_its_own_and_another_models(
    watch, own_request_first, provider, llm
):
    class Both(Local):
        @llm_completion_callback()
        def complete(self, prompt, formatted=False, **kwargs):
            if not own_request_first:
                llm.complete(prompt)
            provider.script(Reply(input_tokens=50, output_tokens=5))
            raw = ask_directly(provider)
            if own_request_first:
                llm.complete(prompt)
            return CompletionResponse(text="Both", raw=raw)

    with make_handler(watch=watch) as handler:
        Both().complete("Hello")
    assert_exact(handler, provider, calls=2)


async def test_a_block_raises_the_refusal_of_a_direct_call_that_a_tool_swallowed(provider, llm):
    def research() -> str:
        """Look it up."""
        return str(ask_directly(provider))

    tool = FunctionTool.from_defaults(research, return_direct=True)
    provider.script(Reply(tool_calls=[ToolCall()], **REPLY))
    handler = make_handler(max_cost=CALL, stop="next_call")
    with pytest.raises(BudgetExceededError), handler:
        await FunctionAgent(tools=[tool], llm=llm).run("Go")
    assert_exact(handler, provider, calls=1)


@pytest.mark.parametrize("in_a_manager", [False, True], ids=["with", "manager"])
def test_a_hosted_reranker_is_counted_and_capped(in_a_manager):
    results = [{"index": 0, "relevance_score": 1}]
    body, sent = {"results": results, "meta": {"billed_units": {"search_units": 1}}}, []

    def answer(request):
        sent.append(request)
        return httpx.Response(200, json=body)

    rates = {"rerank-v3.5": Rates(input=0, output=0, per_search=0.002)}
    handler = LlamaIndexCostHandler(rates=rates, max_cost=0.002, stop="next_call")
    reranker = CohereRerank(model="rerank-v3.5", api_key="key", max_retries=0)
    client = httpx.Client(transport=httpx.MockTransport(answer))
    reranker._client = cohere.ClientV2("key", base_url="http://127.0.0.1", httpx_client=client)
    if in_a_manager:
        reranker.callback_manager = CallbackManager([handler])
    nodes = [NodeWithScore(node=TextNode(text="Paris"))]
    with nullcontext() if in_a_manager else handler:
        assert len(reranker.postprocess_nodes(nodes, query_str="Where?")) == 1
        with pytest.raises(BudgetExceededError):
            reranker.postprocess_nodes(nodes, query_str="Where?")
    assert (len(sent), handler.tracker.total_cost) == (1, 0.002)


def test_generators_may_end_their_blocks_in_any_order(llm):
    def steps(handler):
        with handler:
            yield
            yield llm.complete("Hello")

    first, second = make_handler(), make_handler()
    early, late = steps(first), steps(second)
    next(early), next(late)
    list(early)
    list(late)
    llm.complete("In no block")
    assert (first.tracker.total_cost, second.tracker.total_cost) == (CALL, 2 * CALL)
