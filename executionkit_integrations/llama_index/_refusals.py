"""Follows a refusal outwards, so that a `with` block can raise one that LlamaIndex swallowed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from llama_index.core.chat_engine.types import StreamingAgentChatResponse

from .._meter.block import Block
from .._values.errors import BudgetError
from . import _spans
from ._internals.frames import stopped_short_of_the_caller, was_caught_by_the_user
from ._scope import BLOCK
from ._spans import Span

_Error = TypeVar("_Error", bound=BudgetError)

_WAS_RAISED = "_was_raised"


def noted(error: _Error) -> _Error:
    """Call this with each error that is about to be raised into LlamaIndex."""
    span, block = _spans.current(), BLOCK.get()
    if span:
        span.refusal = error, block
    for each in _blocks_inside(block, span):
        each.swallowed = None  # No framework code stands between the error and this block.
    return error


@contextmanager
def noting() -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        noted(error)
        raise


def leave(span: Span, result: object, error: BaseException | None) -> None:
    """A span with a refusal inside has returned `result`, or else raised `error`."""
    assert span.refusal
    refusal, innermost = span.refusal
    span.refusal = None  # The error's traceback refers to this span, which would be a cycle.
    if isinstance(result, StreamingAgentChatResponse):
        return  # The engine's thread was refused, and the caller gets the error on reading.
    if isinstance(error, BudgetError):
        refusal = error  # Of several parallel refusals, only this one travels on.
    parent = span.parent
    if parent and parent.id in _spans.open_spans:
        parent.refusal = refusal, innermost
    # When a step fails, a workflow's events just end. Only a caller who awaits it gets the error.
    run = next((each for each in (span, parent) if each and each.kind == "workflow"), None)
    ends_a_run = run is not None and error is refusal
    outermost = run if run and ends_a_run else span
    for block in _blocks_inside(outermost.block, outermost.parent):
        is_concerned = block is innermost or block.is_concerned_by(refusal)
        if is_concerned and (error is None or error is refusal):
            block.swallowed = refusal
            vars(refusal)[_WAS_RAISED] = error is refusal
        elif error is refusal and not ends_a_run:
            block.swallowed = None


def forget_those_with_a_fallback(span: Span | None) -> None:
    """A call is let through here, so the user's code has dealt with the refusals that it caught."""
    for each in _spans.outwards(span):
        if each.refusal and was_caught_by_the_user(each.refusal[0]):
            each.refusal = None


def forget_if_delivered(block: Block | None) -> None:
    """An error that left every span has reached the caller, unless its traceback says not."""
    error = block.swallowed if block else None
    if block and error and vars(error).get(_WAS_RAISED) and not stopped_short_of_the_caller(error):
        block.swallowed = None


def _blocks_inside(block: Block | None, span: Span | None) -> list[Block]:
    """This block and those around it, as far as they were entered inside the span."""
    outside = list(span.block.outwards()) if span and span.block else []
    return [each for each in block.outwards() if each not in outside] if block else []
