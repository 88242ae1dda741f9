"""Drives the meter as an adapter does, for tests of the rules themselves."""

from executionkit_integrations import CallUsage
from executionkit_integrations._meter import call as calls
from executionkit_integrations._meter.handler import Metered
from executionkit_integrations._meter.request import Request
from executionkit_integrations._meter.scope import Scope
from executionkit_integrations._providers.estimate import Content
from executionkit_integrations._tracker import queues
from executionkit_integrations._values.usage import Reply


class Call(calls.Call):
    """With a short way to give each outcome."""

    def end(self, reply, output=None):
        return self.finish(calls.Outcome(reply, output))

    async def aend(self, reply):
        return await self.afinish(calls.Outcome(reply))

    def fail(self, error, billed=None):
        self.finish(calls.Outcome(error=error, is_billed=billed))

    def release(self):
        self.finish(calls.Outcome())


def metered(tracker=None, **options):
    """Input is free and an output token costs 0.001, unless other rates are given."""
    rates = {} if "rates" in options else {"input_rate": 0, "output_rate": 0.001}
    return Metered(tracker, **rates | options)


def new_call(*handlers, model="m", limit=100, text="hello", step="", tags=(), **request):
    request = Request(model, Content([text], 1), limit, **request)
    return Call(request, Scope(tuple(handler._meter for handler in handlers), step, tags))


def started(*handlers, **request):
    call = new_call(*handlers, **request)
    call.start()
    return call


def spend(*handlers, output=100, usage=None, served="", **request):
    return started(*handlers, **request).end(Reply(usage or CallUsage(10, output), served))


def end(call, output):
    return call.end(Reply(CallUsage(10, output)))


def stall_at_once(monkeypatch):
    """A stream that is silent counts as stalled without the usual seconds of waiting."""
    monkeypatch.setattr("executionkit_integrations._meter.reservation.STALL_SECONDS", 0)


def waiters(handler):
    lines = queues.by_budget.get(handler.tracker._budget.id, {}).copy()
    return sum(len(line.waiters) for line in lines.values())
