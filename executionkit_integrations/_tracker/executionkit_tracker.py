"""Accepts ExecutionKit's own tracker in place of ours, without importing the package."""

import sys
import threading
import weakref
from typing import Any

from .._values.records import CallRecord
from .tracker import CostTracker

# ExecutionKit's tracker is not thread-safe, so all feeding goes through this lock.
_lock = threading.RLock()
_ours: weakref.WeakKeyDictionary[Any, CostTracker] = weakref.WeakKeyDictionary()


def as_our_tracker(tracker: object) -> CostTracker:
    if isinstance(tracker, CostTracker):
        return tracker
    kit = sys.modules.get("executionkit")
    if kit is None or not isinstance(tracker, kit.CostTracker):
        raise TypeError(
            f"tracker must be a CostTracker, ours or ExecutionKit's, not {type(tracker).__name__}."
        )
    theirs = weakref.ref(tracker)

    def feed(record: CallRecord) -> None:
        usage = record.usage
        with _lock:
            if (target := theirs()) is not None:
                target.add_usage(
                    kit.TokenUsage(usage.input_tokens, usage.output_tokens, usage.llm_calls)
                )

    with _lock:
        if tracker not in _ours:
            _ours[tracker] = CostTracker()
            _ours[tracker].subscribe(feed)
        return _ours[tracker]
