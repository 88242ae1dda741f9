"""Background threads, for code that may also run while Python exits."""

import sys
import threading
from collections.abc import Callable


def start_daemon(name: str, work: Callable[[], None]) -> bool:
    """Returns False if no thread can start now."""
    if sys.is_finalizing():  # Python 3.11 would wait for the thread for ever.
        return False
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True
