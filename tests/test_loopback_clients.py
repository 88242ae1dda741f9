"""Each real integration understands the loopback provider."""

import pytest
from llama_index.core.llms import ChatMessage
from llama_index.core.prompts import PromptTemplate
from llama_index.core.tools import FunctionTool
from pydantic import BaseModel

from tests.loopback import DEFAULT_TEXT, Reply, react_runaway, runaway
from tests.loopback import langchain_models as lc
from tests.loopback import llama_index_models as li

CHAT_APIS = ["openai_chat", "openai_responses", "azure", "gemini", "bedrock", "ollama"]
LANGCHAIN_CHAT = [getattr(lc, name) for name in [*CHAT_APIS, "anthropic"]]
LLAMA_INDEX_CHAT = [getattr(li, name) for name in CHAT_APIS]


class City(BaseModel):
    """A city."""

    name: str
    people: int


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


@pytest.mark.parametrize("make", LANGCHAIN_CHAT)
async def test_langchain_reads_the_text_and_the_billed_usage(provider, make):
    model = make(provider, **({"stream_usage": True} if make is lc.openai_chat else {}))
    first, *rest = model.stream("Hello")
    async_first, *async_rest = [chunk async for chunk in model.astream("Hello")]
    replies = [sum(rest, first), sum(async_rest, async_first)]
    replies += [model.invoke("Hello"), await model.ainvoke("Hello")]

    assert [reply.text for reply in replies] == [DEFAULT_TEXT] * 4
    assert [
        (reply.usage_metadata["input_tokens"], reply.usage_metadata["output_tokens"])
        for reply in replies
    ] == [(call.input_tokens, 10) for call in provider.bill]


@pytest.mark.parametrize("make", [make for make in LANGCHAIN_CHAT if make is not lc.ollama])
def test_langchain_reads_cache_and_reasoning_counts(provider, make):
    counts = {"cache_read_tokens": 40, "cache_write_1h_tokens": 30, "reasoning_tokens": 5}
    provider.reply = Reply(input_tokens=100, output_tokens=20, searches=2, **counts)
    usage = make(provider).invoke("Hello").usage_metadata
    assert (usage["input_tokens"], usage["output_tokens"]) == (100, 20)
    assert usage["input_token_details"]["cache_read"] == 40


@pytest.mark.parametrize("make", LANGCHAIN_CHAT)
def test_each_api_cuts_a_stream_at_its_output_limit(provider, make):
    provider.reply = Reply(output_tokens=50)
    model = make(provider, **{"num_predict" if make is lc.ollama else "max_tokens": 20})
    text = "".join(chunk.text for chunk in model.stream("Hello"))
    assert len(text.split()) == provider.bill.output_tokens == 20


@pytest.mark.parametrize("make", LANGCHAIN_CHAT)
def test_langchain_reads_tool_calls_and_structured_output(provider, make):
    model = make(provider)
    assert model.with_structured_output(City).invoke("Hello") == City(name="example", people=1)

    provider.reply = runaway()
    first, *rest = model.bind_tools([double]).stream("Hello")
    calls = sum(rest, first).tool_calls + model.bind_tools([double]).invoke("Hello").tool_calls
    assert [(call["name"], call["args"]) for call in calls] == [("double", {"number": 1})] * 2
    assert calls[0]["id"] != calls[1]["id"]


@pytest.mark.parametrize("make", [lc.openai_completions, lc.ollama_completions])
async def test_langchain_reads_completions(provider, make):
    model = make(provider)
    assert model.batch(["One", "Two"]) == [DEFAULT_TEXT] * 2
    assert await model.ainvoke("Hello") == "".join(model.stream("Hello")) == DEFAULT_TEXT
    assert provider.bill.output_tokens == 40


@pytest.mark.parametrize("make", [*LLAMA_INDEX_CHAT, li.openai_completions])
def test_llama_index_reads_the_text(provider, make):
    model, messages = make(provider), [ChatMessage("Hello")]
    assert model.chat(messages).message.content == DEFAULT_TEXT
    assert "".join(chunk.delta or "" for chunk in model.stream_chat(messages)) == DEFAULT_TEXT
    assert provider.bill.output_tokens == 20


@pytest.mark.parametrize("make", [*LLAMA_INDEX_CHAT, li.openai_completions])
async def test_llama_index_reads_the_text_asynchronously(provider, make):
    model, messages = make(provider), [ChatMessage("Hello")]
    assert (await model.achat(messages)).message.content == DEFAULT_TEXT
    deltas = [chunk.delta or "" async for chunk in await model.astream_chat(messages)]
    assert "".join(deltas) == DEFAULT_TEXT
    assert provider.bill.output_tokens == 20


@pytest.mark.parametrize("make", LLAMA_INDEX_CHAT)
def test_llama_index_reads_tool_calls_and_structured_output(provider, make):
    model, tools = make(provider), [FunctionTool.from_defaults(double)]
    assert model.structured_predict(City, PromptTemplate("Hello")) == City(name="example", people=1)

    provider.reply = runaway()
    *_, streamed = model.stream_chat_with_tools(tools, "Hello")
    for reply in (streamed, model.chat_with_tools(tools, "Hello")):
        [call] = model.get_tool_calls_from_response(reply)
        assert (call.tool_name, call.tool_kwargs) == ("double", {"number": 1})


async def test_a_react_agent_runs_away(provider):
    from llama_index.core.agent.workflow import ReActAgent

    seen = []

    def note(number: int) -> None:
        """Note a number."""
        seen.append(number)

    provider.script(react_runaway(), react_runaway())
    provider.reply = Reply("Thought: I know.\nAnswer: Done.")
    assert str(await ReActAgent(tools=[note], llm=li.openai_chat(provider)).run("Go")) == "Done."
    assert seen == [1, 1]


@pytest.mark.parametrize("make", [*LANGCHAIN_CHAT, *LLAMA_INDEX_CHAT])
def test_an_error_is_sent_once_and_is_free(provider, make):
    model = make(provider)
    provider.reply = Reply(status=429)
    with pytest.raises(Exception, match="The test asked for this error"):
        model.invoke("Hello") if make in LANGCHAIN_CHAT else model.complete("Hello")
    assert (len(provider.requests), provider.bill) == (1, [])


async def test_both_frameworks_and_both_encodings_get_the_same_vectors(provider):
    provider.reply = Reply(input_tokens=7)
    as_floats = lc.openai_embeddings(provider, model_kwargs={"encoding_format": "float"})
    vectors = as_floats.embed_documents(["a", "b"])

    assert vectors[0] != vectors[1]
    assert await lc.openai_embeddings(provider).aembed_documents(["a", "b"]) == vectors
    assert li.openai_embeddings(provider).get_text_embedding_batch(["a", "b"]) == vectors
    assert await li.openai_embeddings(provider).aget_text_embedding("a") == vectors[0]
    assert {request["encoding_format"] for request in provider.requests} == {"float", "base64"}
    assert (provider.bill.embedding_tokens, provider.bill.total_tokens) == (28, 0)
