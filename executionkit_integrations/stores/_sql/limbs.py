"""Exact arithmetic in SQL. An amount is two columns, high * LIMB + low, and low is not negative."""

from collections.abc import Sequence

from ..._values.usage import Tally
from .._format import LIMB


def limbs(*amounts: str) -> list[str]:
    return [f"{amount}_{limb}" for amount in amounts for limb in ("high", "low")]


TALLY = [*limbs(*Tally._fields[:2]), *Tally._fields[2:]]  # In the order of `split`.
RESERVED, CREDITS = limbs("reserved"), limbs("credits")


def listed(columns: Sequence[str]) -> str:
    return ", ".join(columns)


def adding(table: str, columns: Sequence[str], values: Sequence[str] = ()) -> str:
    """Assignments that add a value to each column: by default, that of an upsert's new row."""
    values = values or [f"excluded.{column}" for column in columns]
    sums = [f"{table}.{column} + {value}" for column, value in zip(columns, values, strict=True)]
    for place, column in enumerate(columns):
        if column.endswith("_high"):
            low = sums[place + 1]
            sums[place : place + 2] = f"{sums[place]} + ({low}) / {LIMB}", f"({low}) % {LIMB}"
    return listed([f"{column} = {value}" for column, value in zip(columns, sums, strict=True)])


def negated(columns: Sequence[str], values: Sequence[str] = ()) -> list[str]:
    """The opposite of each column's value, which by default is the column itself."""
    forms = {"high": "(-{} - 1)", "low": f"({LIMB} - {{}})"}
    return [
        forms.get(column.rpartition("_")[2], "(-{})").format(value)
        for column, value in zip(columns, values or columns, strict=True)
    ]


def summed(columns: Sequence[str], values: Sequence[str] = ()) -> str:
    """Low limbs are summed in two halves, because 9,224 whole ones can overflow 64 bits."""
    values, half = values or columns, 10**8
    sums = [_sum(value) for value in values]
    for place, column in enumerate(columns):
        if column.endswith("_high"):
            low = values[place + 1]
            upper, lower = _sum(f"{low} / {half}"), _sum(f"{low} % {half}")
            sums[place] += f" + {upper} / {LIMB // half}"
            sums[place + 1] = f"{upper} % {LIMB // half} * {half} + {lower}"
    return listed(sums)


def _sum(value: str) -> str:
    return f"CAST(sum({value}) AS BIGINT)"
