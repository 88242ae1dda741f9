"""A model's start and end that no wrap saw: fired by hand, forwarded, or from an unwrapped class.

Nothing is reserved for such a call, as its end may never come.
"""

from collections.abc import Hashable

from .._values.errors import BudgetError
from .._values.names import quoted_model
from .._values.usage import Reply
from . import counted
from .call import Outcome
from .model_run import new_call
from .request import Request
from .run import current_run
from .scope import Scope


def start(scope: Scope, model: str, event_id: Hashable) -> None:
    """Raises a BudgetError if a cap is reached."""
    try:
        for meter in scope.meters:
            if not meter.is_free(model):
                meter.check(f"The call to {quoted_model(model)}")
    except BudgetError as error:
        raise scope.to_raise(error) from error.__cause__
    counted.event_started(event_id, model)


def end(
    scope: Scope, request: Request, outcome: Outcome, event_id: Hashable, result: object
) -> None:
    """Count the call in the budgets that have not. Raises a BudgetError if it reaches a cap."""
    reply = outcome.reply or Reply()
    request.model = counted.model_of_event(event_id) or reply.model
    budgets = counted.budgets_of_event(event_id, reply.total_usage)
    call = new_call(request, scope, budgets)
    if not call.routes:
        return
    budgets |= call.budget_ids
    error = call.finish(outcome)
    counted.note(call)
    if error:
        error.response = result
        if run := current_run():
            run.reached = error
        else:
            raise scope.to_raise(error)
