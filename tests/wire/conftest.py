import asyncio
import threading
import time

import anyio
import pytest


@pytest.fixture
def backoffs(monkeypatch):
    """Skips the SDKs' waits between retries, and lists them."""
    waits = []

    def shortened(sleep):
        def short_sleep(seconds, *args):
            if threading.current_thread().name == "cost-keeper":  # An earlier test's.
                return sleep(seconds)
            if seconds >= 0.2:
                waits.append(seconds)
            return sleep(min(seconds, 0.001), *args)

        return short_sleep

    for module in (time, asyncio, anyio):
        monkeypatch.setattr(module, "sleep", shortened(module.sleep))
    return waits
