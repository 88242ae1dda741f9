"""Rules of the meter that only a real framework and client put to the test."""

import openai
import pytest
from langchain_core.messages import HumanMessage

from executionkit_integrations import BudgetExceededError, CostWarning
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import Reply, langchain_models

RATES = {"input_rate": 1e-4, "output_rate": 1e-3}


@pytest.fixture
def model(provider):
    return langchain_models.openai_chat(provider, max_tokens=10)


def test_a_failure_is_not_judged_by_the_error_that_the_caller_was_handling(provider, model):
    provider.script(Reply(status=429), Reply(drop=True))
    with LangChainCostHandler(**RATES) as handler:
        try:
            model.invoke("Hi")
        except openai.RateLimitError:
            with pytest.raises(openai.APIConnectionError), pytest.warns(CostWarning, match="early"):
                model.invoke("Hi")
    assert len(provider.bill) == handler.tracker.usage.llm_calls == 1
    assert handler.tracker.estimated_part > 0


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("stop", ["at_limit", "before_limit"])
def test_a_second_handler_does_not_let_a_batch_past_before_limit(provider, model, order, stop):
    capped = LangChainCostHandler(**RATES, max_cost=0.5, stop="before_limit")
    counter = LangChainCostHandler(input_rate=0, output_rate=1e-3, stop=stop)
    batch = [[HumanMessage("Hi")], [HumanMessage("word " * 10_000)]]
    with pytest.raises(BudgetExceededError, match="could cost"):
        model.generate(batch, callbacks=[counter, capped][::order])
    assert (len(provider.bill), capped.tracker.reserved, counter.tracker.reserved) == (1, 0, 0)


@pytest.mark.parametrize("name", ["openai_chat", "anthropic", "gemini", "bedrock", "ollama"])
async def test_a_reply_that_breaks_off_is_estimated_on_every_async_client(provider, name):
    provider.reply = Reply(drop=True)
    handler = LangChainCostHandler(**RATES)
    model = getattr(langchain_models, name)(provider, callbacks=[handler])
    with pytest.warns(CostWarning, match="ended early"):
        [error] = await model.abatch(["Hi"], return_exceptions=True)
    assert isinstance(error, Exception)
    assert len(provider.bill) == handler.tracker.usage.llm_calls == 1
