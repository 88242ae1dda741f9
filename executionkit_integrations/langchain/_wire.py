"""Tells the watcher which run an HTTP request belongs to, or which handlers cover it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._meter.meter import Meter
from .._values.errors import BudgetError
from .._wire import Origin, add_finder, install
from . import _refusals, _run_ids, _runs, _scope
from ._batches import Prompts
from ._internals.wire import sender
from ._runs import Run

__all__ = ["install"]


def _find_origin() -> Origin | None:
    found = sender()
    run = None if found.is_callback else _sending_run(found.manager)
    if run and run.prompts and run.prompts.is_text:
        run = _next_of(run.prompts)
    return _origin_of_run(run) if run else _origin_of_stray(found.manager)


def _sending_run(manager: Any) -> Run | None:
    on_stack = _run_ids.find(manager.run_id, manager) if manager else None
    # A stream may send from a task or a thread of its own, whose stack does not show the run.
    # Between a run's start and its first chunk, no other code runs in the run's context.
    newest = _newest_before_its_first_chunk()
    if newest and (on_stack is None or (newest.outer is on_stack and newest.prompts is None)):
        return newest
    return on_stack


def _newest_before_its_first_chunk() -> Run | None:
    for key in reversed(_runs.STARTED.get()):
        run = _run_ids.open_runs.get(key)
        if run and run.call.is_reader_away is None:
            return run
    return None


def _origin_of_run(run: Run) -> Origin:
    return Origin(
        run.call.meters,
        run.call,
        run.scope.step,
        run.scope.tags,
        error_bases=_refusals.BASES,
        note_refusal=run.scope.note_refusal,
        note_watched=partial(_note_watched, run),
    )


def _next_of(prompts: Prompts) -> Run:
    """A text model sends all of a batch as its first run, in one request or in many."""
    return next((run for run in prompts.runs if not run.call.is_answered), prompts.runs[-1])


def _note_watched(run: Run) -> None:
    """A text model's request may hold the later prompts too, so it reserves for itself alone."""
    if run.prompts and run.prompts.is_text:
        run.prompts.watched.add(run)
        for other in run.prompts.runs:
            if other not in run.prompts.watched:
                other.call.drop()


def _origin_of_stray(manager: Any) -> Origin | None:
    if manager is None and not _scope.is_in_a_block_or_step():
        return None
    scope = _scope.here(manager=manager)
    if all(meter.watch == "off" for meter in scope.templates):
        return None
    return Origin(
        _meters_of_stray(scope),
        step=scope.step,
        tags=scope.tags,
        error_bases=_refusals.BASES,
        note_refusal=scope.note_refusal,
    )


def _meters_of_stray(scope: _scope.Scope) -> Sequence[Meter]:
    try:
        return scope.meters()
    except Exception as error:
        if not any(meter.watch == "all" for meter in scope.templates):
            return scope.templates  # They do not count the request, and only warn of it.
        # The watcher takes any other kind of error for a fault of its own, and sends the request.
        message = (
            f"The budget function failed with {type(error).__name__}, so a request was not sent."
        )
        raise scope.to_raise(BudgetError(message)) from error


add_finder(_find_origin)
