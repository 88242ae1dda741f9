"""Warnings that are given once."""

import logging
import warnings

from .errors import CostWarning

logger = logging.getLogger("executionkit_integrations")

_MOST_REMEMBERED = 256


class WarnOnce:
    """Gives each message once. Call it after settling: a warning may be set to raise."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message in self._given:
            return
        if len(self._given) < _MOST_REMEMBERED:
            self._given.add(message)
            warnings.warn(message, CostWarning, stacklevel=2)
