"""Calls through the core alone, driven as an adapter drives them, with no framework or model."""

from executionkit_integrations import CallUsage, CostTracker
from executionkit_integrations._meter.handler import Metered
from executionkit_integrations._meter.request import Request
from executionkit_integrations._meter.scope import Scope
from executionkit_integrations._providers.estimate import Content
from executionkit_integrations._values.usage import Reply
from tests.core.calls import Call

RATES = {"input_rate": 3e-6, "output_rate": 15e-6}
USAGE = Reply(CallUsage(1000, 100))


def new_call(tracker: CostTracker) -> Call:
    """It makes a handler too, as a service does for each request."""
    handler = Metered(tracker, **RATES)
    return Call(Request("gpt-4o", Content(["Hello"], 1), 100), Scope((handler._meter,)))


def make_call(tracker: CostTracker) -> None:
    call = new_call(tracker)
    call.start()
    call.end(USAGE)
