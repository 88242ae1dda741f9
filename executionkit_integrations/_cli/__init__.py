"""The command line. It runs a command on a store, and gives a failure as one line and a status."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import closing

from .._books.books import Books
from .._pricing.rates_file import FORM
from .._values.errors import StoreUnavailableError
from ..stores._open import open_store
from .arguments import parse
from .budgets import key_meant_by
from .terminal import complain

_STORE_TIMEOUT = 5.0


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. Bad arguments exit with 2."""
    options = parse(argv)
    try:
        store = open_store(_url_of(options.store), timeout=_STORE_TIMEOUT, access=options.access)
        with closing(store):
            books = Books(store)
            options.budget = options.budget and key_meant_by(books, options.budget)
            return options.run(books, options) or 0
    except (StoreUnavailableError, ValueError, ImportError, OSError) as error:
        # Line breaks are spelled out, as they may be a user's, but not those of our own example.
        cause, example, _ = str(error).partition(FORM)
        complain(f"error: {cause}")
        if example:
            print(example.lstrip(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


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
