"""Follows a refusal outwards, so that a `with` block can raise one that LlamaIndex swallowed."""

from typing import TypeVar

from .._errors import BudgetError, BudgetExceededError
from .._handler import Block
from .._money import to_float
from . import _spans
from ._internals import ended_a_run_unawaited
from ._scope import BLOCK, chain
from ._spans import Span

_Error = TypeVar("_Error", bound=BudgetError)


def noted(error: _Error) -> _Error:
    """Call this with each error that is about to be raised into LlamaIndex."""
    span = _spans.current()
    if span:
        span.refusal = error
    for block in _blocks_inside(BLOCK.get(), span):
        block.swallowed = None  # No framework code stands between the error and this block.
    return error


def leave(span: Span, refusal: BudgetError, error: BaseException | None) -> None:
    """A span with a refusal inside has returned, or else raised `error`."""
    if span.parent:
        span.parent.refusal = refusal
    for block in _blocks_inside(span.block, span.parent):
        # A failed run's error reaches only a caller who awaits it, which is checked on exit.
        if error is None or (span.kind == "workflow" and error is refusal):
            if block is span.block or _is_concerned(block, refusal):
                block.swallowed = refusal
                vars(refusal)["_ended_a_run"] = error is not None
        elif isinstance(error, BudgetError):
            block.swallowed = None


def forget_if_awaited(block: Block | None) -> None:
    error = block and block.swallowed
    if block and error and vars(error).get("_ended_a_run") and not ended_a_run_unawaited(error):
        block.swallowed = None


def _blocks_inside(block: Block | None, span: Span | None) -> list[Block]:
    """This block and those around it, as far as they were entered inside the span."""
    outside = list(chain(span.block)) if span else []
    return [each for each in chain(block) if each not in outside]


def _is_concerned(block: Block, error: BudgetError) -> bool:
    """An inner block's own cap is no business of the blocks around it."""
    if not isinstance(error, BudgetExceededError):
        return True
    guards = [guard for leg in block.handler._meter.route.legs for guard in leg.guards]
    caps = [
        (guard.budget.name, to_float(cap)) for guard in guards if (cap := guard.cap()) is not None
    ]
    return (error.budget, error.max_cost) in caps
