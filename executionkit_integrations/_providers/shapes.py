"""Names that have moved."""

from .counts import grounded_searches, read_usage
from .fields import amount, part

__all__ = ["amount", "grounded_searches", "part", "read_usage"]
