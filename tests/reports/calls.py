"""Real model calls for reports to show. Input is free, and an output token costs 0.001."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import Reply, langchain_models


def handler_for(tracker, **options):
    return LangChainCostHandler(tracker, **{"input_rate": 0, "output_rate": 0.001} | options)


def spend(provider, *handlers, model="m", step=None, output=100, **reply):
    provider.script(Reply(**{"input_tokens": 10, "output_tokens": output} | reply))
    chat = langchain_models.openai_chat(provider, model=model, max_tokens=output)
    chat.invoke("Hello", {"callbacks": list(handlers), "run_name": step})


@contextmanager
def running_call(provider, tracker):
    """A call that has 0.10 reserved while the block lasts."""
    with ThreadPoolExecutor(1) as pool, provider.hold():
        call = pool.submit(spend, provider, handler_for(tracker))
        provider.wait_for_held(1)
        yield
    call.result()
