"""Where totals live: memory, SQLite or Redis, behind one contract."""

from ._base import Store

__all__ = ["Store"]
