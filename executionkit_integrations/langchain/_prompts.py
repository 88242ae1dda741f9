"""The runs of one `generate`. LangChain starts them all before it sends any."""

import asyncio
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from .._meter.meter import Meter
from .._meter.request import Batch
from .._values.errors import BudgetExceededError


class Prompts:
    def __init__(self, size: int, options: object, is_sent_in_turn: bool) -> None:
        self.batch = Batch(size)
        self.is_sent_in_turn = is_sent_in_turn
        self.runs: list[Any] = []
        self.open = 0
        self.counted_by: set[Meter] = set()  # The meters that have had a reply's usage.
        self.reached: BudgetExceededError | None = None
        self._options = options  # So that nothing else can have their identity.
        self._starters: dict[Any, None] = {}

    async def take_turn(self) -> object:
        """Wait for the prompt before this one to start. Returns the task that stands for all.

        A text model starts each prompt in a task of its own, and goes on after one is refused.
        """
        task = asyncio.current_task()
        if task not in self._starters:
            before = next(reversed(self._starters), None)
            self._starters[task] = None
            if before:
                await before  # If it was refused, so is this one.
        return next(iter(self._starters))


# By the identity of their `invocation_params`, which is all that the runs have in common.
_by_options: WeakValueDictionary[int, Prompts] = WeakValueDictionary()


def prompts_of(event: Mapping[str, Any], is_sent_in_turn: bool) -> Prompts | None:
    """The batch that a start event belongs to, if any."""
    size, options = event.get("batch_size", 1), event.get("invocation_params")
    if size < 2 or options is None:
        return None
    return _by_options.setdefault(id(options), Prompts(size, options, is_sent_in_turn))
