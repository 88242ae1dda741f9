"""What both frameworks' handlers share: their arguments, their cap and their `with` blocks."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import wraps
from types import TracebackType
from typing import Any, ClassVar, ParamSpec, Self, get_args

from .._pricing.price_list import PriceList, RatesArgument
from .._providers.tokens import Tokenizer
from .._tracker import notices
from .._tracker.check import Stop
from .._tracker.executionkit_tracker import as_our_tracker
from .._tracker.tracker import CostTracker
from .._values.errors import BudgetError, BudgetExceededError
from .._values.labels import checked_labels
from .._values.money import Amount, format_amount, parse_amount, to_float, to_units
from . import threads
from .block import Block, each_block
from .meter import Meter, Watch

_P = ParamSpec("_P")
_Labels = Mapping[str, str]
_TRACKERS_OPTIONS = (
    "name",
    "per",
    "timezone",
    "store",
    "store_timeout",
    "on_store_error",
    "retention_days",
)


def refuses_trackers_options(construct: Callable[_P, None]) -> Callable[_P, None]:
    """For a constructor. Python's own error for these keywords would not say where they belong."""

    @wraps(construct)
    def check_and_construct(*args: _P.args, **kwargs: _P.kwargs) -> None:
        misplaced = ", ".join(f"{name}=..." for name in _TRACKERS_OPTIONS if name in kwargs)
        if misplaced:
            raise TypeError(
                f"{type(args[0]).__name__} leaves periods, names and stores to its tracker. "
                f"Pass tracker=CostTracker({misplaced}), with max_cost in it too."
            )
        construct(*args, **kwargs)

    return check_and_construct


class Metered:
    """Counts calls at the user's rates and caps them. The public classes describe its arguments."""

    _USAGE_ADVICE: ClassVar[str] = "its reply gave no usage."

    @refuses_trackers_options
    def __init__(
        self,
        tracker: object = None,
        *,
        input_rate: Amount | None = None,
        output_rate: Amount | None = None,
        embedding_rate: Amount | None = None,
        rates: RatesArgument | None = None,
        max_cost: Amount | None = None,
        stop: Stop = "at_limit",
        max_wait: float = 120.0,
        tokenizer: Tokenizer | None = None,
        raise_on_exit: bool = True,
        tokenizer_margin: Amount | None = None,
        watch: Watch = "all",
        stream_usage: bool = True,
        labels: _Labels | Callable[[Any], _Labels] | None = None,
    ) -> None:
        tracker, texts = self._take_functions(tracker, labels)
        prices = PriceList(input_rate, output_rate, embedding_rate, rates)
        _check_choice("stop", stop, get_args(Stop))
        _check_choice("watch", watch, get_args(Watch))
        if tokenizer is not None and not callable(tokenizer):
            raise TypeError("tokenizer must be a function of a text, such as encoding.encode.")
        margin = None
        if tokenizer_margin is not None:
            if tokenizer is None:
                raise ValueError("tokenizer_margin vouches for a tokenizer. Give tokenizer= too.")
            margin = float(parse_amount(tokenizer_margin, "tokenizer_margin"))
        self._owns_tracker = tracker is None
        self._tracker = CostTracker() if tracker is None else as_our_tracker(tracker)
        self._meter = Meter(
            self._tracker._budget,
            prices,
            stop=stop,
            watch=watch,
            labels=checked_labels(texts),
            stream_usage=stream_usage,
            max_wait=float(parse_amount(max_wait, "max_wait")),
            tokenizer=tokenizer,
            tokenizer_margin=margin,
            usage_advice=self._USAGE_ADVICE,
        )
        self._raise_on_exit = raise_on_exit
        if max_cost is not None:
            self._set_cap(max_cost)
        threads.PATCHES.install()
        self._meter.keep_watching()

    def _take_functions(self, tracker: object, labels: Any) -> tuple[object, Any]:
        """A subclass that picks these for each call keeps the functions, and returns None."""
        return tracker, labels

    @property
    def tracker(self) -> CostTracker:
        return self._tracker

    @property
    def max_cost(self) -> float | None:
        """The cap that was given here. It can be set."""
        if self._owns_tracker:
            return self.tracker.max_cost
        return None if self._meter.ceiling is None else to_float(self._meter.ceiling)

    @max_cost.setter
    def max_cost(self, value: Amount | None) -> None:
        self._set_cap(value)
        ceiling, cap = self._meter.ceiling, self._meter.budget.max_cost
        if ceiling is not None and cap is not None and cap < ceiling:
            self._meter.warn(
                f"The tracker's own max_cost={format_amount(cap)} still holds, as it is lower. "
                "To raise it, set handler.tracker.max_cost."
            )

    def _set_cap(self, value: Amount | None) -> None:
        budget = self._meter.budget
        if self._owns_tracker:
            self.tracker.max_cost = value
        elif value is not None and (budget.per or budget.client.is_shared):
            raise ValueError(
                "max_cost here would cap all that this tracker has stored or spent in its period, "
                "not this run. Pass tracker.child(max_cost=...) as the tracker instead."
            )
        else:
            self._meter.ceiling = None if value is None else to_units(value, "max_cost")

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a model must stay under the same cap.


class Handler(Metered):
    """A framework's handler. `with handler:` covers that framework's calls in the block."""

    _BLOCK: ClassVar[ContextVar[Block | None]]
    _BLOCK_TYPE: ClassVar[type[Block]] = Block

    def __enter__(self) -> Self:
        self._meter.keep_watching()
        threads.PATCHES.install()
        block = self._BLOCK_TYPE(self, self._BLOCK.get())
        block.enter()
        self._BLOCK.set(block)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        innermost = self._BLOCK.get()
        block, innermost = innermost.leave(self) if innermost else (None, None)
        if block is None:
            return  # A generator is ending in a context that never had its block.
        self._BLOCK.set(innermost)
        swallowed = block.refusals.take()
        if swallowed and error is None and self._raise_on_exit:
            for outer in each_block([innermost]):
                if outer.refusals.swallowed is swallowed:
                    outer.refusals.swallowed = None  # The caller may catch it between the blocks.
            raise swallowed

    async def __aenter__(self) -> Self:
        notices.collect_unawaited()
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.__exit__(kind, error, traceback)
        finally:
            await notices.await_unawaited()

    def _is_concerned_by(self, error: BudgetError) -> bool:
        """Whether this handler's blocks raise the error if it is swallowed: it is their own."""
        if isinstance(error, BudgetExceededError):
            return self._meter.is_stopped_by(error)
        return not self._meter.is_observer


def _check_choice(argument: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{argument} must be one of {listed}, not {value!r}.")
