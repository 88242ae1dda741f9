"""The wording of failures that all shared stores have in common."""

from .._values.errors import StoreUnavailableError
from ._format import FORMAT_VERSION


class RefusedError(Exception):
    """Its message is a cause for `unavailable`, with what to do about it."""


def unavailable(identity: str, cause: str) -> StoreUnavailableError:
    return StoreUnavailableError(f"The store {identity} cannot be used: {cause.rstrip('.')}.")


def no_answer(seconds: float) -> str:
    """A cause for `unavailable`."""
    return f"it did not answer in {seconds:g} s. Check it, or raise store_timeout"


def newer_format(found: int) -> str:
    """A cause for `unavailable`."""
    return (
        f"its format {found} is newer than format {FORMAT_VERSION}, which this release reads. "
        "It was left untouched. Upgrade executionkit-integrations"
    )


def no_journal(identity: str) -> ValueError:
    return ValueError(
        f"The store {identity} keeps only sums, and no journal of calls. "
        "Use a SQLite or Postgres store for this."
    )
