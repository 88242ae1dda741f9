"""A block reaches other threads beside tracers that wrap threads too, set up in either order."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Thread

import pytest

from executionkit_integrations._meter.threads import PATCHES
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import langchain_models
from tests.wire.helpers import RATES, assert_exact


@pytest.fixture(autouse=True)
def original_threads(monkeypatch):
    PATCHES.uninstall()
    for owner, name in [(Thread, "start"), (Thread, "run"), (ThreadPoolExecutor, "submit")]:
        monkeypatch.setattr(owner, name, vars(owner)[name])


@contextmanager
def sentry():
    """Gives a function that says whether the tracer's own context has reached this thread."""
    import sentry_sdk
    from sentry_sdk.integrations.threading import ThreadingIntegration

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sentry_sdk.integrations._processed_integrations", set())
        sentry_sdk.init(default_integrations=False, integrations=[ThreadingIntegration()])
        with sentry_sdk.isolation_scope() as scope:
            scope.set_tag("is_traced", True)
            yield lambda: sentry_sdk.get_isolation_scope()._tags.get("is_traced")
        sentry_sdk.get_global_scope().set_client(None)


@contextmanager
def opentelemetry():
    from opentelemetry import context
    from opentelemetry.instrumentation.threading import ThreadingInstrumentor

    ThreadingInstrumentor().instrument()
    token = context.attach(context.set_value("is_traced", True))
    yield lambda: context.get_value("is_traced")
    context.detach(token)
    ThreadingInstrumentor().uninstrument()


def on_a_thread_and_in_a_pool(work):
    thread = Thread(target=work)
    thread.start()
    thread.join()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@pytest.mark.parametrize("tracer", [sentry, opentelemetry])
@pytest.mark.parametrize("first", ["handler", "tracer"])
def test_both_contexts_arrive_and_ours_outlasts_the_tracer(provider, tracer, first):
    model, traced = langchain_models.openai_chat(provider), []
    with ExitStack() as tracing:
        if first == "tracer":
            is_traced = tracing.enter_context(tracer())
        handler = LangChainCostHandler(**RATES)
        if first == "handler":
            is_traced = tracing.enter_context(tracer())
        with handler:
            on_a_thread_and_in_a_pool(lambda: (model.invoke("Hi"), traced.append(is_traced())))
            tracing.close()
            on_a_thread_and_in_a_pool(lambda: model.invoke("Hi"))
    assert (traced, len(provider.bill)) == ([True, True], 4)
    assert_exact(handler, provider)
