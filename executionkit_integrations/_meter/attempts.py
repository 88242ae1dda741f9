"""The HTTP requests that the watcher saw one call send, and which figures count for them.

The provider's figures win. The framework's count only where the watcher has none, and never both.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Literal

from .._providers.failures import is_timeout
from .._tracker.notices import Notices
from .._values.usage import CallUsage, Reply
from . import estimates
from .expense import Expense
from .price import CallPrice
from .request import Request

Outcome = Literal["unbilled", "in flight", "answered", "lost"]


class Attempt:
    """One request. It keeps no error, whose traceback would hold the connection open."""

    def __init__(self, sent: Request, of_the_call: CallPrice, is_retry: bool) -> None:
        self.sent = sent
        self.is_retry = is_retry  # Whether the one before it was rejected or lost.
        self._of_the_call = of_the_call
        self.outcome: Outcome = "unbilled"
        self.whole_reply: Reply | None = None  # The provider's last figures, if they were read.
        self.read_so_far: Callable[[], Reply] = Reply
        self._id = ""
        self.why_lost = "it ended early, before the provider gave its usage."
        self.has_timed_out = False
        self.expense: Expense | None = None  # Once it has been charged as lost.

    @cached_property
    def price(self) -> CallPrice:
        """Of the request as it was sent. Only estimates and a larger reservation need it."""
        return self._of_the_call.as_sent(self.sent)

    @property
    def counts_so_far(self) -> Reply | None:
        so_far = self.read_so_far()
        return replace(so_far, is_running=True) if so_far.usage else None

    @property
    def reply_id(self) -> str:
        return self._id or self.read_so_far().id

    def receive(self, reply: Reply) -> None:
        self.outcome, self._id = "answered", reply.id
        if reply.usage or reply.is_queued:
            self.whole_reply = reply

    def lose(self, error: BaseException, was: Outcome = "in flight") -> None:
        if self.outcome == was:
            self.outcome = "lost"
            self.why_lost, self.has_timed_out = _ended_early(error), is_timeout(error)

    def as_billed(self) -> Reply | None:
        """Its figures, or an estimate, when nothing but the watcher can tell what it cost."""
        if self.outcome == "unbilled":
            return None
        if self.whole_reply:
            return estimates.completed(self.whole_reply, self.price, 0)
        why = self.price.usage_advice if self.outcome == "answered" else self.why_lost
        so_far = self.counts_so_far or Reply(self.price.usage_of_a_lost_request(), id=self.reply_id)
        return estimates.unfinished(so_far, self.price, 0, why, self.has_timed_out)

    def in_light_of(self, retry: Reply) -> Reply:
        """A better estimate of this lost request, from the exact figures of its retry."""
        usage = retry.usage or CallUsage()
        self.price.learn_from_retry(usage)
        # The retry may have read from the cache only because the lost request had filled it.
        usage = usage._replace(cache_read_tokens=0, cache_read_audio_tokens=0)
        if least := self.price.least_unseen_output(self.has_timed_out):
            usage = usage._replace(output_tokens=max(usage.output_tokens, least), stated_cost=None)
        return Reply(usage, retry.model, self.reply_id, retry.passes, self.why_lost)


class Attempts:
    """One call's requests: the last, and the earlier ones that were answered or lost."""

    def __init__(self) -> None:
        self.last: Attempt | None = None
        self.answers: list[Reply] = []  # Those of earlier requests that are not yet charged.
        self.lost: list[Attempt] = []
        # Once a request has been answered, later ones are not retries of it, and the
        # framework's figures may be the sum of several.
        self.has_several_answers = False

    def add(self, sent: Request, of_the_call: CallPrice) -> Attempt:
        last = self.last
        answer = last.as_billed() if last and last.outcome == "answered" else None
        if answer:
            self.answers.append(answer)
            self.has_several_answers = True
        elif last and last.outcome != "unbilled":
            self.lost.append(last)
        self.last = Attempt(sent, of_the_call, is_retry=last is not None and answer is None)
        return self.last

    def charge_lost(self, new_expense: Callable[[], Expense], notices: Notices) -> None:
        """Book an estimate for each lost request that has none yet."""
        for lost in self.lost:
            lost.expense = lost.expense or new_expense()
            estimate = None if lost.expense.replies else lost.as_billed()
            if estimate:
                lost.expense.book([estimate], notices)

    def correct_lost(self, last: Reply | None, notices: Notices) -> None:
        """At the call's end: improve those estimates, and only then tell subscribers of them."""
        while self.lost:
            lost = self.lost[0]
            if lost.expense:
                if last and not last.doubt and not self.has_several_answers:
                    lost.expense.book([lost.in_light_of(last)], notices)
                lost.expense.announce(notices)
            del self.lost[0]  # One at a time, so that a repeat after an interrupt skips it.

    def on_the_wire(self) -> Reply | None:
        """What the last request was billed, going by the watcher alone."""
        return self.last.as_billed() if self.last else None

    def at_end(self, told: Reply) -> Reply | None:
        """The figures of the last request, given those that the framework ended the call with."""
        last = self.last
        if last is None:
            return told
        if self.has_several_answers:
            return last.as_billed()
        if last.whole_reply:
            has_id = last.whole_reply.id
            return last.whole_reply if has_id else replace(last.whole_reply, id=told.id)
        so_far = last.counts_so_far
        if so_far and (told.doubt or not told.usage):
            return replace(so_far, doubt=told.doubt)
        return told

    def on_failure(
        self, error: BaseException, price: CallPrice, seen: CallUsage | None, output_seen: int
    ) -> Reply | None:
        """The figures of a call that failed, and that was billed unless the watcher saw otherwise.

        Args:
            seen: The framework's running count, if its stream had one.
        """
        last = self.last
        if last:
            price = last.price
            last.lose(error)
            if last.outcome == "unbilled" or last.whole_reply or self.has_several_answers:
                return last.as_billed()
        so_far = (last and last.counts_so_far) or Reply(seen, id=last.reply_id if last else "")
        has_timed_out = is_timeout(error) or bool(last and last.has_timed_out)
        return estimates.unfinished(so_far, price, output_seen, _ended_early(error), has_timed_out)


def _ended_early(error: BaseException) -> str:
    return f"it ended early ({type(error).__name__}), before the provider gave its usage."
