"""What a tracker tells its readers and listeners."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

from .usage import Usage


@dataclass(frozen=True, slots=True)
class Status:
    """A budget's current period, read at one moment.

    The fields are as on `CostTracker`, but `max_cost` is the cap in force: the override or else
    the tracker's `max_cost`, plus credits. `projected` is the period's total at the pace so far,
    and None with no `per`.
    """

    name: str | None
    total_cost: float
    estimated_part: float
    reserved: float
    remaining: float | None
    max_cost: float | None
    usage: Usage
    resets_at: datetime | None
    projected: float | None = field(default=None, compare=False)  # It moves with the clock.


@dataclass(frozen=True, slots=True)
class CallRecord:
    """One settled call or charge. It holds no prompt and no reply.

    Attributes:
        model: The model that the reply names, or else the one asked for; "" for a charge.
        rate_key: The key of the rates used: "*" for those that cover every model, and None
            for a charge or an unpriced call.
        step: The graph node, agent or tool that made the call; "" if none.
        estimated: Whether `cost` is an estimate.
        id: Unique to this cost, and the same for every subscriber that hears of it.
        time: When the call began, in UTC.
        budget: The path of its innermost named budget, as reports show it; None if it has none.
        run_id: The framework's id of the call; None if it has none.
        response_id: The provider's id of the reply; None if none reached us.
        labels: Those that its handler or its charge was given.
        after: The tools whose results were new in its request.
    """

    model: str
    rate_key: str | None
    step: str
    tags: tuple[str, ...]
    usage: Usage
    cost: Decimal
    estimated: bool
    # Two records are equal if they cost the same for the same work, so these are not compared.
    id: str = field(default="", compare=False)
    time: datetime = field(default=datetime.fromtimestamp(0, UTC), compare=False)
    budget: str | None = field(default=None, compare=False)
    run_id: str | None = field(default=None, compare=False)
    response_id: str | None = field(default=None, compare=False)
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    after: tuple[str, ...] = field(default=(), compare=False)
