"""Takes handlers into the worker processes of an ingestion pipeline."""

import multiprocessing
import pickle
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NoReturn

from ..._meter.handler import Handler
from ..._pricing.price_list import PriceList
from ..._values.errors import StoreUnavailableError
from .._scope import BLOCK, handlers_of, nested
from .._spans import Span


class _Travelling(list[Any]):
    """A pipeline's transformations. Where they are unpickled, the `with` blocks come into force."""

    def __init__(self, transformations: list[Any], handlers: list[Handler]) -> None:
        super().__init__(transformations)
        self.original = transformations
        self.handlers = handlers
        self.runs = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (list(self), self.handlers)

    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return deepcopy(self.original, memo)


class _LostPrices(PriceList):
    """Stands in for those of a handler that could not be pickled, so that no call is sent."""

    def find(self, asked: str, served: str = "", embedding: bool = False) -> NoReturn:
        raise StoreUnavailableError(
            "This copy of a LlamaIndexCostHandler cannot count calls, so the call was not sent: "
            "its tracker, tokenizer or pricing function could not be pickled. Define such "
            "functions at the top of a module, and give the store as a URL."
        )


def _arrive(transformations: list[Any], handlers: list[Handler]) -> list[Any]:
    if multiprocessing.parent_process():
        BLOCK.set(nested(handlers))
    return transformations


def enter(span: Span, pipeline: Any, arguments: Mapping[str, Any]) -> None:
    if not span.block or (arguments.get("num_workers") or 0) < 2:
        return
    handlers = handlers_of(span.block)
    if type(pipeline.transformations) is not _Travelling:
        pipeline.transformations = _Travelling(pipeline.transformations, handlers)
    span.work = pipeline.transformations
    span.work.runs += 1
    if span.work.handlers != handlers:
        span.block.handler._meter.warn(
            "One IngestionPipeline is running with num_workers under two `with` blocks at once, "
            "so its workers' calls count in the first. Give each run a pipeline of its own."
        )


def leave(span: Span, pipeline: Any) -> None:
    if travelling := span.work:
        travelling.runs -= 1
        if not travelling.runs and pipeline.transformations is travelling:
            pipeline.transformations = travelling.original


def can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def portable_state(handler: Handler) -> dict[str, Any]:
    """Pickling must succeed: LlamaIndex deletes what it cannot pickle, from the original too."""
    state = vars(handler)
    if can_pickle(state):
        return state
    stand_in = type(handler)(input_rate=0, output_rate=0)
    stand_in._meter.prices = _LostPrices(0, 0, None, None)
    return vars(stand_in)
