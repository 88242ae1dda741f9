"""A fault of the watcher's must never break the user's request."""

from collections.abc import Sequence

from .._meter.meter import Meter
from .._values.errors import BudgetError, CostWarning
from .._values.warn import WarnOnce
from . import messages

_warn_without_a_handler = WarnOnce()


class FaultsAsWarnings:
    """A block that swallows an error and warns these meters, unless the error is meant."""

    def __init__(self, meters: Sequence[Meter] = ()) -> None:
        self.meters = meters

    def __enter__(self) -> "FaultsAsWarnings":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, BudgetError | CostWarning):
            return False
        self.warn(messages.fault(error))
        return True

    def warn(self, message: str) -> None:
        if self.meters:
            messages.warn(self.meters, message)
        else:
            _warn_without_a_handler(message)
