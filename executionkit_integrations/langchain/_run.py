"""One model run, from its start to its end. All our handlers that hear of it share one `Call`."""

from collections.abc import Sequence
from typing import Any

from .._meter.call import Call
from .._meter.meter import Meter
from .._meter.request import Request
from .._values.errors import BudgetError, BudgetExceededError
from .._values.usage import CallUsage, Reply, is_passed_on
from . import _internals, _limits, _refusals, _reply
from ._prompts import Prompts
from ._run_ids import open_runs, remember
from ._scope import BLOCK, blocks_for, meters_for


class VanishedRun(Exception):
    """LangChain dropped a run with neither an end nor an error."""


class Run:
    """One start event, until its end."""

    steered_model: Any = None
    chunk_usages: Sequence[Any] = ()
    has_tokens = False
    has_rivals = False  # Whether somebody else's handler on this run may raise.
    echoes = 0  # How many of our handlers have yet to hear of the present chunk.
    inner_usages: list[CallUsage | None] | None = None  # Those of the runs that this one wraps.
    watch: object = None

    def __init__(
        self,
        key: object,
        listener: Any,
        request: Request,
        options: object = None,
        parent_id: Any = None,
        prompts: Prompts | None = None,
        outer: "Run | None" = None,
    ) -> None:
        """`options` is the start's `invocation_params`, and `outer` a wrapping model's run."""
        self.key = key
        self.listeners = [listener]
        self.request = request
        self.options = options
        self.parent_id = parent_id
        self.prompts = prompts
        self.outer = outer
        self.block = BLOCK.get()
        self.is_quiet = _limits.STEERING.get() is not None
        meters = self._meters()
        self.call: Call = Call(self._request_for(meters), meters)

    def join(self, listener: Any) -> bool:
        """Another of our handlers hears of the start. Returns whether to start again."""
        self.listeners.append(listener)
        meters = self._meters()
        if meters == self.call.meters:
            return False
        self.call.revise(self._request_for(meters), meters)
        return True

    def started(self) -> None:
        if not self.call.is_open:
            self.call.drop()  # Its batch was given up while it waited.
        elif self.steered_model is not None and self.call.is_lowered:
            _limits.set_limit(self.steered_model, self.call.output_limit)

    def become_wrapper(self) -> None:
        """This run's model calls other models, and sends nothing itself."""
        if self.inner_usages is None:
            usages: list[CallUsage | None] = []
            for run in self._with_its_batch():
                run.inner_usages = usages
                run.call.drop()  # Or else those calls might wait for it.

    def to_raise(self, error: BudgetError) -> BudgetError:
        return _refusals.noted(error, blocks_for(self.listeners, self.block), self.parent_id)

    def note_usage(self, usage: Any) -> None:
        if isinstance(self.chunk_usages, list):
            self.chunk_usages.append(usage)
        else:
            self.chunk_usages = [usage]

    def note(self, text: str) -> None:
        """Raises the error that cuts a stream at the cap."""
        call = self.call
        if call.is_reader_away is None:
            call.is_reader_away = _internals.reader_watch()
        # A chunk without text may be the last, which brings the exact usage.
        if (cut := call.progress(text)) and text and not self.is_quiet:
            usage = _reply.usage_so_far(self.chunk_usages)
            why = "its stream was cut at the cap."
            raise self.to_raise(call.end(Reply(usage, doubt=why)) or cut)

    def end(self, result: Any) -> BudgetExceededError | None:
        """Settles, and returns the error to raise."""
        if self.has_rivals and self.prompts:
            self._settle_the_batch(self.prompts)
        reached = self.settle(result, self.read(result))
        return self.close(reached)

    def read(self, result: Any) -> _reply.Reply:
        reply = _reply.read_result(result, self.chunk_usages)
        if self.prompts and reply.usage:
            self.prompts.counted_by.update(self.call.meters)
        return reply

    def settle(self, result: Any, reply: _reply.Reply) -> BudgetExceededError | None:
        if self._release_if_unbilled(reply):
            return None
        reached = self.call.end(
            self._to_bill(reply), None if reply.usage else _reply.content_of(result)
        )
        if reached:
            reached.response = result
        return reached

    async def asettle(self, result: Any, reply: _reply.Reply) -> BudgetExceededError | None:
        if self._release_if_unbilled(reply):
            return None
        reached = await self.call.aend(
            self._to_bill(reply), None if reply.usage else _reply.content_of(result)
        )
        if reached:
            reached.response = result
        return reached

    def _to_bill(self, reply: _reply.Reply) -> Reply:
        return Reply(reply.usage, reply.model, may_lack_cache_lifetimes=bool(self.chunk_usages))

    def _release_if_unbilled(self, reply: _reply.Reply) -> bool:
        usage, call = reply.usage, self.call
        if self.outer and self.outer.inner_usages is not None and call.is_open:
            self.outer.inner_usages.append(usage)
        if (
            (reply.is_marked_cached and not self.has_tokens)
            or (reply.is_paid_by_its_batch and self._batch_has_usage())
            or (self.inner_usages is not None and is_passed_on(usage, self.inner_usages))
        ):
            call.release()
            return True
        return False

    def fail(self, error: BaseException, result: Any) -> None:
        reply = _reply.read_error(error, result)
        if not reply.usage and self.chunk_usages and _reply.is_finished(result):
            reply = _reply.read_result(result, self.chunk_usages)
        prompts = self.prompts
        if prompts and prompts.open == len(prompts.runs):
            # No end comes for the prompts that were answered before this error.
            for run, earlier in zip(prompts.runs, _internals.finished_results(error), strict=False):
                run.settle(earlier, run.read(earlier))
        if reply.usage or self.inner_usages is not None:
            self.settle(result, reply)
        else:
            seen = _reply.usage_so_far(self.chunk_usages)
            self.call.fail(error, billed=True if self.call.is_reader_away else None, seen=seen)
        self.close()
        if prompts and prompts.is_sent_in_turn:
            for run in prompts.runs[: prompts.runs.index(self)]:
                run.call.fail(error, billed=True)
            self.abort()

    def abort(self) -> None:
        """Nothing more of its batch will be sent."""
        for run in self._with_its_batch():
            run.call.release()
            run.close()

    def vanished(self, _: object) -> None:
        """LangChain has let go of the run's id, so no event will come."""
        if self.prompts and len(self.prompts.runs) < self.prompts.batch.size:
            self.abort()  # A batch is sent only once all of it has started.
            return
        was_cancelled = self.call.task and not (_internals.REPORTS_CANCELS or self.has_rivals)
        if was_cancelled:
            self.call.fail(VanishedRun(), billed=True)
        self.fail(VanishedRun(), None)

    def close(self, reached: BudgetExceededError | None = None) -> BudgetExceededError | None:
        """Returns the error to raise now. Raising early would lose a batch's other ends."""
        if self.key not in open_runs:
            return None
        remember(self.key, self.call.budget_ids)  # First, so that its key is never free.
        open_runs.pop(self.key, None)
        self.watch = self.call.is_reader_away = None
        if prompts := self.prompts:
            prompts.open -= 1
            reached = prompts.reached = prompts.reached or reached
            if prompts.open:
                return None
        return None if self.is_quiet else reached

    def _meters(self) -> Sequence[Meter]:
        meters = meters_for(self.listeners, self.block)
        if self.outer is None:
            return meters
        # A wrapper's handlers pay for its calls, though it may not pass them on.
        return (*(each for each in self.outer.call.meters if each not in meters), *meters)

    def _request_for(self, meters: Sequence[Meter]) -> Request:
        request = self.request
        for meter in meters:
            if meter.is_strict:
                request, self.steered_model = _limits.look_closer(request)
                break
        return request

    def _with_its_batch(self) -> list["Run"]:
        return self.prompts.runs if self.prompts else [self]

    def _batch_has_usage(self) -> bool:
        return self.prompts is not None and self.prompts.counted_by.issuperset(self.call.meters)

    def _settle_the_batch(self, prompts: Prompts) -> None:
        """A handler that raises at this end would keep the later ones from us."""
        if self is prompts.runs[0] and len(results := _internals.all_results()) == len(
            prompts.runs
        ):
            for run, result in zip(prompts.runs, results, strict=True):
                reached = run.settle(result, run.read(result))
                prompts.reached = prompts.reached or reached
