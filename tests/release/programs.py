"""Programs written against the release. Either version runs them, so they return plain data."""

import contextlib
import dataclasses
import gc
import io
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from executionkit_integrations import BudgetError, CostTracker
from executionkit_integrations.langchain import LangChainCostHandler
from tests.loopback import langchain_models

RATES = {"input_rate": 1e-5, "output_rate": 1e-3}
ODD_NAME = "é/%2F {x}: 'y'"
BUDGETS = [(), ("ann",), ("ann", "drafts"), ("bob",), (ODD_NAME,)]
_CHILDREN = {
    "ann": {"max_cost": 20, "per": "day"},
    "drafts": {"max_cost": 5, "per": "hour"},
    "bob": {"per": "week"},
}
_open_calls = []


def budget(store, names=(), max_cost=500):
    tracker = CostTracker(
        name="acme", max_cost=max_cost, per="month", timezone="Asia/Kolkata", store=store
    )
    for name in names:
        tracker = tracker.child(name, **_CHILDREN.get(name, {}))
    return tracker


def charge(store, names, amount, step=""):
    budget(store, names).charge(amount, step=step)


def reset(store, names):
    budget(store, names).reset()


def ask(store, provider_url, names=(), max_cost=500, stop="next_call"):
    """Make one call. Returns the name of the error that refused it, if one did."""
    handler = LangChainCostHandler(budget(store, names, max_cost), stop=stop, max_wait=0, **RATES)
    model = langchain_models.openai_chat(provider_url, max_tokens=90, callbacks=[handler])
    try:
        model.invoke("Hello")
    except BudgetError as error:
        return type(error).__name__
    return None


def start_asking(*arguments):
    pool = ThreadPoolExecutor(1)
    _open_calls.append(pool.submit(ask, *arguments))
    pool.shutdown(wait=False)


def finish_asking():
    return _open_calls.pop().result()


def alerts_fired_by_a_charge(store, amount):
    gc.collect()  # An earlier test's tracker of the same name would otherwise hear the alert.
    tracker, fired = budget(store), []
    tracker.alert(0.5, fired.append)
    tracker.charge(amount)
    return len(fired)


def write_history(store, provider_url):
    for days_ago in (40, 8, 1):
        with mock.patch("time.time", return_value=time.time() - days_ago * 86400):
            for names in BUDGETS:
                charge(store, names, days_ago / 100, "=earlier")
    for number, names in enumerate(BUDGETS, start=1):
        charge(store, names, f"0.{number}00000000001", ODD_NAME)
        ask(store, provider_url, names)
    CostTracker(name="large", store=store).charge("123456789012.000000000001")


def status(store, names=()):
    return dataclasses.asdict(budget(store, names).status())


def reports(store):
    """The status and the reports of every budget."""
    found = {}
    for names in BUDGETS:
        tracker = budget(store, names)
        found[names] = (status(store, names), str(tracker))
        for by in ("model", "step", "budget", "day", ("budget", "day", "model", "step")):
            for since in (None, "2000-01-01"):
                report = tracker.report(by, since=since)
                texts = (report.to_csv(), report.to_json(), repr(report))
                found[names, by, since] = (report.total, report.to_dicts(), texts)
    return found


def command_line(*arguments):
    """The exit status and the output."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["executionkit-cost", *arguments]),
        contextlib.redirect_stdout(output),
    ):
        try:
            runpy.run_module("executionkit_integrations", run_name="__main__")
        except SystemExit as exit:
            return exit.code, output.getvalue()
    return 0, output.getvalue()
