"""Calls through the core alone, driven as an adapter drives them, with no framework or model."""

from executionkit_integrations import CallUsage, CostTracker
from executionkit_integrations._meter.call import Call
from executionkit_integrations._meter.handler import Metered
from executionkit_integrations._meter.request import Request
from executionkit_integrations._providers.estimate import Content
from executionkit_integrations._values.usage import Reply

RATES = {"input_rate": 3e-6, "output_rate": 15e-6}
USAGE = Reply(CallUsage(1000, 100))


def new_call(payer: CostTracker | Metered, output_limit: int = 100) -> Call:
    """Given a tracker, it makes a handler too, as a service does for each request."""
    handler = payer if isinstance(payer, Metered) else Metered(payer, **RATES)
    return Call(Request("gpt-4o", Content(["Hello"], 1), output_limit), [handler._meter])


def make_call(payer: CostTracker | Metered) -> None:
    call = new_call(payer)
    call.start()
    call.end(USAGE)
