"""The handler that stands for a `with` block in LangChain's runs."""

from typing import Any, Self
from uuid import UUID

from .._errors import BudgetError
from .._handler import Block
from ._events import Listener


class BlockListener(Listener):
    """Stands for a block and those around it, and sees which errors come out of their runs."""

    def __init__(self, block: Block) -> None:
        self._block: Block = block
        self.open_runs: set[UUID] = set()  # The chains and tools that began inside the block.

    @classmethod
    def of(cls, block: Block) -> "BlockListener":
        block.listener = listener = block.listener or cls(block)
        return listener

    def on_chain_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        for block in self._block.outwards():
            block.listener.open_runs.add(run_id)

    def on_chain_end(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        for block in self._block.outwards():
            block.listener.open_runs.discard(run_id)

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
            for block in self._block.outwards():
                if parent_run_id not in block.listener.open_runs:
                    block.swallowed = None  # It has reached the caller.

    on_retriever_start = on_chain_start
    on_retriever_end = on_chain_end
    on_retriever_error = on_chain_error

    def _tool_started(self, run_id: UUID, *args: Any) -> None:
        super()._tool_started(run_id, *args)
        self.on_chain_start(run_id=run_id)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        super().on_tool_end(output, run_id=run_id)
        self.on_chain_end(run_id=run_id)

    def __deepcopy__(self, memo: object) -> Self:
        return self
