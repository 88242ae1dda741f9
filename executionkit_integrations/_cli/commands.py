"""Runs a command on a store, and gives its failure as one line and a status."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing

from .._books.books import Books
from .._pricing.rates_file import FORM
from .._values.errors import StoreUnavailableError
from ..stores._contract import Access
from ..stores._open import open_store
from . import changes, reconcile, report, reprice
from .arguments import parse
from .terminal import complain
from .tree import key_meant_by

_STORE_TIMEOUT = 5.0
# Each returns its exit status, or None for 0.
_COMMANDS: dict[str, Callable[[Books, Namespace], int | None]] = {
    "report": report.report,
    "reconcile": reconcile.reconcile,
    "reprice": reprice.reprice,
    "cap": changes.cap,
    "credit": changes.credit,
    "forget": changes.forget,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. Bad arguments exit with 2."""
    options = parse(argv)
    try:
        store = open_store(_url_of(options.store), timeout=_STORE_TIMEOUT, access=_access(options))
        with closing(store):
            books = Books(store)
            options.budget = options.budget and key_meant_by(books, options.budget)
            return _COMMANDS[options.command](books, options) or 0
    except (StoreUnavailableError, ValueError, ImportError, OSError) as error:
        # Line breaks are spelled out, as they may be a user's, but not those of our own example.
        cause, example, _ = str(error).partition(FORM)
        complain(f"error: {cause}")
        if example:
            print(example.lstrip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _access(options: Namespace) -> Access:
    if options.command in ("report", "reconcile"):
        return "read"
    return "create" if options.new else "write"


def _url_of(store: str) -> str:
    could_be_a_server = re.search("[:@=]", os.path.splitdrive(store)[1])
    if os.path.isfile(store) or not could_be_a_server:
        return f"sqlite:///{store}"
    if "://" in store:
        return store
    # The text is not quoted back, as a URL that lacks its scheme may hold a password.
    raise ValueError(
        "STORE is neither a file nor a URL. Check the path of the SQLite file, "
        "or give a URL such as redis://host:6379 or postgresql://host/app."
    )
