"""The contract's values, read from what the scripts return."""

import struct
from collections.abc import Sequence
from dataclasses import replace

from ..._values.usage import Tally
from .._format import LIMB, decode_hold, join
from .._types import Balance, Hold

_MONEY = struct.Struct("<2d")
_TALLY = struct.Struct("<13d")


def read_tallies(packed: bytes) -> list[Tally]:
    return [join(list(map(int, numbers))) for numbers in _TALLY.iter_unpack(packed)]


def read_balance(reply: Sequence[bytes | None]) -> Balance:
    total, reserved, override, credits = reply
    return Balance(
        tally=read_tallies(total)[0] if total else Tally(),
        reserved=_read_money(reserved) if reserved else 0,
        override=_read_money(override) if override else None,
        credits=_read_money(credits) if credits else 0,
    )


def read_lapsed_hold(root: str, record: bytes, shares: Sequence[bytes]) -> Hold:
    """The hold, with only these shares in its estimate."""
    hold = decode_hold(root, record)
    estimate = hold.estimate()
    budgets = {share.decode().partition(" ")[0] for share in shares}
    tallies = {budget: tally for budget, tally in estimate.tallies.items() if budget in budgets}
    return replace(hold, estimate=lambda: replace(estimate, tallies=tallies))


def _read_money(packed: bytes) -> int:
    high, low = _MONEY.unpack(packed)
    return int(high) * LIMB + int(low)
