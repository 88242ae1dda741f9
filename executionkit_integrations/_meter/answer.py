"""The rule of on_limit="answer": an agent's last affordable call is its answer.

Before each step, the cost of an answer is kept back as a reservation. When a step and that answer
no longer both fit, the answer is asked for, and is paid from what was kept.
"""

import bisect
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from .._tracker.check import Payer
from .._tracker.route import routes_of
from .._tracker.waits import Work, run_async, run_sync
from .._values.errors import BudgetError, BudgetExceededError, StoreUnavailableError
from ..stores._types import Account
from .call import Call, Outcome
from .model_run import ModelRun
from .price import CallPrice
from .question import Question, Shortening, answer_limit, answer_of, bytes_of
from .request import Request
from .reservation import Reservation
from .scope import Scope

_LONGEST_REPEATED_TOKENS = 32_768  # A model that thinks accepts this limit, but maybe no higher.
_SHORTEST_ANSWER_TOKENS = 64
_SHORTENED_RESULTS_BYTES = 1_000  # What is left of a step's tool results at the least.
_LONGEST_RESULT_BYTES = 2**30


class KeptAnswer(Call):
    """The cost of an answer. It is released at no cost, also if its process dies."""

    def __init__(self, scope: Scope, request: Request, is_first: bool = False) -> None:
        super().__init__(request, scope)
        self.is_kept = True
        self.tells_of_refusal = False
        self._is_first = is_first

    @property
    def answering(self) -> object:
        """Only a run that holds nothing yet may wait for other runs."""
        is_outermost = super().answering is self.scope.agent
        return None if self._is_first and is_outermost else super().answering

    @property
    def progress_at(self) -> float:
        return time.monotonic()  # It lasts for as long as its run does.

    @progress_at.setter
    def progress_at(self, moment: float) -> None:
        pass

    def waits_for(self, other: Reservation, now: float) -> bool:
        return False

    def is_stalled(self, now: float) -> bool:
        return False

    def share(self, store: str, account: Account, in_full: bool) -> tuple[int, int]:
        return super().share(store, account, in_full=True)

    def __del__(self) -> None:
        if self._is_abandoned():
            self.drop()


class Answer:
    """Keeps one agent run's answer back.

    Attributes:
        stopped_by: Why the last reply is the run's answer; None while it is an ordinary step's.
        least_limit: The output that the model has shown that it needs, as it was cut at less.
        unseen_input: The tokens that middleware inside ours added to the last step's request.
    """

    def __init__(self) -> None:
        self.stopped_by: BudgetExceededError | None = None
        self.kept: KeptAnswer | None = None
        self.least_limit = self.unseen_input = 0

    def ask(self, question: Question) -> Any:
        """The reply to one more step, or else the answer.

        Raises:
            BudgetExceededError: If not even an answer fits.
        """
        self.stopped_by = None
        try:
            while True:
                step = _Step(self, question)
                self.keep_if_none(step.answer_after(0), step.scope, is_first=True)
                with step.surviving_a_cut():
                    reply = step.call(partial(question.send, None))
                    if not step.is_spoilt(reply):
                        return reply
                step.raise_the_limit()
        except BudgetExceededError as error:
            return self.give(question, error)

    async def aask(self, question: Question) -> Any:
        self.stopped_by = None
        try:
            while True:
                step = _Step(self, question)
                await self.akeep_if_none(step.answer_after(0), step.scope, is_first=True)
                with step.surviving_a_cut():
                    reply = await step.acall(partial(question.send, None))
                    if not step.is_spoilt(reply):
                        return reply
                step.raise_the_limit()
        except BudgetExceededError as error:
            return await self.agive(question, error)

    def give(self, question: Question, refusal: BudgetExceededError) -> Any:
        """Send the last request, as whole as the money allows. If none fits, raise the refusal."""
        self.stopped_by = refusal
        try:
            self.keep_if_none(_least_answer(question), question.scope, is_first=True)
            for last in self._last_requests(question, run_sync(_room_in(question.scope))):
                with suppress(BudgetExceededError), last.surviving_a_cut():
                    return last.call(partial(question.send, last.shortening))
                if last.cut_call:
                    break
            raise refusal
        finally:
            self.release()

    async def agive(self, question: Question, refusal: BudgetExceededError) -> Any:
        self.stopped_by = refusal
        try:
            await self.akeep_if_none(_least_answer(question), question.scope, is_first=True)
            for last in self._last_requests(question, await run_async(_room_in(question.scope))):
                with suppress(BudgetExceededError), last.surviving_a_cut():
                    return await last.acall(partial(question.send, last.shortening))
                if last.cut_call:
                    break
            raise refusal
        finally:
            await self.arelease()

    @property
    def size(self) -> list[Any] | None:
        """The arguments of `answer_of`, which a run saves for its tools to use after a pause."""
        if self.kept is None:
            return None
        return [self.kept.request.model, self.kept.price.most_input, self.kept.output_limit]

    def keep_if_none(self, request: Request, scope: Scope, is_first: bool = False) -> None:
        if self.kept is None:
            with suppress(BudgetExceededError):
                self.keep(KeptAnswer(scope, request, is_first))

    async def akeep_if_none(self, request: Request, scope: Scope, is_first: bool = False) -> None:
        if self.kept is None:
            with suppress(BudgetExceededError):
                await self.akeep(KeptAnswer(scope, request, is_first))

    def keep(self, answer: KeptAnswer) -> None:
        answer.start()
        self.release()
        self.kept = answer

    async def akeep(self, answer: KeptAnswer) -> None:
        await answer.astart()
        await self.arelease()
        self.kept = answer

    def release(self) -> None:
        kept, self.kept = self.kept, None
        if kept:
            kept.finish(Outcome())

    async def arelease(self) -> None:
        kept, self.kept = self.kept, None
        if kept:
            await kept.afinish(Outcome())

    def amount(self, payer: Payer) -> int:
        held = self.kept.held if self.kept else None
        return held.get(payer, 0) if held else 0

    def _last_requests(self, question: Question, room: dict[Payer, int]) -> Iterator["_Last"]:
        """One is refused if others take the room first, or if it is larger as sent than we see."""
        for tenths_of_room, tenths_of_kept in ((10, 10), (3, 10), (0, 10), (0, 7)):
            money = {
                payer: (left * tenths_of_room + self.amount(payer) * tenths_of_kept) // 10
                for payer, left in room.items()
            }
            if last := _fitting(self, question, money):
                yield last


class _Planned(ModelRun):
    """Reserves for the agent's model call, whose own run then takes the reservation over."""

    reports_failures = False

    def __init__(self, answer: Answer, question: Question, request: Request) -> None:
        super().__init__(question.scope, request, question)
        self._answer, self._question = answer, question
        self._made: list[Call] = []
        self._our_limit: int | None = None

    def lower_limit(self, limit: int) -> None:
        self._our_limit = limit  # Some models are given it as their own.

    def note_call(self, call: Call) -> None:
        if not call.request.embedding:
            self._made.append(call)

    @property
    def cut_call(self) -> Call | None:
        """The call whose reply ran to an output limit that was ours, and not the user's."""
        for call in self._made:
            usage = call.reply.usage if call.reply and not call.reply.doubt else None
            is_ours = call.is_lowered or call.output_limit == self._our_limit
            if usage and is_ours and usage.output_tokens >= call.output_limit:
                return call
        return None

    @contextmanager
    def surviving_a_cut(self) -> Iterator[None]:
        """At a reply that was cut, a response format's parser and LlamaIndex's Gemini raise."""
        try:
            yield
        except Exception as error:
            if isinstance(error, BudgetError) or not self.cut_call:
                raise

    def read(self, result: Any) -> Outcome:
        return Outcome()

    def read_failure(self, error: BaseException) -> Outcome:
        return Outcome()


class _Step(_Planned):
    """It is admitted only if the answer after it fits too."""

    def __init__(self, answer: Answer, question: Question) -> None:
        request = question.request(None)
        self._answers_limit = answer_limit(request, answer.least_limit)
        if request.lowest_limit:
            request.lowest_limit = self._answers_limit
        super().__init__(answer, question, request)
        self._most_input = CallPrice(self.request, self.scope).most_input

    def answer_after(self, output_limit: int) -> Request:
        prompt = len(self._question.prompt.encode())
        added = bytes_of(output_limit) + _SHORTENED_RESULTS_BYTES + prompt
        most_input = self._most_input + self._answer.unseen_input + added
        most_output = self._answers_limit * self.request.choices
        return answer_of(self.request.model, most_input, most_output)

    @property
    def cut_call(self) -> Call | None:
        """Only if the step can be repeated with a higher limit."""
        return super().cut_call if self._answer.least_limit < _LONGEST_REPEATED_TOKENS else None

    def is_spoilt(self, reply: Any) -> bool:
        """Whether our limit cut the reply while the model thought, or wrote a tool call."""
        call = self.cut_call
        if not (call and call.reply and call.reply.usage):
            return False
        has_mostly_thought = call.reply.usage.reasoning_tokens > call.output_limit // 2
        return has_mostly_thought or not self._question.is_of_use(reply)

    def raise_the_limit(self) -> None:
        """If the money does not reach that far, the next step is refused, and the run answers."""
        assert self.cut_call
        doubled = 2 * max(self.cut_call.output_limit, self._answer.least_limit)
        self._answer.least_limit = min(doubled, _LONGEST_REPEATED_TOKENS)

    def start(self) -> None:
        super().start()
        self._answer.keep(self._larger_answer())

    async def astart(self) -> None:
        await super().astart()
        await self._answer.akeep(self._larger_answer())

    def note_result(self, result: Any) -> None:
        usages = [call.reply.usage for call in self._made if call.reply and call.reply.usage]
        billed = max((usage.input_tokens for usage in usages), default=0)
        self._answer.unseen_input = max(billed - self._most_input, 0)

    def own_call(self) -> Call:
        call = super().own_call()
        call.surcharge, call.leaves_room = self._growth_of_the_answer, True
        return call

    def _growth_of_the_answer(self, payer: Payer, output_limit: int) -> int:
        price = CallPrice(self.answer_after(output_limit), self.scope)
        return max(price.worst_case(payer) - self._answer.amount(payer), 0)

    def _larger_answer(self) -> KeptAnswer:
        assert self.reservation
        larger = KeptAnswer(self.scope, self.answer_after(self.reservation.output_limit))
        larger.asks_the_cap = False  # The step's reservation holds the difference meanwhile.
        return larger


class _Last(_Planned):
    """What was kept pays for it, so only the rest is asked of the cap."""

    def __init__(
        self, answer: Answer, question: Question, shortening: Shortening, limit: int
    ) -> None:
        request = question.request(shortening)
        self._is_lowered = limit != request.output_limit
        super().__init__(answer, question, replace(request, output_limit=limit, lowest_limit=None))
        self.shortening = shortening

    def own_call(self) -> Call:
        call = super().own_call()
        call.is_lowered = self._is_lowered
        return call

    def note_call(self, call: Call) -> None:
        super().note_call(call)
        if call in self._made:
            call.surcharge, call.tells_of_refusal = self._less_what_was_kept, False

    def _less_what_was_kept(self, payer: Payer, output_limit: int) -> int:
        is_used = any(call.reply for call in self._made)  # By an attempt whose reply was lost.
        return 0 if is_used else -self._answer.amount(payer)


def _least_answer(question: Question) -> Request:
    """What a run that could keep nothing back waits for, if other runs hold the money."""
    request = question.request(Shortening(0, True))
    price = CallPrice(request, question.scope)
    shortest = min(request.thinking_budget + _SHORTEST_ANSWER_TOKENS, price.output_limit)
    return answer_of(request.model, price.most_input, shortest * request.choices)


def _fitting(answer: Answer, question: Question, money: dict[Payer, int]) -> _Last | None:
    """The last request that keeps the most of the tool results, with the highest limit to fit."""

    def price_of(shortening: Shortening) -> CallPrice:
        return CallPrice(question.request(shortening), question.scope)

    def is_too_dear(price: CallPrice, limit: int) -> bool:
        return any(price.worst_case(payer, limit) > most for payer, most in money.items())

    whole = price_of(Shortening(_LONGEST_RESULT_BYTES))
    request = whole.request
    full = answer_limit(request, answer.least_limit)
    shortest = min(full, request.thinking_budget + _SHORTEST_ANSWER_TOKENS)
    for limit in (full, shortest) if request.lowest_limit else (whole.output_limit,):
        for includes_older in (False, True):
            sizes = _sizes(includes_older)
            fitting = bisect.bisect_left(
                sizes, True, key=lambda each: is_too_dear(price_of(each), limit)
            )
            if fitting:
                price = price_of(sizes[fitting - 1])
                limits = range(limit, max(whole.output_limit, limit) + 1)
                highest = bisect.bisect_left(limits, True, key=partial(is_too_dear, price)) - 1
                return _Last(answer, question, sizes[fitting - 1], limits[highest])
    return None


def _sizes(includes_older: bool) -> list[Shortening]:
    """Each is about a fifth larger than the one before."""
    return [Shortening(int(2 ** (power / 4)) - 1, includes_older) for power in range(121)]


def _room_in(scope: Scope) -> Work[dict[Payer, int]]:
    """What is neither spent nor reserved under the tightest cap, at each payer's rates."""
    room: dict[Payer, int] = {}
    for route in routes_of(scope.meters):
        try:
            checks = yield from route.read()
        except StoreUnavailableError:
            if not route.may_go_unchecked:
                raise
            checks = []
        for check in checks:
            if check.cap is not None and not check.payer.is_observer:
                room[check.priced_by] = min(
                    max(check.room, 0), room.get(check.priced_by, check.cap)
                )
    return room
