"""The prompts of one `generate`. LangChain starts a run for each before it sends any."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, WeakValueDictionary

from .._meter.meter import Meter
from .._meter.request import Batch
from .._values.errors import BudgetExceededError

if TYPE_CHECKING:
    from ._runs import Run


class Prompts:
    """What the runs of one `generate` share."""

    def __init__(self, size: int, options: object, is_text: bool, is_async: bool) -> None:
        self.batch = Batch(size)
        self.is_text = is_text  # A text model may send all its prompts in one request.
        # Sync chat sends one prompt at a time, so a failure leaves the later ones unsent.
        self.is_sent_in_turn = not (is_text or is_async)
        self.runs: list[Run] = []
        self.settled: set[Run] = set()
        self.watched: set[Run] = set()  # Of a text model: those with a request of their own.
        self.counted_by: set[Meter] = set()  # The meters that have had a reply's usage.
        self.reached: BudgetExceededError | None = None
        self._options = options  # Keep the dict alive, so that its `id()` is not reused.
        self._enders: WeakSet[asyncio.Task[Any]] = WeakSet()
        self._starters: list[asyncio.Task[Any]] = []

    def went_with_another(self, run: "Run") -> bool:
        """Whether this prompt was in a watched request that all its meters are charged for."""
        charged = {meter for each in self.watched for meter in each.call.meters}
        return run not in self.watched and charged.issuperset(run.call.meters)

    def note_ending(self) -> None:
        """In an async end callback, which LangChain runs in a task for each prompt."""
        self._enders.update(filter(None, [asyncio.current_task()]))

    async def let_others_end(self) -> None:
        """An error stops `agenerate` at once, though other handlers may yet have to hear an end."""
        if others := set(self._enders) - {asyncio.current_task()}:
            await asyncio.wait(others)

    async def take_turn(self) -> object:
        """Wait for the prompt before this one to start. Returns the task that stands for all.

        A text model starts each prompt in a task of its own, and goes on after one is refused.
        """
        task = asyncio.current_task()
        if task and task not in self._starters:
            self._starters.append(task)
            if len(self._starters) > 1:
                await self._starters[-2]  # If that prompt was refused, this raises its error.
        return self._starters[0]


# By the identity of their `invocation_params`, which is all that the runs have in common.
_by_options: WeakValueDictionary[int, Prompts] = WeakValueDictionary()


def prompts_of(event: Mapping[str, Any], is_text: bool, is_async: bool) -> Prompts | None:
    """The batch that a start event belongs to, if any."""
    size, options = event.get("batch_size", 1), event.get("invocation_params")
    if size < 2 or options is None:
        return None
    return _by_options.setdefault(id(options), Prompts(size, options, is_text, is_async))
