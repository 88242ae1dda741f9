"""What one call holds in its budgets, and whether other calls can wait for it."""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import replace

from .._tracker.budget import BudgetId
from .._tracker.check import Payer
from .._tracker.route import routes_of
from ..stores._types import Account
from .meter import Meter
from .price import CallPrice
from .request import Request
from .scope import Scope

STALL_SECONDS = 3.0  # A stream or an event loop that stands still for this long may do so for good.
# A web server reads each step of a stream on whichever thread is free, so a thread is taken to be
# a stream's only reader once no other has come for this long.
_OWN_READER_SECONDS = 0.5
_MOST_READERS = 16

_READERS: ContextVar[tuple[object, ...]] = ContextVar("executionkit_readers", default=())
_asked_at: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, float] = weakref.WeakKeyDictionary()


class Reader:
    """Where the reader of a stream is. It is updated at every step."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.has_moved = False  # To another thread.
        self.is_caller = False  # Whether that thread is known to make calls between the steps.
        self.left_at: float | None = time.monotonic()  # None during a step.
        self._has_stalled = False
        self.reference = object()

    def starts_here(self) -> None:
        """An async reader may wait for the tasks that it starts, as LangChain does for a call."""
        if asyncio._get_running_loop():
            _READERS.set((*_READERS.get(), self.reference)[-_MOST_READERS:])

    def come(self) -> None:
        self.left_at = None
        self.has_moved = self.has_moved or threading.get_ident() != self.thread

    def leave(self) -> None:
        self.left_at = time.monotonic()

    def away_for(self, now: float) -> float:
        left_at = self.left_at
        return -1.0 if left_at is None else now - left_at

    def is_stalled(self, now: float) -> bool:
        """A reader that has stood still once, as to make a call, is likely to do so again."""
        if self.away_for(now) < (_OWN_READER_SECONDS if self._has_stalled else STALL_SECONDS):
            return False
        self._has_stalled = True
        return True


class Reservation:
    """One request's price and budgets, under the meters of its scope.

    Args:
        left_out: Budgets in which something else counts this request.
    """

    def __init__(self, request: Request, scope: Scope, left_out: Collection[BudgetId] = ()) -> None:
        self.request = request
        self.scope = scope
        self.meters = meters = scope.meters
        self.price = CallPrice(request, scope)
        self.held: dict[Payer, int] | None = None  # At each payer's rates, once it is admitted.
        self.is_lowered = False  # Or was given a limit. Either way `output_limit` must be sent.
        self.keeps_place = False  # Whether its run was admitted before, so that it joins no queue.
        self.forms = [request.content]  # Its input, as the framework and HTTP each have it.
        self._was_passed = False  # By a call that counted it at less than it holds.

        # The rule for an agent's answer sets these.
        self.surcharge: Callable[[Payer, int], int] | None = None  # To hold too, by output limit.
        self.leaves_room = False  # Whether a limit that is lowered leaves half for other runs.
        self.asks_the_cap = True
        self.is_kept = False  # Whether it is an answer's, which nobody beneath an agent waits for.

        # Whose call it is. Nobody waits for their own calls, or for those around them.
        self.thread = 0
        self.task: object = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.enclosing: Sequence[Reservation] = ()
        self.reader: Reader | None = None
        self.readers_here: tuple[object, ...] = ()
        self.is_sent_later = False  # Whether its request goes at its stream's first read.
        self.progress_at = 0.0

        # The last payer that leads to a budget prices it, so an observer with no rate goes first.
        self.payers = sorted(meters, key=self._can_price) if len(meters) > 1 else meters
        self.routes = routes_of(self.payers, left_out)
        self.paying: set[Payer] = set()  # The payers at whose rates some budget is charged.
        self.budget_ids: set[BudgetId] = set(left_out)
        for route in self.routes:
            for key, payer in route.payer_of.items():
                self.paying.add(payer)
                self.budget_ids.add((route.client.identity, key))
        self.uses_shared_store = any(route.client.is_shared for route in self.routes)

    def _can_price(self, meter: Meter) -> bool:
        return not (meter.is_observer and self.price.missing_price(meter))

    @property
    def output_limit(self) -> int:
        return self.price.output_limit

    @property
    def is_free(self) -> bool:
        return all(map(self.price.is_free, self.paying))

    @property
    def answering(self) -> object:
        """The agent's run that owes an answer, and so lets this call wait only for its own."""
        agent = self.scope.agent
        return agent.answering if agent else None

    def note_caller(self, is_async: bool) -> None:
        self.thread, self.readers_here = threading.get_ident(), _READERS.get()
        if is_async:
            # Weakly, as a cancelled task keeps its frames, and with them the streams that it read.
            self.task, self.loop = weakref.ref(asyncio.current_task()), asyncio.get_running_loop()

    def adopt(self, sent: Request, scope: Scope) -> bool:
        """Become the reservation of this request, if what is held covers it.

        The request may use up the tokens that were allowed for a hidden prompt.
        """
        if self.held is None or self._was_passed or scope.meters != self.meters:
            return False
        limit = self.output_limit
        must_lower = self.is_lowered and (sent.output_limit is None or sent.output_limit > limit)
        if must_lower and (sent.lowest_limit is None or sent.lowest_limit > limit):
            return False
        if must_lower and sent.output_limit and self.request.output_limit is None:
            return False  # It has a limit of its own after all, which may fit.
        is_unbounded = sent.kept_input or not (must_lower or sent.output_limit is not None)
        if self.price.is_strict and is_unbounded and not sent.embedding:
            return False
        price = CallPrice(replace(sent, output_limit=limit) if must_lower else sent, scope)
        for payer, held in self.held.items():
            is_refused = price.missing_price(payer) and not payer.is_observer
            if is_refused or price.cost_as_sent(payer) > held:
                return False
        self.forms.append(sent.content)
        self.request, self.scope = price.request, scope
        self.price, self.is_lowered = price, must_lower
        return True

    def drop(self) -> None:
        self.held = None
        for route in self.routes:
            route.release()

    # What a call that lacks room asks of this one, to decide whether to wait for it.

    def waits_for(self, other: "Reservation", now: float) -> bool:
        """Whether this call cannot finish until the other call's caller goes on."""
        if self in other.enclosing:
            return True
        # On one thread, only different tasks can make progress while another waits.
        is_another_task = self.task and other.task and self.task is not other.task
        if self.thread != other.thread or is_another_task:
            return False
        reader = self.reader
        if reader is None or asyncio._get_running_loop() or other.task:
            return True
        if not reader.has_moved and not 0 <= reader.away_for(now) < _OWN_READER_SECONDS:
            reader.is_caller = True
        return reader.is_caller and not reader.has_moved

    def is_read_around(self, other: "Reservation") -> bool:
        """Whether the other call comes from this stream's async reader, between two chunks."""
        reader = self.reader
        return bool(reader and reader.left_at and reader.reference in other.readers_here)

    @property
    def is_unsent(self) -> bool:
        """Whether it is a stream's that nobody has begun to read, and so may give up its room."""
        is_unread = self.reader is not None and self.reader.left_at is not None
        return self.is_sent_later and is_unread and not self.price.is_strict

    def is_stalled(self, now: float) -> bool:
        if self.is_unsent or (self.reader and self.reader.is_stalled(now)):
            return True
        return self.loop is not None and _is_held_up(self.loop, now)

    def share(self, store: str, account: Account, in_full: bool) -> tuple[int, int]:
        """What this call holds in an account, and what it counts as while it cannot finish."""
        budget, period = account
        for route in self.routes:
            hold = route.hold
            if not hold or route.client.identity != store:
                continue
            if budget in hold.amounts and period in hold.slot.periods:
                held = hold.amounts[budget]
                if in_full:
                    return held, held
                # An unsent stream asks the cap again when its request goes.
                likely = 0 if self.is_unsent else self.price.cost_while_idle(route.payer_of[budget])
                self._was_passed |= likely < held
                return held, min(held, likely)
        return 0, 0


def _is_held_up(loop: asyncio.AbstractEventLoop, now: float) -> bool:
    """Whether a loop has stopped, as it does while sync code on it waits for another thread."""
    if loop is asyncio._get_running_loop():
        return False
    asked_at = _asked_at.get(loop)
    if asked_at is not None:
        return now - asked_at >= STALL_SECONDS
    _asked_at[loop] = now
    try:
        loop.call_soon_threadsafe(_asked_at.pop, loop, None)
    except RuntimeError:  # It is closed.
        return True
    return False
