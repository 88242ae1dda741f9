"""The run of a model's method, which reserves as it starts.

The first HTTP request or inner run that spends for it takes that reservation over, and counts
itself. The framework's figures count only if nothing took it over, or if the watcher found no usage
in the reply.
"""

from collections.abc import Callable, Collection
from contextvars import Token
from typing import Any

from .._tracker.budget import BudgetId
from .._values.errors import BudgetError
from .._values.usage import CallUsage, Reply, is_passed_on
from . import counted, messages
from .call import Call, Outcome
from .request import Request
from .reservation import Reader
from .run import Run, current_run
from .scope import Scope


def current_model_run() -> "ModelRun | None":
    run = current_run()
    return run if isinstance(run, ModelRun) else None


def new_call(request: Request, scope: Scope, left_out: Collection[BudgetId] = ()) -> Call:
    """A call that is made here. It never waits for the runs around it, which wait for it."""
    call = Call(request, scope, counted.budgets_around().union(left_out))
    run = current_run()
    if run and not request.embedding:
        run.has_inner_runs = True
    around = [each for each in run.outwards() if isinstance(each, ModelRun)] if run else []
    call.enclosing = [each.reservation for each in around if each.reservation]
    for each in around:
        each.note_call(call)
    return call


class ModelRun(Run):
    """An adapter's subclass says how to read its framework's chunks and results."""

    cuts_streams = True
    reports_failures = True

    def __init__(self, scope: Scope, request: Request, model: object) -> None:
        super().__init__(scope)
        self.model = model
        around = (run for run in self.outwards() if run is not self and isinstance(run, ModelRun))
        wrapper = next(around, None)
        if wrapper:
            self.scope = scope.within(wrapper.scope)
        self.request = request
        self.may_cut = self.cuts_streams and not self.scope.keeps_replies
        self.is_stream = False  # If it is, the run reports the text that it streams to its call.
        self.sends_http = False  # Whether the model spends only through requests that we can see.
        self.takes_usage_chunk = False  # Whether it can read a chunk that holds only the usage.
        self.is_cache_hit = False
        self.refusal: BudgetError | None = None  # Of a request. An SDK may wrap it in its own.
        self.calls: list[Call] = []  # Those of its requests, or else its own.
        # What each request that is still open does when the run ends, given whether it broke off.
        self.on_close: list[Callable[[bool], None]] = []
        self._wrapper = (
            wrapper if wrapper and wrapper.request.embedding == request.embedding else None
        )
        self._own_reservation: list[Call] = []  # In a list, as `pop` is atomic.
        self._has_requests = False
        self._calls_itself = False  # As `complete` may call `chat`, which then counts for both.
        self._inner_usages: list[CallUsage | None] | None = None  # Once it has an inner run.
        self._call_without_usage: Call | None = None  # In its reply, as the watcher read it.
        self._reader = Reader()
        self._is_admitted = self._has_given_a_chunk = self._is_given_up = False

    # What an adapter supplies.

    def read(self, result: Any) -> Outcome:
        """The framework's figures."""
        raise NotImplementedError

    def read_failure(self, error: BaseException) -> Outcome:
        """The framework's figures so far, or those that its error carries."""
        return Outcome(error=error)

    def text_of(self, chunk: Any) -> str:
        """Note a chunk, and return the output that it adds."""
        return ""

    def streamed_result(self) -> Any:
        """What the chunks add up to. It is asked for only if it is needed."""

    def note_result(self, result: Any) -> None:
        """The method has returned this, or else its stream has ended."""

    def as_response(self, result: Any) -> Any:
        """The result as the error at the cap carries it."""
        return result

    def report_failure(self, error: BaseException, has_started: bool) -> None:
        """Tell the framework's tracers what they would not hear otherwise."""

    def lower_limit(self, limit: int) -> None:
        """Make the method use this output limit. The watcher also writes it into the request."""

    def without_a_count(self) -> Outcome:
        """For `read`, of an embedding. A local model needs no rate, and is free without one."""
        is_local = self.scope.is_watched and not (self.request.is_remote or self._has_requests)
        rates = (
            meter.prices.find(self.request.model, embedding=True) for meter in self.scope.meters
        )
        return Outcome() if is_local and not any(rates) else Outcome(Reply(doubt=messages.NO_COUNT))

    # 1. The start.

    @property
    def reservation(self) -> Call | None:
        return next(iter(self._own_reservation), None)

    def start(self) -> None:
        call = self._reserving()
        call.start()
        self._admitted(call)

    async def astart(self) -> None:
        call = self._reserving()
        await call.astart()
        self._admitted(call)

    def _reserving(self) -> Call:
        for meter in self.scope.meters:
            meter.keep_watching()
        wrapper, call = self._wrapper, None
        if wrapper:
            wrapper._inner_usages = wrapper._inner_usages or []
            if self.is_stream:
                wrapper.on_close.append(self._wrapper_closed)
            call = wrapper._hand_over(self.request, self.scope)
        call = self._as_ours(call or self.own_call())
        call.keeps_place = wrapper is not None
        self._own_reservation.append(call)
        return call

    def own_call(self) -> Call:
        call = new_call(self.request, self.scope)
        self.note_call(call)
        return call

    def note_call(self, call: Call) -> None:
        """A call has been made for this run, or for one inside it."""

    def _admitted(self, call: Call) -> None:
        self._is_admitted = True
        if self.is_stream:
            self._reader.starts_here()
            call.is_sent_later = self.sends_http and self.scope.is_watched
        for place in self.scope.places if call.is_free else ():
            place.note_free_call()
        if call.is_lowered:
            self.lower_limit(call.output_limit)

    def _as_ours(self, call: Call) -> Call:
        call.is_in_run, call.is_sent_later = True, False
        call.reader = self._reader if self.is_stream else None
        return call

    # 2. What spends for it.

    def call_for(self, sent: Request, scope: Scope) -> Call:
        """The call of one of its HTTP requests. Only the first can be reserved already."""
        self._has_requests = True
        self._settle_as_an_estimate()
        call = self._as_ours(self._hand_over(sent, scope) or new_call(sent, scope))
        call.forms += [run.request.content for run in self.outwards() if isinstance(run, ModelRun)]
        call.keeps_place = True
        call.retries = [
            each
            for each in self.calls
            if each.was_lost and each.request.content.texts == sent.content.texts
        ]
        self.calls.append(call)
        return call

    def count_by_framework(self, call: Call) -> None:
        """The watcher found no usage in this request's reply, so the framework's must do."""
        self._settle_as_an_estimate()
        self._call_without_usage = call

    def _hand_over(self, request: Request, scope: Scope) -> Call | None:
        """The reservation, if it covers this. Or else it is released, for a new one to be taken."""
        try:
            call = self._own_reservation.pop()
        except IndexError:
            return None
        if call.adopt(request, scope):
            return call
        call.finish(Outcome())
        return None

    def _settle_as_an_estimate(self) -> None:
        """The framework's figures will not do, as they may be the sum of several requests."""
        call, self._call_without_usage = self._call_without_usage, None
        if call:
            self.reached = call.finish(Outcome(Reply())) or self.reached

    # 3. The stream.

    def resume(self) -> Token[Any]:
        self._reader.come()
        return super().resume()

    def pause(self, token: Token[Any]) -> None:
        super().pause(token)
        self._reader.leave()

    def saw(self, chunk: Any) -> None:
        if self._is_given_up:
            raise GeneratorExit
        self._has_given_a_chunk = True
        text = self.text_of(chunk)
        call = self.calls[-1] if self.calls else self.reservation
        if call and call.is_open:
            call.progress(text, may_cut=self.may_cut and call is not self._call_without_usage)

    def _wrapper_closed(self, is_broken: bool) -> None:
        """LangChain reads a sync stream on a pool's threads, and leaves it open if cancelled."""
        self._is_given_up = is_broken
        if is_broken and self.is_open and self._reader.left_at is not None:
            self.broke(GeneratorExit())

    # 4. The end.

    def end(self, result: Any) -> None:
        result, call, outcome = self._outcome_of_result(result)
        self._after_result(result, call and call.finish(outcome))

    async def aend(self, result: Any) -> None:
        result, call, outcome = self._outcome_of_result(result)
        self._after_result(result, call and await call.afinish(outcome))

    def broke(self, error: BaseException) -> None:
        call, outcome = self._outcome_of_error(error)
        if call:
            call.finish(outcome)
        self._after_error(error)

    async def abroke(self, error: BaseException) -> None:
        call, outcome = self._outcome_of_error(error)
        if call:
            await call.afinish(outcome)
        self._after_error(error)

    def _outcome_of_result(self, result: Any) -> tuple[Any, Call | None, Outcome]:
        """Returns the result, and the call that is left to finish, if any, with its outcome."""
        call = self._close_requests(is_broken=False)
        if not (call or self._wrapper or self._inner_usages is not None):
            return result, None, Outcome()
        result = self.streamed_result() if self.is_stream else result
        is_free = self.is_cache_hit and not self._has_requests
        return result, *self._own_part(call, Outcome() if is_free else self.read(result))

    def _own_part(self, call: Call | None, outcome: Outcome) -> tuple[Call | None, Outcome]:
        """A model that calls others pays for itself only if its figures are not just theirs."""
        usage = outcome.reply.total_usage if outcome.reply else None
        if self._wrapper and self._wrapper._inner_usages is not None:
            self._wrapper._inner_usages.append(usage)
            self._wrapper._calls_itself |= self._wrapper.model is self.model
        is_counted = self._has_requests or self._calls_itself
        is_wrapper = self._inner_usages is not None and not is_counted
        if is_wrapper and not is_passed_on(usage, self._inner_usages or ()):
            call = self._as_ours(new_call(self.request, self.scope))
        if call and call not in self.calls:
            self.calls.append(call)
        return call, outcome

    def _outcome_of_error(self, error: BaseException) -> tuple[Call | None, Outcome]:
        call = self._close_requests(is_broken=True)
        if call is None:
            return None, Outcome()
        outcome = self.read_failure(error)
        is_unread_stream = (
            self.is_stream and isinstance(error, GeneratorExit) and not self._has_given_a_chunk
        )
        has_sent_nothing = self.scope.is_watched and (self.sends_http or is_unread_stream)
        if self._has_requests:
            outcome.is_billed = True
        elif has_sent_nothing or not self._is_admitted:
            outcome.is_billed = False
        call.has_failed = True
        if call not in self.calls:
            self.calls.append(call)
        return call, outcome

    def _close_requests(self, is_broken: bool) -> Call | None:
        """Returns the call that only the framework's figures can settle, if there is one."""
        while self.on_close:
            self.on_close.pop()(is_broken)
        self.is_open = False
        if any(call.reply and not call.was_lost for call in self.calls):
            self._settle_as_an_estimate()
        call, self._call_without_usage = self._call_without_usage or self.reservation, None
        self._own_reservation.clear()
        return call

    def _after_result(self, result: Any, reached: Any) -> None:
        self.note_result(result)
        self.reached = reached or self.reached
        if self.reached and self.is_stream and result is None:
            result = self.streamed_result()
        self._conclude()
        super().end(self.as_response(result) if self.reached else result)

    def _after_error(self, error: BaseException) -> None:
        refusal, self.refusal, self.reached = self.refusal, None, None
        self._conclude()
        if isinstance(error, BudgetError) or not isinstance(error, Exception):
            refusal = error if isinstance(error, BudgetError) else None
        refusal = refusal and self.to_raise(refusal)
        if self.reports_failures:
            self.report_failure(refusal or error, self._is_admitted)
        if refusal:
            raise refusal from refusal.__cause__

    def _conclude(self) -> None:
        for call in self.calls:
            counted.note(call)
            for run in self.outer.outwards() if self.outer else ():
                run.calls_beneath.append(call)
            call.conclude()
