"""A stream that reaches the cap gives its whole paid reply, and then the error."""

import pytest
from llama_index.core.agent.workflow import AgentStream, FunctionAgent, ReActAgent

from executionkit_integrations import BudgetExceededError
from tests.llama_index.helpers import CALL, make_handler, until
from tests.llama_index.test_errors import CHAT_ENGINES, query_engine
from tests.loopback import Reply

# A chat engine's thread hands the error to its reader, and then dies of it too.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")

WORDS = [f"word{n}" for n in range(100)]


@pytest.fixture
def handler(provider, llm):
    provider.reply, llm.max_tokens = Reply(" ".join(WORDS), input_tokens=100), None
    return make_handler(max_cost=CALL, embedding_rate=0)


@pytest.mark.parametrize("engine", CHAT_ENGINES)
async def test_a_chat_engine_that_is_far_ahead(engine, llm, handler):
    texts = []
    with handler:
        response = CHAT_ENGINES[engine](llm).stream_chat("Where?")
        await until(lambda: response.exception)
        with pytest.raises(BudgetExceededError):
            texts.extend(response.response_gen)
    assert "".join(texts).split() == response.response.split() == WORDS


@pytest.mark.parametrize("engine", CHAT_ENGINES)
async def test_an_async_chat_engine_that_gets_ahead(engine, llm, handler):
    texts = []
    with handler:
        response = await CHAT_ENGINES[engine](llm).astream_chat("Where?")
        with pytest.raises(BudgetExceededError):  # noqa: PT012
            async for text in response.async_response_gen():
                texts.append(text)
                await until(lambda: response.exception)
    assert "".join(texts).split() == response.response.split() == WORDS


async def test_a_query_engine(llm, handler):
    texts = []
    with handler, pytest.raises(BudgetExceededError):  # noqa: PT012
        response = await query_engine(llm, streaming=True).aquery("Where?")
        async for text in response.async_response_gen():
            texts.append(text)
    assert "".join(texts).split() == WORDS


@pytest.mark.parametrize("agent", [FunctionAgent, ReActAgent])
async def test_an_agent_that_has_already_failed(agent, llm, handler):
    with pytest.raises(BudgetExceededError), handler:  # noqa: PT012
        run = agent(llm=llm).run("Where?")
        await until(run.is_done)
        texts = [each.delta async for each in run.stream_events() if isinstance(each, AgentStream)]
    assert "".join(texts).split() == WORDS
