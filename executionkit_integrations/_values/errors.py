"""Our errors and our warning category."""

from datetime import datetime
from functools import cache
from typing import Any, Self, TypeVar


class CostWarning(UserWarning):
    """A total may differ from the bill. The message says why, and what to do."""


class BudgetError(Exception):
    """The base of every error that a budget raises."""

    def __copy__(self) -> Self:
        return rebuild(type(self), self.args, vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        # The process that loads this may lack the framework, so it gets our own class and no reply.
        plain: Any = _plain_class(self)
        state = {name: value for name, value in vars(self).items() if name != "response"}
        return plain.__new__, (plain, *self.args), state


class BudgetExceededError(BudgetError):
    """A budget has reached its cap, or has too little left for a call.

    A task queue that keeps only the message, as Celery's JSON results do, rebuilds it with None
    in every attribute.

    Attributes:
        budget: The name of the budget that stopped the call; None if it has none.
        max_cost: Its cap in force.
        spent: What it has spent in this period.
        resets_at: When every spent cap has renewed; None if no new period would help.
        response: The framework's reply, on the error of the call that paid for it.
    """

    response: Any = None

    def __init__(
        self,
        message: str = "The budget is spent.",
        *,
        budget: str | None = None,
        max_cost: float | None = None,
        spent: float | None = None,
        resets_at: datetime | None = None,
    ) -> None:
        super().__init__(message)
        self.budget = budget
        self.max_cost = max_cost
        self.spent = spent
        self.resets_at = resets_at


class UnknownModelError(BudgetError):
    """The model has no rate, so the call was not sent."""


class BudgetBusyError(BudgetError):
    """Running calls hold what is left and waiting did not free it, so the call was not sent."""


class StoreUnavailableError(BudgetError):
    """The store cannot be used, so the call was not sent or the totals were not read."""


_Error = TypeVar("_Error", bound=BudgetError)


def recast(error: _Error, *bases: Any) -> _Error:
    """Copy an error into a subclass that is also one of a framework's own."""
    copy: _Error = rebuild(_subclass(_plain_class(error), *bases), error.args, vars(error))
    copy.__cause__ = error.__cause__
    return copy


def missing_extra(extra: str, package: str) -> ImportError:
    return ImportError(
        f"This needs {package}, from the {extra!r} extra. Install it with: "
        f'pip install "executionkit-integrations[{extra}]"'
    )


def _plain_class(error: BudgetError) -> type:
    """Its class, or the one that it had before it was recast."""
    return getattr(error, "_plain", type(error))


@cache
def _subclass(plain: type, *bases: type) -> type[Any]:
    # With the plain class's name and module, a task queue rebuilds it as the plain class.
    members = {"_plain": plain, "__module__": plain.__module__}
    return type(plain.__name__, (plain, *bases), members)


def rebuild(kind: type[_Error], args: tuple[Any, ...], state: dict[str, Any]) -> _Error:
    """An error with these attributes, whatever arguments its class's constructor takes."""
    error = kind.__new__(kind, *args)
    vars(error).update(state)
    return error
