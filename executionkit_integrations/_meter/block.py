"""The `with handler:` blocks that are in force. Each framework has a context variable of them."""

from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar, Token
from typing import Any, NamedTuple, Self
from weakref import WeakSet

from .._values.errors import BudgetError
from . import threads
from .refusals import Refusals

# Its value means nothing. A token can be reset only in the context that set it.
_ENTERED: ContextVar[None] = ContextVar("executionkit_entered")


class Block:
    """One `with handler:`, linked to those around it.

    A task or a pool's task that was made inside it keeps it after it has ended. Where that would
    be wrong, the block is switched off, which reaches every context that has it.
    """

    def __init__(self, handler: Any, outer: "Block | None") -> None:
        self.handler = handler  # A `Handler`; None once the block is switched off.
        self.outer = outer
        self.refusals = Refusals()
        self._token: Token[None] | None = None
        self._outer_of_its_handler: Block | None = None
        self._inners_of_its_handler: list[Block] = []
        self._copies: WeakSet[Block] | None = WeakSet()  # Those in threads; None once it ends.

    def outwards(self) -> Iterator["Block"]:
        """This block, then those around it, but for any that are switched off."""
        block: Block | None = self
        while block:
            if block.handler is not None:
                yield block
            block = block.outer

    def copy_for_a_thread(self) -> Self | None:
        """These blocks, each for only as long as it is open, as a thread may serve others later."""
        copy = None
        for block in reversed(list(self.outwards())):
            if block._copies is not None:
                copy = type(self)(block.handler, copy)
                copy.refusals, copy._copies = block.refusals, block._copies
                block._copies.add(copy)
        return copy

    def enter(self) -> None:
        self._token = _ENTERED.set(None)
        self._outer_of_its_handler = self.outer._nearest(self.handler) if self.outer else None
        if self._outer_of_its_handler:
            self._outer_of_its_handler._inners_of_its_handler.append(self)

    def leave(self, handler: object) -> "tuple[Block | None, Block | None]":
        """Returns the block that the handler ends, if any, and the innermost one from now on.

        Generators end their blocks in any order, and in any context.
        """
        block = self._nearest(handler)
        if block is None:
            return None, self
        if block._inners_of_its_handler:
            # This context never had the inner block, as when a web server takes each step of a
            # generator in a new copy of it. Ending the outer one in its place would open the cap.
            block = block._inners_of_its_handler[-1]
        block.close()
        if not block._is_entered_here():
            block.handler = None  # The context that entered it cannot be reached from here.
        if block is self:
            return block, self.outer
        for inner in self.outwards():
            if inner.outer is block:
                inner.outer = block.outer
        return block, self

    def close(self) -> None:
        """Stop covering the threads that were started inside it."""
        copies, self._copies = self._copies, None
        for copy in list(copies or ()):
            copy.handler = copy._copies = None
        if self._outer_of_its_handler and self in self._outer_of_its_handler._inners_of_its_handler:
            self._outer_of_its_handler._inners_of_its_handler.remove(self)

    def _nearest(self, handler: object) -> "Block | None":
        entered = (each for each in self.outwards() if each._token is not None)
        return next((each for each in entered if each.handler is handler), None)

    def _is_entered_here(self) -> bool:
        token, self._token = self._token, None
        try:
            _ENTERED.reset(token)  # type: ignore[arg-type]
        except ValueError:
            return False
        return True


def block_variable(name: str) -> ContextVar[Any]:
    """A framework's innermost block. It reaches tasks, thread pools and threads."""
    variable: ContextVar[Block | None] = ContextVar(name, default=None)

    def copy() -> Block | None:
        block = variable.get()
        return block.copy_for_a_thread() if block else None

    threads.carry(variable, to_a_thread=copy)
    return variable


def each_block(innermost: Iterable[Block | None]) -> list[Block]:
    """These blocks and those around them, each once."""
    return list(dict.fromkeys(each for block in innermost if block for each in block.outwards()))


def handlers_of(innermost: Block | None) -> list[Any]:
    """Outermost first. A handler that has several blocks goes by its innermost."""
    blocks = innermost.outwards() if innermost else ()
    return list(dict.fromkeys(block.handler for block in blocks))[::-1]


def with_handlers(innermost: Block | None, handlers: Iterable[Any]) -> Block | None:
    """These blocks, and inside them one for each of the handlers that has none yet."""
    present = handlers_of(innermost)
    for handler in handlers:
        if handler not in present:
            innermost = Block(handler, innermost)
    return innermost


class Place(NamedTuple):
    """Where some code runs: in these blocks, and in the innermost of these spans that is open."""

    blocks: Sequence[Block]
    spans: Sequence[object]

    def note_refusal(self, error: BudgetError) -> None:
        for block in self.blocks:
            handler = block.handler
            if handler is not None:
                block.refusals.raised(error, self.spans, handler._is_concerned_by(error))

    def note_free_call(self) -> None:
        for block in self.blocks:
            block.refusals.fell_back(self.spans)
