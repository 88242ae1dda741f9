"""What a tracker tells its readers and listeners."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from .usage import Usage


@dataclass(frozen=True, slots=True)
class Status:
    """A budget's current period, read at one moment. The fields are as on `CostTracker`."""

    name: str | None
    total_cost: float
    estimated_part: float
    reserved: float
    remaining: float | None
    max_cost: float | None
    usage: Usage
    resets_at: datetime | None


@dataclass(frozen=True, slots=True)
class CallRecord:
    """One settled call or charge. It holds no prompt and no reply.

    Attributes:
        model: The model that the reply names, or else the one asked for; "" for a charge.
        rate_key: The key of the rates used: "*" for those that cover every model, and None
            for a charge or an unpriced call.
        step: The graph node, agent or tool that made the call; "" if none.
        estimated: Whether `cost` is an estimate.
    """

    model: str
    rate_key: str | None
    step: str
    tags: tuple[str, ...]
    usage: Usage
    cost: Decimal
    estimated: bool
