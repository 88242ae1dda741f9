"""The output that a stream has shown so far, and whether it has run to a cap."""

import time
from collections.abc import Sequence

from .._providers.estimate import Content
from .._providers.tokens import Tokenizer
from .._tracker.check import Check
from .._tracker.route import Route
from .._tracker.waits import run_sync
from .._values.usage import Tally
from .price import CallPrice

# A cut stream loses its exact usage, so a short reply, such as a tool call, is let finish.
_NEVER_CUT_BELOW_TOKENS = 32
_CHECK_SECONDS = 1.0
_MOST_CHARACTERS_OF_ONE_TOKEN_CHUNKS = 7
_LONGEST_WORD = 200
_FAR_OFF_TOKENS = 100_000


class Stream:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.chunks = 0
        self._tokenizer = tokenizer
        self._uncounted: list[str] = []
        self._counted_tokens = 0
        self._characters = 0
        self._check_at_characters = 0
        self._check_at_time = 0.0

    def add(self, text: str, now: float) -> bool:
        """Returns whether it is time to look at the caps again."""
        if text:
            self.chunks += 1
            self._uncounted.append(text)
            self._characters += len(text)
        return self._characters >= self._check_at_characters or now >= self._check_at_time

    def tokens(self) -> int:
        # Each word is counted once, when it is whole, so that a long stream takes linear time.
        text = "".join(self._uncounted)
        last_word = max(text.rfind(" "), 0)
        if len(text) - last_word > _LONGEST_WORD:  # Some scripts have no spaces.
            last_word = len(text)
        self._uncounted = [text[last_word:]]
        self._counted_tokens += self._count(text[:last_word])
        counted = self._counted_tokens + self._count(text[last_word:])
        if self._tokenizer:
            return counted
        # Most servers send a token at a time, and then the chunks are the better count.
        are_short = self._characters <= self.chunks * _MOST_CHARACTERS_OF_ONE_TOKEN_CHUNKS
        return (
            self.chunks if are_short and counted <= self.chunks * 1.5 else max(counted, self.chunks)
        )

    def caps_reached(self, price: CallPrice, routes: Sequence[Route], output: int) -> list[Check]:
        """The caps at which to cut a stream that has this much output."""
        tokens_left = _FAR_OFF_TOKENS
        reached = []
        for route in routes:
            for check in _cutting_checks(price, route):
                cost = price.cost_of(price.usage_with(output), check.priced_by)
                per_token = price.cost_of(price.usage_with(output + 1), check.priced_by) - cost
                tokens_left = min(tokens_left, (check.left - cost) // max(per_token, 1))
                if cost >= check.left and output >= _NEVER_CUT_BELOW_TOKENS:
                    reached.append(check.after(Tally(cost=cost)))
        # Few tokens are shorter than a character, so the cap is at least this far off.
        ahead = max(tokens_left, _NEVER_CUT_BELOW_TOKENS - output, 1)
        self._check_at_characters = 0 if reached else self._characters + ahead
        self._check_at_time = time.monotonic() + _CHECK_SECONDS
        return reached

    def _count(self, text: str) -> int:
        return Content([text]).likely_tokens(self._tokenizer) if text else 0


def _cutting_checks(price: CallPrice, route: Route) -> list[Check]:
    if not route.hold:
        return []
    # A round trip has no place between two tokens, so a shared store's balances are the start's.
    checks = route.checks if route.client.is_shared else run_sync(route.read())
    return [
        check
        for check in checks
        if check.cap is not None
        and check.payer.stop == "at_limit"
        and not price.is_free(check.priced_by)
    ]
