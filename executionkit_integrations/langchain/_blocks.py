"""The handler that stands for a `with` block in LangChain's runs."""

from collections.abc import Mapping
from typing import Any, Self
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from .._meter.handler import Block
from .._providers.shapes import part
from .._values.errors import BudgetError
from . import _refusals
from ._events import Listener


class BlockListener(Listener):
    """Stands for a block and those around it, and sees which errors come out of their runs."""

    def __init__(self, block: Block) -> None:
        self._block: Block = block
        self._roots: dict[UUID | None, UUID] = {}  # Of the open chains and tools in the block.

    @classmethod
    def of(cls, block: Block) -> "BlockListener":
        block.listener = listener = block.listener or cls(block)
        return listener

    def may_swallow(self, run_id: UUID | None) -> bool:
        """Whether this run stands between an error and a caller that is still waiting."""
        return self._root_of(run_id) in self._roots

    def _root_of(self, parent_id: UUID | None) -> UUID | None:
        """`with_fallbacks` is missing from its children's parents, but they run in its context."""
        if root := self._roots.get(parent_id):
            return root
        manager = part(var_child_runnable_config.get(), "callbacks")
        return self._roots.get(part(manager, "parent_run_id"))

    def on_chain_start(
        self, *args: Any, run_id: UUID, parent_run_id: UUID | None = None, **kwargs: Any
    ) -> None:
        for block in self._block.outwards():
            block.listener._roots[run_id] = block.listener._root_of(parent_run_id) or run_id

    def on_chain_end(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        for block in self._block.outwards():
            block.listener._roots.pop(run_id, None)

    def on_chain_error(
        self,
        error: BaseException,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        **kwargs: Any,
    ) -> None:
        super().on_chain_error(error, run_id=run_id)
        self.on_chain_end(run_id=run_id)
        if isinstance(error, BudgetError):
            _refusals.follow(error, [self._block], parent_run_id)

    on_retriever_start = on_chain_start
    on_retriever_end = on_chain_end
    on_retriever_error = on_chain_error

    def _tool_started(self, name: str, event: Mapping[str, Any]) -> None:
        super()._tool_started(name, event)
        self.on_chain_start(**event)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        super().on_tool_end(output, run_id=run_id)
        self.on_chain_end(run_id=run_id)

    def __deepcopy__(self, memo: object) -> Self:
        return self
