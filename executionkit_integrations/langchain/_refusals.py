"""Errors on their way into LangChain, which a `with` block raises if they never come out."""

from collections.abc import Iterable
from typing import TypeVar
from uuid import UUID

from langchain_core import exceptions

from .._meter.block import Block
from .._values.errors import BudgetError, recast

# LangChain's middleware does not retry a ModelError, nor LangGraph a RuntimeError.
_BASES = (*filter(None, [vars(exceptions).get("ModelError")]), RuntimeError)

_Error = TypeVar("_Error", bound=BudgetError)


def noted(error: _Error, blocks: Iterable[Block], parent_run_id: UUID | None) -> _Error:
    """The error to raise in a run with this parent."""
    theirs = recast(error, *_BASES)
    theirs.__suppress_context__ = True
    follow(theirs, blocks, parent_run_id)
    return theirs


def follow(error: BudgetError, blocks: Iterable[Block], run_id: UUID | None) -> None:
    """The error is passing into this run."""
    for innermost in blocks:
        for block in innermost.outwards():
            if block.listener is None or not block.listener.may_swallow(run_id):
                block.swallowed = None  # No LangChain code stands between it and this block.
            elif block.is_concerned_by(error):
                block.swallowed = error


def forget(innermost: Block | None) -> None:
    for block in innermost.outwards() if innermost else ():
        block.swallowed = None
