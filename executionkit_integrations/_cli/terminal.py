"""Standard output, errors, questions and progress."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

from .._report.table import Table, visible
from .._report.text import as_text, writable

PROGRAM = "executionkit-cost"

_REDRAW_SECONDS = 0.5

T = TypeVar("T")


class Progress:
    """While its block lasts, a line on a terminal says how far a long task has come.

    A thread draws it, so that it also moves while the store works on one long query.
    """

    def __init__(self, task: str) -> None:
        self._task = task
        self._count = 0
        self._done = threading.Event()
        self._drawer = threading.Thread(target=self._draw, daemon=True)

    def __enter__(self) -> Self:
        self._drawer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._drawer.join()

    def counting(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self._count += 1
            yield item

    def _draw(self) -> None:
        began, line = time.monotonic(), ""
        while sys.stderr.isatty() and not self._done.wait(_REDRAW_SECONDS):
            count = f" {self._count:,} so far," if self._count else ""
            line = f"{self._task}:{count} {time.monotonic() - began:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)


def show(content: str | Table) -> None:
    text = content if isinstance(content, str) else as_text(content)
    try:
        print(writable(text.removesuffix("\n")), flush=True)
    except OSError as error:
        # Python flushes once more at exit, which would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # A closed pipe is no failure: its reader, such as `head`, has all that it wants.
        if not isinstance(error, BrokenPipeError):
            raise OSError(f"The report could not be written: {error.strerror}.") from error


def complain(message: str) -> None:
    print(f"{PROGRAM}: {visible(message)}", file=sys.stderr)


def confirm(question: str) -> bool:
    """The answer is no unless the user says yes, so also when there is nobody to ask."""
    print(f"{visible(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    try:
        return input().strip().lower() in ("y", "yes")
    except EOFError:
        print(file=sys.stderr)
        return False
