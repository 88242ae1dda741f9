"""Standard output, errors and questions."""

import os
import sys

from .._report.table import Table, visible
from .._report.text import as_text

PROGRAM = "executionkit-cost"


def show(content: str | Table) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    text = content if isinstance(content, str) else as_text(content, encoding)
    try:
        print(text.removesuffix("\n").encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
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
