"""Each way to count and cap, set up as its own documentation says."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from langchain_community.callbacks import get_openai_callback
from langchain_core.callbacks import BaseCallbackHandler, UsageMetadataCallbackHandler
from llama_index.core import Settings
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler

from executionkit_integrations import BudgetExceededError, CostTracker, Rates
from executionkit_integrations.langchain import LangChainCostHandler
from executionkit_integrations.llama_index import LlamaIndexCostHandler

from .apps import LangChainApp, LlamaIndexApp
from .workload import EMBEDDING_RATE, OUTPUT_TOKENS, PROMPT, RATES, RATES_BY_MODEL, count_tokens


class Total(NamedTuple):
    cost: float
    is_estimate: bool = False  # By the contender's own account.


class Contender(NamedTuple):
    name: str
    framework: str
    # From the provider's URL and a cap, a block that gives the app and a function for its total.
    capped: Callable
    has_store: bool = False


class OverBudget(Exception):
    pass


class CheckBeforeEachCall(BaseCallbackHandler):
    """Makes a cap of a LangChain counter. It also stops calls inside agents and retries."""

    raise_error = True
    run_inline = True

    def __init__(self, total, cap):
        self._total, self._cap = total, cap

    def on_chat_model_start(self, *args, **kwargs):
        if self._total().cost >= self._cap:
            raise OverBudget


def is_refusal(error) -> bool:
    is_token_budget = isinstance(error, ValueError) and "Token budget exceeded" in str(error)
    return is_token_budget or isinstance(error, BudgetExceededError | OverBudget)


@contextmanager
def _openai_callback(url, cap):
    with get_openai_callback() as counter:

        def total():
            return Total(counter.total_cost)

        yield LangChainApp(url, [CheckBeforeEachCall(total, cap)]), total


@contextmanager
def _usage_metadata(url, cap):
    counter = UsageMetadataCallbackHandler()

    def total():
        cost = 0
        for model, usage in counter.usage_metadata.items():
            rates, cached = RATES_BY_MODEL[model], usage["input_token_details"].get("cache_read", 0)
            cost += _price(usage["input_tokens"] - cached, usage["output_tokens"], rates)
            cost += cached * rates["cache_read"]
        return Total(cost)

    yield LangChainApp(url, [counter, CheckBeforeEachCall(total, cap)]), total


@contextmanager
def _token_counting(url, cap):
    # Its budget is in tokens, so it gets as many as the cap buys in calls of the usual shape.
    prompt_tokens = count_tokens(PROMPT)
    calls = cap / _price(prompt_tokens, OUTPUT_TOKENS)
    counter = TokenCountingHandler(token_budget=int(calls * (prompt_tokens + OUTPUT_TOKENS)))

    def total():
        chat = _price(counter.prompt_llm_token_count, counter.completion_llm_token_count)
        return Total(chat + counter.total_embedding_token_count * EMBEDDING_RATE)

    before, Settings.callback_manager = Settings.callback_manager, CallbackManager([counter])
    try:
        yield LlamaIndexApp(url, callback_manager=Settings.callback_manager), total
    finally:
        Settings.callback_manager = before


@contextmanager
def _our_langchain(url, cap, **shared):
    with _our_handler(LangChainCostHandler, cap, shared) as total:
        yield LangChainApp(url), total


@contextmanager
def _our_llama_index(url, cap, **shared):
    with _our_handler(LlamaIndexCostHandler, cap, shared) as total:
        yield LlamaIndexApp(url), total


@contextmanager
def _our_handler(kind, cap, shared):
    tracker = CostTracker(max_cost=cap, **shared)
    rates = {model: Rates(**each) for model, each in RATES_BY_MODEL.items()}
    with kind(tracker, rates=rates, embedding_rate=EMBEDDING_RATE):
        yield lambda: Total(tracker.total_cost, tracker.estimated_part > 0)
    tracker.close()


def _price(input_tokens, output_tokens, rates=RATES):
    return input_tokens * rates["input"] + output_tokens * rates["output"]


CONTENDERS = [
    Contender("This package", "LangChain", _our_langchain, has_store=True),
    Contender("get_openai_callback", "LangChain", _openai_callback),
    Contender("UsageMetadataCallbackHandler", "LangChain", _usage_metadata),
    Contender("This package", "LlamaIndex", _our_llama_index, has_store=True),
    Contender("TokenCountingHandler", "LlamaIndex", _token_counting),
]
