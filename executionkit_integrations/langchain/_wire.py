"""Tells the watcher which run an HTTP request belongs to, or which handlers cover it."""

from functools import partial
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config

from .._providers.fields import part
from .._wire import Claim, add_finder, install
from . import _refusals, _run_ids, _runs
from ._events import Listener
from ._internals.wire import sender
from ._runs import Run
from ._scope import BLOCK, blocks_for, meters_for, step_of

__all__ = ["install"]


def _find_claim() -> Claim | None:
    found = sender()
    run = None if found.is_callback else _sending_run(found.manager)
    return _claim_of_run(run) if run else _claim_of_stray(found.manager)


def _sending_run(manager: Any) -> Run | None:
    on_stack = _run_ids.find(manager.run_id, manager) if manager else None
    # A stream may send from a task or a thread of its own, whose stack does not show the run.
    # Between a run's start and its first chunk, no other code runs in the run's context.
    started = filter(None, map(_run_ids.open_runs.get, reversed(_runs._STARTED.get())))
    newest = next((run for run in started if run.call.is_reader_away is None), None)
    if newest and (on_stack is None or (newest.outer is on_stack and newest.prompts is None)):
        return newest
    return on_stack


def _claim_of_run(run: Run) -> Claim:
    blocks = blocks_for(run.listeners, run.block)
    return Claim(
        run.call.meters,
        run.call,
        run.request.step,
        error_bases=_refusals._BASES,
        note_refusal=partial(_refusals.follow, blocks=blocks, run_id=run.parent_id),
        note_watched=partial(_pay_for_its_batch, run),
    )


def _pay_for_its_batch(run: Run) -> None:
    """A text model sends all the prompts of a batch as its first run, which so pays for them."""
    if run.prompts and run.prompts.is_text:
        for other in run.prompts.runs:
            if other is not run:
                other.call.release()


def _claim_of_stray(manager: Any) -> Claim | None:
    config = var_child_runnable_config.get() or {}
    callbacks = config.get("callbacks")
    handlers = [*(part(callbacks, "handlers") or ()), *(part(manager, "handlers") or ())]
    listeners = [each for each in handlers if isinstance(each, Listener)]
    meters = meters_for(listeners, BLOCK.get())
    if not meters:
        return None
    blocks, run_id = blocks_for(listeners, BLOCK.get()), part(callbacks, "parent_run_id")
    return Claim(
        meters,
        step=step_of(config.get("metadata") or {}, None),
        error_bases=_refusals._BASES,
        note_refusal=partial(_refusals.follow, blocks=blocks, run_id=run_id),
    )


add_finder(_find_claim)
