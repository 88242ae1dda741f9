"""The command line. Start at `commands.py`."""

from .commands import main

__all__ = ["main"]
