"""One budget's place in its tree, and its settings. `CostTracker` is its public face."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from .._values.money import to_float
from .._values.names import DEFAULT_NAME, budget_key, root_of
from .._values.periods import Calendar, Per, Slot
from .._values.records import Status
from ..stores._types import Account, Balance, Label
from .client import StoreClient
from .waits import Work, run_sync

BudgetId = tuple[str, str]  # A store's identity and a budget's key. It keeps neither alive.

ASSUMED_LIMIT = 4096
_ASSUMED_REPLY = 256
_MOST_MODELS = 256
_LARGEST_INPUT_SCALE = 2.0


class History:
    """What past calls say of the next, by model. Threads may lose an update, which is harmless."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, int, int]] = {}  # Replies: count, total and longest.
        self._input_scales: dict[str, float] = {}
        self._paid_substitutes: dict[str, str] = {}

    def add_reply(self, model: str, tokens: int) -> None:
        count, total, longest = self._seen.get(model, (0, 0, 0))
        if count or len(self._seen) < _MOST_MODELS:
            self._seen[model] = (count + 1, total + tokens, max(longest, tokens))

    def mean_reply(self, model: str) -> int:
        count, total, _ = self._seen.get(model, (1, _ASSUMED_REPLY, 0))
        return round(total / count)

    def assumed_limit(self, model: str) -> int:
        """The output to reserve for a call that has no limit."""
        _, _, longest = self._seen.get(model, (0, 0, 0))
        return max(longest, ASSUMED_LIMIT)

    def set_input_scale(self, model: str, scale: float) -> None:
        if model in self._seen or len(self._input_scales) < _MOST_MODELS:
            # On a short prompt, hidden tokens give a ratio that would not hold for a long one.
            self._input_scales[model] = min(scale, _LARGEST_INPUT_SCALE)

    def input_scale(self, model: str) -> float:
        """The input that the provider counted, over our estimate of it."""
        return self._input_scales.get(model, 1.0)

    def set_paid_substitute(self, free_model: str, served: str | None) -> None:
        if served is None:
            self._paid_substitutes.pop(free_model, None)
        elif free_model in self._paid_substitutes or len(self._paid_substitutes) < _MOST_MODELS:
            self._paid_substitutes[free_model] = served

    def paid_substitute(self, free_model: str) -> str | None:
        """The paid model that answered the last call to this free one, as a gateway's may."""
        return self._paid_substitutes.get(free_model)


@dataclass(frozen=True, slots=True)
class Tree:
    """What a root budget passes on to all its descendants."""

    calendar: Calendar
    retention_seconds: int
    call_retention_seconds: int
    allows_when_down: bool
    history: History = field(default_factory=History)


class Budget:
    def __init__(
        self,
        name: str | None,
        per: Per | None,
        tree: Tree,
        client: StoreClient,
        parent: "Budget | None" = None,
    ) -> None:
        self.name = name
        self.per = per
        self.tree = tree
        self.client = client
        self.ancestors: tuple[Budget, ...] = parent.upwards() if parent else ()
        above = parent.key if parent and parent.client is client else None
        self.key: str = budget_key(above, DEFAULT_NAME if name is None else name)
        self.root = root_of(self.key)
        named_above = parent.named if parent else None
        # The key of the innermost budget that has a name, from this one up.
        self.named: str | None = self.key if name is not None else named_above
        self.max_cost: int | None = None  # As the code set it. The store may override it.
        self.label: Label | None = None
        # A tracker that was never given a cap may be a script's, beside workers that have one.
        self.may_replace_label = False
        self.listeners: Any = None  # Kept alive here, as all else refers to them weakly.

    def upwards(self) -> tuple["Budget", ...]:
        """This budget, then its ancestors."""
        return (self, *self.ancestors)

    @property
    def top(self) -> "Budget":
        """The root of the tree. If any budget on the way up is in a shared store, this one is."""
        return self.upwards()[-1]

    @property
    def id(self) -> BudgetId:
        return self.client.identity, self.key

    def set_max_cost(self, max_cost: int | None) -> None:
        self.max_cost, self.may_replace_label = max_cost, True
        self.set_label()

    def set_label(self) -> None:
        self.label = Label(self.max_cost, self.per, str(self.tree.calendar.zone))

    def account(self, slot: Slot) -> Account:
        return self.key, slot.period(self.per)

    def resets_at(self, slot: Slot) -> datetime | None:
        return self.tree.calendar.end_of(slot, self.per)

    def title(self) -> str:
        """How messages speak of this budget."""
        if self.name is None:
            return "The run's budget" if self.ancestors else "The budget"
        above = [budget.name for budget in reversed(self.ancestors) if budget.name is not None]
        return f"Budget {self.name!r}" + (f" (in {'/'.join(above)!r})" if above else "")

    def balance(self) -> Balance:
        return run_sync(self.client.read(self.root, [self.account(self.tree.calendar.now())]))[0]

    def status(self) -> Work[Status]:
        slot = self.tree.calendar.now()
        balances: dict[Budget, Balance] = {}
        for client in dict.fromkeys(budget.client for budget in self.upwards()):
            group = [budget for budget in self.upwards() if budget.client is client]
            found = yield from client.read(
                group[0].root, [budget.account(slot) for budget in group]
            )
            balances.update(zip(group, found, strict=True))
        caps = {budget: each.cap_in_force(budget.max_cost) for budget, each in balances.items()}
        left = [
            cap - balances[budget].spent - balances[budget].reserved
            for budget, cap in caps.items()
            if cap is not None
        ]
        own, own_cap = balances[self], caps[self]
        projected = self.tree.calendar.projected(own.spent, slot, self.per)
        return Status(
            name=self.name,
            total_cost=to_float(own.spent),
            estimated_part=to_float(own.tally.estimated),
            reserved=to_float(own.reserved),
            remaining=to_float(max(0, min(left))) if left else None,
            max_cost=None if own_cap is None else to_float(own_cap),
            usage=own.tally.usage,
            resets_at=self.resets_at(slot),
            projected=None if projected is None else to_float(projected),
        )
