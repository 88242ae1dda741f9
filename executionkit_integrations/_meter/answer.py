"""The rule of on_limit="answer": an agent's last affordable call is its answer.

Before each step, the cost of an answer is kept back as a reservation. When a step and that answer
no longer both fit, the answer is asked for, and is paid from what was kept.
"""

import bisect
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from .._providers.estimate import Content
from .._tracker.check import Payer
from .._tracker.route import routes_of
from .._tracker.waits import Wait, Work, run_async, run_sync
from .._values.errors import BudgetError, BudgetExceededError, StoreUnavailableError
from ..stores._types import Account
from .call import Call, Outcome
from .model_run import ModelRun
from .price import CallPrice
from .question import ANSWERING, SHORTEST, Question, Shortening
from .request import Request
from .reservation import Reservation
from .scope import Scope
from .threads import setting
from .wrapped import result_of

_ANSWER_TOKENS = 2_048  # Beyond any thinking budget.
_SHORTEST_ANSWER_TOKENS = 64
_LONGEST_REPEATED_TOKENS = 32_768  # A model that thinks accepts this limit, but maybe no higher.
# A step's reply is part of the answer's input, where it reserves a token for each of its bytes.
_BYTES_PER_TOKEN = 5
_SHORTENED_RESULTS_BYTES = 1_000  # What is left of a step's tool results at the least.
# The sizes to shorten a tool's result to, from 0 to 1 GiB. Each is a fifth more than the last.
_SIZES = [int(2 ** (power / 4)) - 1 for power in range(121)]
# A last request is refused if others take the room first, or if it is larger as sent than we see.
# So each try counts on less: on so many tenths of the room that is left, and of what was kept.
_TRIES = ((10, 10), (3, 10), (0, 10), (0, 7))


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
        self.least_limit = self.unseen_input = 0
        self._kept: KeptAnswer | None = None

    def ask(self, question: Question) -> Work[Any]:
        """The reply to one more step, or else the answer.

        Raises:
            BudgetExceededError: If not even an answer fits.
        """
        self.stopped_by = None
        try:
            while True:
                step = _Step(self, question)
                yield from self._keep_if_none(step.answer_after(0), step.scope, is_first=True)
                reply = yield from step.reply()
                cut = step.cut_call
                if cut is None or step.is_of_use(reply, cut):
                    return reply
                # If the money does not reach this far, the step is refused, and the run answers.
                doubled = 2 * max(cut.output_limit, self.least_limit)
                self.least_limit = min(doubled, _LONGEST_REPEATED_TOKENS)
        except BudgetExceededError as error:
            return (yield from self.give(question, error))

    def give(self, question: Question, refusal: BudgetExceededError) -> Work[Any]:
        """Send the last request, as whole as the money allows. If none fits, raise the refusal."""
        self.stopped_by = refusal
        # A run that could keep nothing back waits here, if other runs hold the money.
        least = _price_of(question, SHORTEST)
        _, shortest = self.limits_for(least.request)
        request = _sized(least.request.model, least.most_input, shortest * least.request.choices)
        yield from self._keep_if_none(request, question.scope, is_first=True)
        room = yield from _room_in(question.scope)
        reply = None
        for tenths_of_room, tenths_of_kept in _TRIES:
            money = {
                payer: (left * tenths_of_room + self.amount(payer) * tenths_of_kept) // 10
                for payer, left in room.items()
            }
            if last := self._fitting(question, money):
                with suppress(BudgetExceededError), setting(ANSWERING, question):
                    reply = yield from last.reply()
                if reply is not None or last.cut_call:
                    break
        yield from self.release()
        if reply is None:
            raise refusal
        return reply

    @property
    def size(self) -> list[Any] | None:
        """What a run saves before its tools, to give to `keep_again` if it is resumed there."""
        kept = self._kept
        return [kept.request.model, kept.price.most_input, kept.output_limit] if kept else None

    def keep_again(self, size: Sequence[Any], scope: Scope) -> Work[None]:
        """A paused run keeps nothing back. It goes on with its tools, which would spend it all."""
        yield from self._keep_if_none(_sized(*size), scope)

    def keep_for_a_sequel(self, question: Question) -> Work[None]:
        """Keep back the shortest form of a question that will be asked about the run's answer."""
        least = _price_of(question, SHORTEST)
        limit, _ = self.limits_for(least.request)
        request = _sized(least.request.model, least.most_input + limit * _BYTES_PER_TOKEN, limit)
        yield from self._keep_if_none(request, question.scope)

    def keep(self, answer: KeptAnswer) -> Work[None]:
        """Keep this in place of what was kept so far."""
        yield Wait(answer.start, answer.astart)
        yield from self.release()
        self._kept = answer

    def release(self) -> Work[None]:
        kept, self._kept = self._kept, None
        if kept:
            yield Wait(partial(kept.finish, Outcome()), partial(kept.afinish, Outcome()))

    def amount(self, payer: Payer) -> int:
        held = self._kept.held if self._kept else None
        return held.get(payer, 0) if held else 0

    def limits_for(self, request: Request) -> tuple[int, int]:
        """The output limit that an answer is kept back for, and the least that is worth sending."""
        if request.output_limit and not request.lowest_limit:
            return request.output_limit, request.output_limit  # It cannot be lowered.
        wanted = max(_ANSWER_TOKENS + request.thinking_budget, self.least_limit)
        full = min(wanted, request.output_limit or wanted)
        return full, min(full, _SHORTEST_ANSWER_TOKENS + request.thinking_budget)

    def _keep_if_none(self, request: Request, scope: Scope, is_first: bool = False) -> Work[None]:
        if self._kept is None:
            with suppress(BudgetExceededError):
                yield from self.keep(KeptAnswer(scope, request, is_first))

    def _fitting(self, question: Question, money: dict[Payer, int]) -> "_Last | None":
        """The last request that keeps the most of the tool results, at the highest limit to fit."""

        def is_too_dear(price: CallPrice, limit: int) -> bool:
            return any(price.worst_case(payer, limit) > most for payer, most in money.items())

        whole = _price_of(question, Shortening(_SIZES[-1]))
        for limit, includes_older in product(self.limits_for(whole.request), (False, True)):
            shortenings = [Shortening(size, includes_older) for size in _SIZES]
            fitting = bisect.bisect_left(
                shortenings, True, key=lambda each: is_too_dear(_price_of(question, each), limit)
            )
            if fitting:
                shortening = shortenings[fitting - 1]
                limits = range(limit, max(whole.output_limit, limit) + 1)
                price = _price_of(question, shortening)
                highest = bisect.bisect_left(limits, True, key=partial(is_too_dear, price)) - 1
                return _Last(self, question, shortening, limits[highest])
        return None


class _Planned(ModelRun):
    """Reserves for the agent's model call, whose own run then takes the reservation over."""

    reports_failures = False

    def __init__(self, answer: Answer, question: Question, messages: Sequence[Any]) -> None:
        super().__init__(question.scope, question.request_with(messages), question)
        self._answer, self._question, self._messages = answer, question, messages
        self._made: list[Call] = []
        self._our_limit: int | None = None

    def reply(self) -> Work[Any]:
        """None if it was cut, and a response format's parser or LlamaIndex's Gemini then raised."""
        blocking = partial(self.call, lambda: run_sync(self._send()))
        awaiting = partial(self.acall, lambda: run_async(self._send()))
        try:
            return (yield from result_of(blocking, awaiting))
        except Exception as error:
            if isinstance(error, BudgetError) or not self.cut_call:
                raise
            return None

    def _send(self) -> Work[Any]:
        return (yield from result_of(partial(self._question.send, self._messages)))

    @property
    def cut_call(self) -> Call | None:
        """The call whose reply ran to an output limit that was ours, and not the user's."""
        for call in self._made:
            usage = call.reply.usage if call.reply and not call.reply.doubt else None
            is_ours = call.is_lowered or call.output_limit == self._our_limit
            if usage and is_ours and usage.output_tokens >= call.output_limit:
                return call
        return None

    def lower_limit(self, limit: int) -> None:
        self._our_limit = limit  # Some models are given it as their own.

    def note_call(self, call: Call) -> None:
        if not call.request.embedding:
            self._made.append(call)

    def read(self, result: Any) -> Outcome:
        return Outcome()

    def read_failure(self, error: BaseException) -> Outcome:
        return Outcome()


class _Step(_Planned):
    """It is admitted only if the answer after it fits too."""

    def __init__(self, answer: Answer, question: Question) -> None:
        super().__init__(answer, question, question.messages)
        self._answers_limit, _ = answer.limits_for(self.request)
        if self.request.lowest_limit:
            self.request.lowest_limit = self._answers_limit
        self._most_input = CallPrice(self.request, self.scope).most_input

    def answer_after(self, output_limit: int) -> Request:
        prompt = len(self._question.prompt.encode())
        added = output_limit * _BYTES_PER_TOKEN + _SHORTENED_RESULTS_BYTES + prompt
        most_input = self._most_input + self._answer.unseen_input + added
        return _sized(self.request.model, most_input, self._answers_limit * self.request.choices)

    def own_call(self) -> Call:
        call = super().own_call()
        call.surcharge, call.leaves_room = self._growth_of_the_answer, True
        return call

    def _growth_of_the_answer(self, payer: Payer, output_limit: int) -> int:
        price = CallPrice(self.answer_after(output_limit), self.scope)
        return max(price.worst_case(payer) - self._answer.amount(payer), 0)

    def _send(self) -> Work[Any]:
        assert self.reservation
        larger = KeptAnswer(self.scope, self.answer_after(self.reservation.output_limit))
        larger.asks_the_cap = False  # The step's reservation holds the difference meanwhile.
        yield from self._answer.keep(larger)
        return (yield from super()._send())

    def note_result(self, result: Any) -> None:
        usages = [call.reply.usage for call in self._made if call.reply and call.reply.usage]
        billed = max((usage.input_tokens for usage in usages), default=0)
        self._answer.unseen_input = max(billed - self._most_input, 0)

    @property
    def cut_call(self) -> Call | None:
        """Only if the step can be repeated with a higher limit."""
        return super().cut_call if self._answer.least_limit < _LONGEST_REPEATED_TOKENS else None

    def is_of_use(self, reply: Any, cut: Call) -> bool:
        """Not if our limit cut the reply while the model thought, or wrote a tool call."""
        usage = cut.reply.usage if cut.reply else None
        has_mostly_thought = usage and usage.reasoning_tokens > cut.output_limit // 2
        return reply is not None and not has_mostly_thought and self._question.is_of_use(reply)


class _Last(_Planned):
    """What was kept pays for it, so only the rest is asked of the cap."""

    def __init__(
        self, answer: Answer, question: Question, shortening: Shortening, limit: int
    ) -> None:
        super().__init__(answer, question, question.last_messages(shortening))
        self._is_lowered = limit != self.request.output_limit
        self.request.output_limit, self.request.lowest_limit = limit, None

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


def _sized(model: str, input_tokens: int, output_limit: int) -> Request:
    """Stands for a last request of this size."""
    content = Content()
    content.add_tokens(input_tokens, input_tokens)
    return Request(model, content, output_limit)


def _price_of(question: Question, shortening: Shortening) -> CallPrice:
    return CallPrice(question.request_with(question.last_messages(shortening)), question.scope)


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
