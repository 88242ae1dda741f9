"""Each thing that _internals/ assumes of LangChain. A failure here says which has changed."""

import asyncio
import inspect
from contextlib import suppress

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel

from executionkit_integrations.langchain._internals import dispatch, models
from tests.loopback import langchain_models

from .helpers import BOTH, Rival, auntil, prompts, reply, run, using

MODES = [*BOTH, "stream", "astream"]
either_kind = pytest.mark.parametrize("factory", ["openai_chat", "openai_completions"])


class Probe(BaseCallbackHandler):
    """Calls a function at some events, and keeps what it returns."""

    raise_error = run_inline = True

    def __init__(self, look, *events):
        self.seen = []
        for event in events or ("on_chat_model_start", "on_llm_start"):
            setattr(self, event, lambda *args, **kwargs: self.seen.append(look(*args, **kwargs)))


@either_kind
@pytest.mark.parametrize("mode", MODES)
async def test_only_the_async_dispatcher_gets_the_coroutine(provider, factory, mode):
    heard = []

    async def awaited(self, *args, **kwargs):
        heard.append("awaited")

    class Chooser(BaseCallbackHandler):
        run_inline = True
        on_llm_start = on_chat_model_start = on_llm_end = dispatch.sync_or_async(
            lambda self, *args, **kwargs: heard.append("plain"), awaited
        )

    model = getattr(langchain_models, factory)(provider)
    if mode.startswith("a"):
        await asyncio.to_thread(run, mode, model, "Hi", using(Chooser()))
    else:
        run(mode, model, "Hi", using(Chooser()))  # Inside a running loop, as in a notebook.
    assert heard == ["awaited" if mode.startswith("a") else "plain"] * 2
    assert not inspect.iscoroutinefunction(Chooser().on_llm_start)


@either_kind
@pytest.mark.parametrize("mode", MODES)
def test_a_start_can_see_its_model_and_keywords(provider, factory, mode):
    model = getattr(langchain_models, factory)(provider)
    probe = Probe(lambda *args, **kwargs: models.calling_model())
    run(mode, model.bind(seed=7), "Hi", using(probe))
    [caller] = probe.seen
    found, keywords = caller.model, caller.keywords
    is_hidden = (factory, mode) == ("openai_completions", "ainvoke")
    assert (found is model, keywords.get("seed")) == ((False, None) if is_hidden else (True, 7))


@either_kind
@pytest.mark.parametrize("mode", ["stream", "astream"])
def test_a_runs_events_share_a_handler_list_that_no_other_run_has(provider, factory, mode):
    events = ("on_chat_model_start", "on_llm_start", "on_llm_new_token", "on_llm_end")
    probe = Probe(lambda *args, **kwargs: dispatch.calling_manager().handlers, *events)
    config = using(probe)
    for _ in range(2):
        run(mode, getattr(langchain_models, factory)(provider), "Hi", config)
    assert len({id(handlers) for handlers in [*probe.seen, config["callbacks"]]}) == 3


@pytest.mark.parametrize("mode", BOTH)
def test_a_handler_can_move_ahead_and_each_still_hears_one_start(model, mode):
    order = []
    events = ("on_chat_model_start", "on_llm_end")
    first, last = (Probe(lambda *a, n=name, **k: order.append(n), *events) for name in "ac")

    class Mover(Probe, dispatch.OurHandler):
        def on_chat_model_start(self, *args, **kwargs):
            order.append(dispatch.go_ahead_of_rivals(self, dispatch.calling_manager().handlers))

    mover = Mover(lambda *a, **k: order.append("b"), "on_llm_end")
    config = using(first, mover, last)
    run(mode, model, "Hi", config)
    assert order == ["a", True, "c", "b", "a", "c"]
    assert config == using(first, mover, last)


@pytest.mark.parametrize("mode", ["invoke", "stream"])
def test_a_start_can_see_the_run_of_a_model_around_it(model, mode):
    inner = Probe(lambda *args, **kwargs: models.enclosing_model())
    outer = Probe(lambda *args, run_id, **kwargs: (run_id, models.enclosing_model()))

    class Wrapper(FakeListChatModel):
        def _call(self, *args, **kwargs):
            return model.invoke("Hi", using(inner)).text

        def _stream(self, *args, **kwargs):
            self._call()
            yield from super()._stream(*args, **kwargs)

    run(mode, Wrapper(responses=["Hi"]), "Hi", using(outer))
    [(run_id, around_the_outer)], [(is_inside, manager)] = outer.seen, inner.seen
    assert (around_the_outer, is_inside, manager.run_id) == ((False, None), True, run_id)


@either_kind
async def test_a_stream_shows_whether_it_waits_for_its_reader(provider, factory):
    model = getattr(langchain_models, factory)(provider)
    probe = Probe(lambda *a, **k: (w := models.ReaderWatch(False), w()), "on_llm_new_token")
    for _ in model.stream("Hi", using(probe)):
        assert not probe.seen or probe.seen[0][0]()
    first_async = len(probe.seen)
    async for _ in model.astream("Hi", using(probe)):
        assert len(probe.seen) == first_async or probe.seen[first_async][0]()
    assert not probe.seen[0][1]
    assert not probe.seen[first_async][1]


@pytest.mark.parametrize("mode", BOTH)
def test_a_stream_inside_invoke_never_waits_for_a_reader(provider, mode):
    probe = Probe(
        lambda *args, **kwargs: models.ReaderWatch(is_async=mode == "ainvoke"), "on_llm_new_token"
    )
    run(mode, langchain_models.openai_chat(provider, streaming=True), "Hi", using(probe))
    assert not probe.seen[0]()


def test_a_batchs_first_end_can_see_all_its_results(provider, model):
    probe = Probe(lambda *args, **kwargs: len(models.all_results()), "on_llm_end")
    model.generate(prompts("a", "b"), callbacks=[probe])
    langchain_models.openai_completions(provider).generate(list("abc"), callbacks=[probe])
    assert probe.seen == [2, 2, 3, 3, 3]


@pytest.mark.parametrize(
    ("factory", "options", "inputs"),
    [
        ("openai_chat", {}, prompts(*"abc")),
        ("openai_completions", {"batch_size": 1}, list("abc")),
        ("ollama_completions", {}, list("abc")),
    ],
)
def test_a_batchs_error_shows_the_results_before_it(provider, factory, options, inputs):
    provider.script(reply(text="one"), reply(text="two"), reply(status=400))
    probe = Probe(lambda error, **kwargs: models.finished_results(error), "on_llm_error")
    with pytest.raises(Exception, match="asked for this error"):
        getattr(langchain_models, factory)(provider, **options).generate(inputs, callbacks=[probe])
    assert [result.generations[0][0].text for result in probe.seen[0]] == ["one", "two"]


@either_kind
@pytest.mark.parametrize("mode", MODES)
def test_an_error_at_a_start_shows_its_run(provider, factory, mode):
    probe = Probe(lambda *args, **kwargs: dispatch.calling_manager().handlers)
    rival = Rival("on_chat_model_start" if factory == "openai_chat" else "on_llm_start")
    with pytest.raises(PermissionError) as caught:
        run(mode, getattr(langchain_models, factory)(provider), "Hi", using(probe, rival))
    handler_lists, was_sent = models.broken_runs(caught.value)
    assert ({id(each) for each in handler_lists}, was_sent) == ({id(probe.seen[0])}, False)


async def test_it_is_known_whether_a_cancelled_call_is_reported(provider, model):
    probe = Probe(lambda *args, **kwargs: True, "on_llm_error")
    with provider.hold():
        task = asyncio.create_task(model.ainvoke("Hi", using(probe)))
        await auntil(lambda: provider.requests)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
    assert bool(probe.seen) == models.reports_cancels()


def test_a_changed_copy_of_a_model_describes_itself_anew(model):
    probe = Probe(lambda serialized, *args, **kwargs: serialized["kwargs"]["max_tokens"])
    model.invoke("Hi", using(probe))
    changed = model.model_copy()
    models.set_fields(changed, {"max_tokens": 7})
    changed.invoke("Hi", using(probe))
    assert probe.seen == [20, 7]
