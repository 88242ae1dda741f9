"""One budget's place in its tree, and its settings. `CostTracker` is its public face."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from .._values.money import to_float
from .._values.names import DEFAULT_NAME, budget_key
from .._values.periods import KINDS, Calendar, Per, Slot
from .._values.records import Status
from .._values.usage import Tally
from ..stores._base import Account, Label
from .ledger import Ledger

_ASSUMED_LIMIT = 4096
_ASSUMED_REPLY = 256
_MOST_MODELS = 256


class Replies:
    """The lengths of the replies seen, by model. A lost update only blurs an estimate."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, int, int]] = {}

    def add(self, model: str, tokens: int) -> None:
        count, total, largest = self._seen.get(model, (0, 0, 0))
        if count or len(self._seen) < _MOST_MODELS:
            self._seen[model] = (count + 1, total + tokens, tokens if tokens > largest else largest)

    def mean(self, model: str) -> int:
        count, total, _ = self._seen.get(model, (1, _ASSUMED_REPLY, 0))
        return round(total / count)

    def assumed_limit(self, model: str) -> int:
        seen = self._seen.get(model)
        return seen[2] if seen and seen[2] > _ASSUMED_LIMIT else _ASSUMED_LIMIT


@dataclass(frozen=True, slots=True)
class Tree:
    """What a root budget passes on to all its descendants."""

    calendar: Calendar
    retention_seconds: int
    allows_when_down: bool
    replies: Replies = field(default_factory=Replies)


class _Edition:
    """Changes after any cap does, so that routes can keep what they have worked out."""

    mark = object()

    def renew(self) -> None:
        self.mark = object()


caps_edition = _Edition()


class Budget:
    def __init__(
        self,
        name: str | None,
        per: Per | None,
        tree: Tree,
        ledger: Ledger,
        parent: "Budget | None" = None,
    ) -> None:
        self.name = name
        self.per = per
        self.kind = KINDS.index(per)
        self.tree = tree
        self.ledger = ledger
        self.ancestors: tuple[Budget, ...] = (parent, *parent.ancestors) if parent else ()
        above = parent.key if parent and parent.ledger is ledger else None
        self.key: str = budget_key(above, DEFAULT_NAME if name is None else name)
        self.root = self.key.partition("/")[0]
        self.cap: int | None = None
        self.label: Label | None = None
        self.listeners: Any = None  # Kept alive here; the ledger refers to them weakly.

    def set_cap(self, cap: int | None) -> None:
        self.cap = cap
        self.label = Label(cap, self.per, str(self.tree.calendar.zone))
        caps_edition.renew()

    def account(self, slot: Slot) -> Account:
        return self.key, slot.periods[self.kind]

    def resets_at(self, slot: Slot) -> datetime | None:
        return self.tree.calendar.end_of(slot, self.per)

    def title(self) -> str:
        """How messages speak of it."""
        if self.name is None:
            return "The run's budget" if self.ancestors else "The budget"
        above = [budget.name for budget in reversed(self.ancestors) if budget.name is not None]
        return f"Budget {self.name!r}" + (f" (in {'/'.join(above)!r})" if above else "")

    def read(self, slot: Slot) -> tuple[Tally, int]:
        return self.ledger.store.read(self.root, [self.account(slot)])[0]

    def status(self) -> Status:
        slot = self.tree.calendar.now()
        wanted = [self, *(budget for budget in self.ancestors if budget.cap is not None)]
        totals: dict[Budget, tuple[Tally, int]] = {}
        for ledger in dict.fromkeys(budget.ledger for budget in wanted):
            group = [budget for budget in wanted if budget.ledger is ledger]
            found = ledger.store.read(group[0].root, [budget.account(slot) for budget in group])
            totals.update(zip(group, found, strict=True))
        left = [
            cap - tally.cost - reserved
            for budget, (tally, reserved) in totals.items()
            if (cap := budget.cap) is not None
        ]
        tally, reserved = totals[self]
        return Status(
            name=self.name,
            total_cost=to_float(tally.cost),
            estimated_part=to_float(tally.estimated),
            reserved=to_float(reserved),
            remaining=to_float(max(0, min(left))) if left else None,
            max_cost=None if self.cap is None else to_float(self.cap),
            usage=tally.usage,
            resets_at=self.resets_at(slot),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"listeners": None}  # Callbacks belong to their process.
