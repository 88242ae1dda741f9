"""Programs written against the releases. Any version runs them, so they return plain data."""

import contextlib
import dataclasses
import gc
import io
import runpy
import sys
import threading
import time
from itertools import product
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
PERIODS = (None, "month", "week", "day", "hour")
GROUPINGS = ("model", "step", "budget", "day", ("budget", "day", "model", "step"))
_askers = []


def budget(store, names=(), max_cost=500, per="month"):
    tracker = CostTracker(
        name="acme", max_cost=max_cost, per=per, timezone="Asia/Kolkata", store=store
    )
    for name in names:
        tracker = tracker.child(name, **_CHILDREN.get(name, {}))
    return tracker


def charge(store, names, amount, step=""):
    budget(store, names).charge(amount, step=step)


def credit(store, names, amount, id):
    budget(store, names).credit(amount, id=id)


def override_cap(store, names, amount):
    budget(store, names).override_cap(amount)


def reset(store, names):
    budget(store, names).reset()


def ask(store, provider_url, names=()):
    """Make one call. Returns the error that refused it, if one did, as text."""
    handler = LangChainCostHandler(budget(store, names), max_wait=0, **RATES)
    model = langchain_models.openai_chat(provider_url, max_tokens=90, callbacks=[handler])
    try:
        model.invoke("Hello")
    except BudgetError as error:
        return f"{type(error).__name__}: {error}"
    return None


def start_asking(*arguments):
    _askers.append(threading.Thread(target=ask, args=arguments, daemon=True))
    _askers[-1].start()


def finish_asking():
    _askers.pop().join()


def set_released_lease(seconds):
    """Only a released package runs this. Each keeps the figure in a module of its own."""
    for name, module in list(sys.modules.items()):
        if name.startswith("executionkit_integrations.") and hasattr(module, "LEASE_SECONDS"):
            module.LEASE_SECONDS = seconds


def alerts_fired_by_a_charge(store, amount):
    gc.collect()  # An earlier test's tracker of the same name would otherwise hear the alert.
    tracker, fired = budget(store), []
    for fraction in (0.5, 0.8):
        tracker.alert(fraction, lambda _, fraction=fraction: fired.append(fraction))
    tracker.charge(amount)
    return fired


def write_history(store, provider_url):
    for days_ago in (40, 8, 1):
        with mock.patch("time.time", return_value=time.time() - days_ago * 86400):
            for names in BUDGETS:
                charge(store, names, days_ago / 100, "=earlier")
    for number, names in enumerate(BUDGETS, start=1):
        charge(store, names, f"0.{number}00000000001", ODD_NAME)
        ask(store, provider_url, names)
    CostTracker(name="large", store=store).charge("123456789012.000000000001")


def status(store, names=(), per="month"):
    """The fields that every release has."""
    found = budget(store, names, per=per).status()
    fields = ("total_cost", "estimated_part", "reserved", "remaining", "max_cost", "resets_at")
    return {field: getattr(found, field) for field in fields} | dataclasses.asdict(found.usage)


def summary(store):
    """A few figures that are quick to read, or else the error as text."""
    try:
        return status(store), status(store, ("ann",)), budget(store).report("budget").to_csv()
    except BudgetError as error:
        return str(error)


def reports(store):
    """The status and the reports of each budget, and of the root under each `per`."""
    found = {"large": CostTracker(name="large", store=store).report().total}
    for names, per in [*product(BUDGETS, ["month"]), *product([()], PERIODS)]:
        tracker = budget(store, names, per=per)
        found[names, per] = (status(store, names, per), str(tracker))
        for by, since in product(GROUPINGS, [None, "2000-01-01"]):
            report = tracker.report(by, since=since)
            found[names, per, by, since] = (report.total, report.to_csv())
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
