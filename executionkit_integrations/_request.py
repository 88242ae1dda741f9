"""What an adapter tells the meter about a call that is about to start."""

from collections.abc import Sequence
from dataclasses import dataclass

from ._estimate import Content


@dataclass(slots=True)
class Request:
    model: str  # The name asked for; "" if the model has none.
    content: Content
    output_limit: int | None = None  # For each choice.
    choices: int = 1
    step: str = ""
    tags: Sequence[str] = ()
    embedding: bool = False
    # The lowest output limit that the provider takes, if the adapter can lower the limit.
    lowest_limit: int | None = None
    # Calls that start one after another before any is sent share a batch.
    batch: "Batch | None" = None


@dataclass(slots=True)
class Batch:
    """Only a batch's first call can wait, so it claims room for the others."""

    size: int
    started: int = 0
    room: int = 0  # What is left of the claim.
