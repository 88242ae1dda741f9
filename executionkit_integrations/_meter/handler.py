"""What both frameworks' handlers share: their arguments, their cap and their `with` blocks."""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import Any, ClassVar, Self

from .._pricing.price_list import PriceList, RatesArgument
from .._providers.estimate import Tokenizer
from .._tracker.budget import caps_edition
from .._tracker.executionkit_tracker import as_our_tracker
from .._tracker.tracker import CostTracker
from .._values.errors import BudgetError, BudgetExceededError
from .._values.money import Amount, format_amount, parse_amount, to_float, to_units
from .meter import STOPS, Meter, Stop


class Metered:
    """Something that counts calls at the user's rates and caps them.

    Args:
        tracker: The budget to count in: our `CostTracker`, or ExecutionKit's. Default: a new one.
        input_rate: The price of one input token, for models that `rates` does not list.
        output_rate: The price of one output token, likewise.
        embedding_rate: The price of one embedded token; 0 if they are free.
        rates: One `Rates` or pricing function, or a mapping of them by model.
        max_cost: The cap. With a tracker, a ceiling on that tracker's total.
        stop: "at_limit" raises as soon as the cap is reached, "next_call" at the next call's
            start, and "before_limit" before any call that could pass it.
        max_wait: The seconds that a call waits for others' reservations while none settles.
        tokenizer: For estimates: from a text to its tokens, or to their number.
        raise_on_exit: Whether a `with` block raises a refusal that the framework swallowed.
    """

    _USAGE_ADVICE: ClassVar[str] = "its reply gave no usage."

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
    ) -> None:
        prices = PriceList(input_rate, output_rate, embedding_rate, rates)
        if stop not in STOPS:
            raise ValueError(f"stop must be one of {', '.join(map(repr, STOPS))}, not {stop!r}.")
        if tokenizer is not None and not callable(tokenizer):
            raise TypeError("tokenizer must be a function of a text, such as encoding.encode.")
        wait = float(parse_amount(max_wait, "max_wait"))
        self._owns_tracker = tracker is None
        self._tracker = CostTracker() if tracker is None else as_our_tracker(tracker)
        self._meter = Meter(
            self._tracker._budget, prices, stop, wait, tokenizer, self._USAGE_ADVICE
        )
        self._raise_on_exit = raise_on_exit
        if max_cost is not None:
            self._set_cap(max_cost)

    @property
    def tracker(self) -> CostTracker:
        return self._tracker

    @property
    def max_cost(self) -> float | None:
        """The cap that was given here. It can be set."""
        if self._owns_tracker:
            return self._tracker.max_cost
        return None if self._meter.ceiling is None else to_float(self._meter.ceiling)

    @max_cost.setter
    def max_cost(self, value: Amount | None) -> None:
        self._set_cap(value)
        ceiling, cap = self._meter.ceiling, self._meter.budget.cap
        if ceiling is not None and cap is not None and cap < ceiling:
            self._meter.warn(
                f"The tracker's own max_cost={format_amount(cap)} still holds, as it is lower. "
                "To raise it, set handler.tracker.max_cost."
            )

    def _set_cap(self, value: Amount | None) -> None:
        budget = self._meter.budget
        if self._owns_tracker:
            self._tracker.max_cost = value
        elif value is not None and (budget.per or budget.ledger.is_shared):
            raise ValueError(
                "max_cost here would cap all that this tracker has stored or spent in its period, "
                "not this run. Pass tracker.child(max_cost=...) as the tracker instead."
            )
        else:
            self._meter.ceiling = None if value is None else to_units(value, "max_cost")
            caps_edition.renew()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a model must stay under the same cap.


class Block:
    """One `with handler:` that is in force, and those around it."""

    __slots__ = ("handler", "listener", "meters", "outer", "swallowed")

    def __init__(self, handler: "Handler", outer: "Block | None") -> None:
        self.handler = handler
        self.outer = outer
        around = outer.meters if outer else ()
        meter = handler._meter
        self.meters: tuple[Meter, ...] = (*(each for each in around if each is not meter), meter)
        # An adapter sets this when an outermost call returns normally after a refusal,
        # and clears it when a refusal reaches the caller.
        self.swallowed: BudgetError | None = None
        self.listener: Any = None  # What stands for the block in its framework, if anything.

    def outwards(self) -> Iterator["Block"]:
        """This block, then those around it."""
        block: Block | None = self
        while block:
            yield block
            block = block.outer

    def is_concerned_by(self, error: BudgetError) -> bool:
        """Another handler's own cap is no business of this block."""
        if not isinstance(error, BudgetExceededError):
            return True
        return any(
            (guard.budget.name, to_float(cap)) == (error.budget, error.max_cost)
            for leg in self.handler._meter.route.legs
            for guard in leg.guards
            if (cap := guard.cap()) is not None
        )


class Handler(Metered):
    """A framework's handler. `with handler:` covers that framework's calls in the block."""

    _BLOCK: ClassVar[ContextVar[Block | None]]

    def __enter__(self) -> Self:
        self._set_block(Block(self, self._BLOCK.get()))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block = self._BLOCK.get()
        # A generator can be closed in another context than the one that it entered in.
        if block is None or block.handler is not self:
            return
        self._set_block(block.outer)
        if block.swallowed and error is None and self._raise_on_exit:
            for outer in block.outwards():
                if outer is not block and outer.swallowed is block.swallowed:
                    outer.swallowed = None  # The caller may catch it between the two blocks.
            raise block.swallowed

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)

    def _set_block(self, block: Block | None) -> None:
        self._BLOCK.set(block)


def outermost_first(
    block: Block | None, attached: Sequence[Meter], earlier: Sequence[Block] = ()
) -> Sequence[Meter]:
    """Blocks from the outside in, then attached handlers, those on deeper budgets last.

    Args:
        earlier: Blocks that the call's run began in, and that may have ended since.
    """
    in_blocks = block.meters if block else ()
    for each in reversed(earlier):
        in_blocks = (*(meter for meter in each.meters if meter not in in_blocks), *in_blocks)
    if not attached:
        return in_blocks
    others = [meter for meter in dict.fromkeys(attached) if meter not in in_blocks]
    return (*in_blocks, *sorted(others, key=lambda meter: len(meter.budget.ancestors)))
