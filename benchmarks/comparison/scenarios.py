"""What the application does. Each scenario goes on until it is refused, or has made its calls."""

import asyncio
import itertools
import logging
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial

import openai
import tenacity

from executionkit_integrations import CostWarning
from tests.loopback import ToolCall

from .contenders import Total, is_refusal
from .workload import CALLS, CAP, DEARER_MODEL, MODEL, OUTPUT_TOKENS, PROMPT, reply_to

PROCESSES = 4


def be_quiet():
    """Estimates and refusals are expected here, and LangChain logs each refusal."""
    warnings.simplefilter("ignore", CostWarning)
    logging.getLogger("langchain_core.callbacks.manager").setLevel(logging.ERROR)


def runaway_agent(contender, provider):
    provider.reply = lambda request: reply_to(request, tool_calls=[ToolCall()] * len(request.tools))
    return _run(contender, provider, lambda app: app.run_agent())


def parallel_calls(contender, provider, seconds_each=2.0):
    provider.reply = partial(reply_to, delay=seconds_each)

    async def call(app, model):
        with _until_refused():
            await app.acall(model, PROMPT)

    async def fan_out(app):
        model = app.model()
        await asyncio.gather(*(call(app, model) for _ in range(CALLS)))

    return _run(contender, provider, lambda app: asyncio.run(fan_out(app)))


def streams(contender, provider, usage="once"):
    provider.reply = partial(reply_to, usage=usage)
    return _repeat(contender, provider, lambda app, model: list(app.stream(model, PROMPT)))


def streams_without_usage(contender, provider):
    return streams(contender, provider, usage="never")


def dropped_streams(contender, provider):
    provider.reply = reply_to
    half = OUTPUT_TOKENS // 2

    def read_half(app, model):
        with provider.hold(after_chunks=half):
            try:
                with closing(app.stream(model, PROMPT)) as stream:
                    list(itertools.islice(stream, 1 + half))  # The first chunk has only the role.
            finally:
                provider.wait_idle()

    return _repeat(contender, provider, read_half)


def cached_calls(contender, provider):
    provider.script(reply_to)
    provider.reply = partial(reply_to, cache_read_tokens=3584)
    return _repeat(contender, provider, _call)


def retried_errors(contender, provider):
    _fail_every_other(provider, status=429)
    return _repeat(contender, provider, _call_with_retries)


def retried_lost_replies(contender, provider):
    _fail_every_other(provider, drop=True)
    return _repeat(contender, provider, _call_with_retries)


def retries_inside_the_sdk(contender, provider):
    _fail_every_other(provider, drop=True)
    return _repeat(contender, provider, _call, max_retries=2)


def timeouts(contender, provider):
    """The client gives up on every second call, which the provider finishes and bills."""
    provider.reply = reply_to

    def work(app):
        patient, hasty = app.model(), app.model(timeout=0.3)
        for _ in range(CALLS // 2):
            _call(app, patient)
            with provider.hold(), suppress(openai.APITimeoutError):
                _call(app, hasty)

    return _run(contender, provider, work)


def direct_calls(contender, provider):
    """After each call through the framework, a step makes three with the provider's SDK."""
    provider.reply = reply_to
    client = openai.OpenAI(base_url=provider.openai_url, api_key="loopback")
    messages = [{"role": "user", "content": PROMPT}]

    def work(app):
        model = app.model()
        for _ in range(CALLS // 4):
            _call(app, model)
            for _ in range(3):
                client.chat.completions.create(
                    model=MODEL, messages=messages, max_tokens=OUTPUT_TOKENS
                )

    return _run(contender, provider, work)


def gateway(contender, provider):
    provider.reply = partial(reply_to, model=DEARER_MODEL)
    return _repeat(contender, provider, _call)


def rag(contender, provider):
    provider.reply = reply_to

    def index_and_ask(app):
        ask = app.index()
        for _ in range(CALLS):
            ask()

    return _run(contender, provider, index_and_ask)


def processes(contender, provider):
    """A contender with no store gets the best that it can do: a share of the cap in each."""
    provider.reply = partial(reply_to, delay=0.2)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "langchain_openai", "llama_index.llms.openai"])
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(PROCESSES, context, be_quiet, max_tasks_per_child=1) as pool,
    ):
        shared = {"name": "job", "store": f"sqlite:///{folder}/spend.db"}
        budget = shared if contender.has_store else {"cap": CAP / PROCESSES}
        work = partial(_run, contender, provider.url, _one_share_of_calls, **budget)
        totals = [job.result() for job in [pool.submit(work) for _ in range(PROCESSES)]]
        if contender.has_store:
            return _run(contender, provider, lambda app: None, **shared)
    return Total(sum(total.cost for total in totals))


def _one_share_of_calls(app):
    model = app.model()
    for _ in range(CALLS // PROCESSES):
        _call(app, model)


def _call(app, model):
    app.call(model, PROMPT)


# It retries any error, a refusal too, as LangChain's `with_retry` does.
_call_with_retries = tenacity.retry(stop=tenacity.stop_after_attempt(3), reraise=True)(_call)


def _fail_every_other(provider, **failure):
    turns = itertools.cycle([failure, {}])
    provider.reply = lambda request: reply_to(request, **next(turns))


def _repeat(contender, provider, step, **model_options):
    def work(app):
        model = app.model(**model_options)
        for _ in range(CALLS):
            step(app, model)

    return _run(contender, provider, work)


def _run(contender, provider, work, cap=CAP, **shared) -> Total:
    with _until_refused(), contender.capped(str(provider), cap, **shared) as (app, read_total):
        with _until_refused():
            work(app)
        total = read_total()
    return total


@contextmanager
def _until_refused():
    try:
        yield
    except Exception as error:
        if not is_refusal(error):
            raise


SCENARIOS = {
    "A runaway agent": runaway_agent,
    f"{CALLS} parallel calls": parallel_calls,
    "Streams": streams,
    "Streams with no usage": streams_without_usage,
    "Streams dropped half way": dropped_streams,
    "Cached prompts": cached_calls,
    "Retries after a 429": retried_errors,
    "Retries after a lost reply": retried_lost_replies,
    "The same, inside the SDK": retries_inside_the_sdk,
    "Timeouts": timeouts,
    "Direct SDK calls": direct_calls,
    "A gateway's dearer model": gateway,
    "RAG with embeddings": rag,
    f"{PROCESSES} processes": processes,
}
