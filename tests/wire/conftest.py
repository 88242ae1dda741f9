import asyncio
import time

import anyio
import pytest


@pytest.fixture
def backoffs(monkeypatch):
    """Skips the SDKs' waits between retries, and lists them."""
    waits = []

    def shortened(sleep):
        def short_sleep(seconds, *args):
            if seconds >= 0.2:
                waits.append(seconds)
            return sleep(min(seconds, 0.001), *args)

        return short_sleep

    for module in (time, asyncio, anyio):
        monkeypatch.setattr(module, "sleep", shortened(module.sleep))
    return waits
