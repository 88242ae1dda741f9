"""Errors on their way into LangChain, which a `with` block raises if they never come out."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from langchain_core import exceptions

from .._meter.block import Block
from .._values.errors import BudgetError, recast
from ._agents import step_run_id

# LangChain's middleware does not retry a ModelError, nor LangGraph a RuntimeError. Older releases
# have no ModelError.
BASES = (*filter(None, [vars(exceptions).get("ModelError")]), RuntimeError)

_Error = TypeVar("_Error", bound=BudgetError)


class Chains:
    """The open chains and tools in one block, and the refusals that have passed into them."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._paths: dict[object, tuple[object, ...]] = {}  # Each run's ancestors, then itself.
        self._refusals: dict[object, BudgetError] = {}

    def started(self, run_id: object, parent_id: object) -> None:
        self._paths[run_id] = (*self._path_to(parent_id), run_id)

    def ended(self, run_id: object, error: BaseException | None = None) -> None:
        self._paths.pop(run_id, None)
        refusal = self._refusals.pop(run_id, None)
        if refusal and not isinstance(error, BudgetError):
            self._block.swallowed = refusal

    def follow(self, error: BudgetError, run_id: object) -> None:
        """The error is passing into this run."""
        path = self._path_to(run_id)
        if not path or path[0] not in self._paths:
            self.forget()  # No LangChain code stands between the error and the block's own.
        elif self._block.is_concerned_by(error):
            self._refusals[path[-1]] = error

    def forgive(self, parent_id: object) -> None:
        """A free call goes in a run that caught a refusal, so it is that call's fallback."""
        for run_id in self._path_to(parent_id):
            self._refusals.pop(run_id, None)

    def forget(self) -> None:
        self._refusals.clear()
        self._block.swallowed = None

    def _path_to(self, parent_id: object) -> tuple[object, ...]:
        """`with_fallbacks` is missing from its children's parents, but they run in its context."""
        by_parent = self._paths.get(parent_id, ())
        by_context = self._paths.get(step_run_id(), ())
        return by_context if by_context[: len(by_parent)] == by_parent else by_parent


def as_langchains(error: _Error) -> _Error:
    theirs = recast(error, *BASES)
    theirs.__suppress_context__ = True
    return theirs


def chains_in(blocks: Iterable[Block | None]) -> Iterator[Chains]:
    """Those of these blocks, and of the blocks around them."""
    for innermost in filter(None, blocks):
        for block in innermost.outwards():
            if block.listener:
                yield block.listener.chains


def follow(error: BudgetError, blocks: Iterable[Block], run_id: object) -> None:
    for chains in chains_in(blocks):
        chains.follow(error, run_id)


def forget(blocks: Iterable[Block | None]) -> None:
    """The middleware has turned a refusal into the agent's end, or a pause."""
    for chains in chains_in(blocks):
        chains.forget()
