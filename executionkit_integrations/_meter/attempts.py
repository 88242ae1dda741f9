"""An HTTP request that the watcher saw a call send, and how it ended."""

from dataclasses import dataclass
from typing import Literal

from .._providers.failures import is_timeout
from .._values.usage import CallUsage, Reply
from . import estimates
from .price import CallPrice


@dataclass(slots=True)
class Attempt:
    """One request. It keeps no error, whose traceback would hold the connection open."""

    price: CallPrice  # Of the request as it was sent.
    outcome: Literal["unsent", "in flight", "answered", "lost"] = "unsent"
    reply: Reply | None = None
    why_lost: str = "it ended early, before the provider gave its usage."
    has_timed_out: bool = False

    @property
    def whole_reply(self) -> Reply | None:
        """The provider's last figures, if the watcher could read them."""
        reply = self.reply
        is_whole = reply and not reply.is_running and (reply.usage or reply.is_queued)
        return reply if is_whole else None

    def receive(self, reply: Reply) -> None:
        if reply.usage or not (self.reply and self.reply.usage):
            self.reply = reply
        if not reply.is_running:
            self.outcome = "answered"

    def lose(self, error: BaseException) -> None:
        if self.outcome == "in flight":
            self.outcome = "lost"
            self.why_lost, self.has_timed_out = ended_early(error), is_timeout(error)

    def as_billed(self, advice: str) -> Reply:
        """Its figures, or an estimate, when nothing but the watcher can tell what it cost."""
        if self.whole_reply:
            return estimates.completed(self.whole_reply, self.price, 0, advice)
        why = advice if self.outcome == "answered" else self.why_lost
        return estimates.unfinished(self.reply, self.price, 0, why, self.has_timed_out)

    def in_light_of(self, retry: Reply, estimate: Reply) -> Reply:
        """A better estimate of this lost request, from the exact figures of its retry."""
        usage = retry.usage or CallUsage()
        if least := self.price.least_unseen_output(self.has_timed_out):
            usage = usage._replace(output_tokens=max(usage.output_tokens, least), stated_cost=None)
        return Reply(usage, retry.model, estimate.id, retry.passes, estimate.doubt)


def ended_early(error: BaseException) -> str:
    return f"it ended early ({type(error).__name__}), before the provider gave its usage."
