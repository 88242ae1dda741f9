"""Follows refusals through a framework, so that a `with` block can raise one that was swallowed."""

from collections.abc import Iterable

from .._values.errors import BudgetError


class Refusals:
    """The spans that are open in one block, and the refusals that have passed into them.

    A span is a chain, tool, engine or workflow step, known by the framework's id of it.
    """

    def __init__(self) -> None:
        self.swallowed: BudgetError | None = None
        self._paths: dict[object, tuple[object, ...]] = {}  # Each span's ancestors, then itself.
        self._passing: dict[object, BudgetError] = {}  # By the span that each has reached.

    def started(self, span: object, parents: Iterable[object]) -> None:
        self._paths[span] = (*self._path_to(parents), span)

    def ended(self, span: object, is_refused: bool = False) -> None:
        """A span that a refusal has passed into, and that ends in any other way, swallowed it."""
        self._paths.pop(span, None)
        refusal = self._passing.pop(span, None)
        if refusal and not is_refused:
            self.swallowed = refusal

    def raised(self, error: BudgetError, parents: Iterable[object], is_ours: bool) -> None:
        """The error is being raised in the innermost open span among these.

        Args:
            is_ours: Whether it comes from a cap that the block's handler keeps.
        """
        path = self._path_to(parents)
        if not path:
            self.forget()  # No framework stands between the error and the block's own code.
        elif is_ours and path[0] in self._paths:  # Or else it is a branch that outlived its root.
            self._passing[path[-1]] = error

    def fell_back(self, parents: Iterable[object]) -> None:
        """A free call goes in a span that caught a refusal, so it stands in for the refused one."""
        for span in self._path_to(parents):
            self._passing.pop(span, None)

    def forget(self) -> None:
        self._passing.clear()
        self.swallowed = None

    def take(self) -> BudgetError | None:
        """At the block's end. A span that was opened by hand may never have been ended."""
        error = self.swallowed or next(iter(tuple(self._passing.values())), None)
        self.forget()
        return error

    def _path_to(self, parents: Iterable[object]) -> tuple[object, ...]:
        """The first open one, unless a later one lies inside it."""
        path: tuple[object, ...] = ()
        for parent in parents:
            other = self._paths.get(parent, ())
            if other[: len(path)] == path:
                path = other
        return path
