"""The books and their values, as the tracker imports them."""

from .._books.books import Books
from ..stores._types import Account, Balance, Charge, Hold, Label, Limit, OpenHold, Row

__all__ = ["Account", "Balance", "Books", "Charge", "Hold", "Label", "Limit", "OpenHold", "Row"]
