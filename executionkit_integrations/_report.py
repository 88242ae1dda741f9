"""Where the money went."""

from collections.abc import Sequence
from datetime import date

from ._periods import Per, Slot
from .stores._base import Store


class Report:
    pass


def make_report(
    store: Store,
    budget: str,
    slot: Slot,
    per: Per | None,
    by: str | Sequence[str],
    since: date | str | None,
    until: date | str | None,
) -> Report:
    raise NotImplementedError
