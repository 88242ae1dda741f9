"""Check an environment that holds the package with one extra, or none: smoke.py [EXTRA]."""

import socket
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module

from executionkit_integrations import CostTracker, StoreUnavailableError

FRAMEWORKS = {"executionkit", "langchain", "langchain_core", "llama_index"}
STORE_CLIENTS = {"psycopg", "redis"}


def use_langchain():
    from executionkit_integrations.langchain import LangChainCostHandler

    handler = LangChainCostHandler(input_rate=1e-6, output_rate=1e-6)
    model = import_module("langchain_core.language_models").FakeListChatModel(responses=["Hi"])
    model.invoke("Hello", config={"callbacks": [handler]})
    assert handler.tracker.usage.llm_calls == 1
    return handler


def use_agents():
    from executionkit_integrations.langchain import BudgetMiddleware

    BudgetMiddleware(use_langchain())


def use_llama_index():
    from executionkit_integrations.llama_index import LlamaIndexCostHandler

    handler = LlamaIndexCostHandler(input_rate=1e-6, output_rate=1e-6)
    with handler:
        import_module("llama_index.core.llms").MockLLM().complete("Hello")
    assert handler.tracker.usage.llm_calls == 1


def use_executionkit():
    import_module("executionkit_integrations.executionkit")


def use_store(scheme):
    # Nothing listens on this port: reaching it shows that the client is there.
    with socket.socket() as closed, suppress(StoreUnavailableError):
        closed.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{closed.getsockname()[1]}"
        CostTracker(name="smoke", store=url, store_timeout=1).status()


USES = {
    "langchain": use_langchain,
    "agents": use_agents,
    "llama-index": use_llama_index,
    "executionkit": use_executionkit,
    "redis": partial(use_store, "redis"),
    "postgres": partial(use_store, "postgresql"),
}


def check_core():
    tracker = CostTracker(max_cost=1)
    tracker.charge("0.25", step="smoke")
    assert tracker.total_cost == 0.25
    loaded = (FRAMEWORKS | STORE_CLIENTS) & set(sys.modules)
    assert not loaded, f"The core loaded {loaded}."


def check_missing(extra):
    try:
        USES[extra]()
    except ImportError as error:
        message = str(error)
    else:
        message = "There was no error."
    assert "pip install" in message, f"No install command for {extra}: {message}"
    assert f"[{extra}]" in message, f"The error does not name [{extra}]: {message}"


def main(installed):
    check_core()
    if "agents" in installed:
        installed.add("langchain")
    for extra, use in USES.items():
        if extra in installed:
            use()
        # Without LangChain, the middleware's module fails first, and names that extra.
        elif extra != "agents" or "langchain" in installed:
            check_missing(extra)


if __name__ == "__main__":
    main(set(sys.argv[1:]))
