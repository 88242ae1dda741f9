"""An interrupt at any line of the core leaves no reservation, and counts nothing twice."""

import gc
import itertools
import sys
from pathlib import Path

import pytest

import executionkit_integrations
from executionkit_integrations import CostTracker
from tests.core.calls import end, metered, new_call

PACKAGE = str(Path(executionkit_integrations.__file__).parent)


def interrupted_at(line_number, work):
    """Returns False if the work has fewer lines."""
    lines = itertools.count()

    def trace(frame, event, argument):
        # Python ignores an interrupt in a finalizer, so those are left alone.
        is_finalizer = frame.f_code.co_qualname.startswith("Call.__del__")
        if is_finalizer or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == line_number:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return next(lines) > line_number


@pytest.mark.filterwarnings("ignore::executionkit_integrations.CostWarning")
@pytest.mark.matrix
def test_an_interrupt_at_any_line_of_a_call():
    company = CostTracker(name="acme", max_cost=10**6)
    handler = metered(company.child("ann").child(max_cost=10**6), stop="next_call")

    def call():
        made = new_call(handler)
        made.start()
        end(made, 100)

    call()
    gc.collect()
    gc.freeze()  # So that each collection below is quick.
    for line_number in itertools.count():
        before = company.usage.llm_calls
        if not interrupted_at(line_number, call):
            break
        gc.collect()
        assert (company.reserved, handler.tracker.reserved) == (0, 0), line_number
        assert company.usage.llm_calls - before in (0, 1), line_number
        assert company.total_cost == handler.tracker.total_cost, line_number
    assert line_number > 100
