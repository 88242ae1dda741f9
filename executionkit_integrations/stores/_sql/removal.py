"""The statements that reset, forget and expire."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._format import to_json
from .._types import Clearing
from .dialect import IN_TIME, Dialect
from .limbs import CREDITS, TALLY, adding, listed, negated, summed
from .tables import BY_AGE, TABLES, Statement, each

_NOTHING_RESERVED = "reserved_high = 0 AND reserved_low = 0"


def clear(
    sql: Dialect, root: str, budgets: Sequence[str], clearing: Clearing
) -> Iterator[Statement]:
    page: dict[str, Any] = {"root": root, "first": min(budgets), "last": max(budgets)}
    page |= {"budgets": to_json(budgets), "hour": clearing.hour}
    if clearing.days:
        yield from _take_out_rows(sql, page, clearing.days)
    for period, parts in clearing.credits.items():
        yield from each(_subtract_credits(sql), **page, period=period, periods=to_json(parts))

    in_periods = sql.among("period", "$periods") if clearing.days else "true"
    zeros = listed([f"{column} = 0" for column in TALLY])
    sqls = [
        _delete(sql, "claims"),
        _delete(sql, "credits", in_periods),
        _delete(sql, "totals", f"{in_periods} AND {_NOTHING_RESERVED}"),
        f"""UPDATE {sql.table("totals")} SET {zeros}, born = NULL
            WHERE {_in_page(sql)} AND {in_periods}""",
    ]
    if not clearing.days:
        sqls.append(_delete(sql, "spending"))
    if clearing.forgets:
        sqls += [_delete(sql, table) for table in ("labels", "overrides", "receipts")]
    if clearing.forgets and root in budgets:
        sqls.append(f"DELETE FROM {sql.table('steps')} WHERE {sql.same('root', '$root')}")
    yield from each(sqls, **page, periods=to_json(clearing.periods))


def _in_page(sql: Dialect) -> str:
    """SQLite finds the budgets by their list, and Postgres by the range around them."""
    return f"{sql.in_range()} AND {sql.among('budget', '$budgets')}"


def _delete(sql: Dialect, table: str, condition: str = "true") -> str:
    return f"DELETE FROM {sql.table(table)} WHERE {_in_page(sql)} AND {condition}"


def _take_out_rows(
    sql: Dialect, page: dict[str, Any], days: Mapping[str, Sequence[str]]
) -> Iterator[Statement]:
    """Each total is updated once, for all the days that it has. They follow one another."""
    for period in {period for periods in days.values() for period in periods}:
        its_days = [day for day in days if period in days[day]]
        span = {"period": period, "first_day": min(its_days), "last_day": max(its_days)}
        yield _subtract_rows(sql, "$period", groups="budget"), page | span
    from_hours = _subtract_rows(sql, "'H' || hour", groups="budget, hour")
    deleting = _delete(sql, "spending", IN_TIME)
    yield from each([from_hours, deleting], **page, first_day=min(days), last_day=max(days))


def _subtract_rows(sql: Dialect, period: str, groups: str) -> str:
    """Take rows off each budget's total of a period, if that is stored."""
    return f"""INSERT INTO {sql.table("totals")} (budget, period, {listed(TALLY)})
        SELECT budget, {period}, {summed(TALLY, negated(TALLY))} FROM {sql.table("spending")}
        WHERE {_in_page(sql)} AND {IN_TIME} GROUP BY {groups}
        HAVING (SELECT true FROM {sql.table("totals")}
            WHERE {sql.same("totals.budget", "spending.budget")} AND period = {period})
        {sql.on_conflict("totals")} {adding("totals", TALLY)}"""


def _subtract_credits(sql: Dialect) -> list[str]:
    """Take the credits of `$periods` off those of `$period`."""
    credits = sql.table("credits")
    subtracting = f"""INSERT INTO {credits} (budget, period, {listed(CREDITS)})
        SELECT budget, $period, {summed(CREDITS, negated(CREDITS))} FROM {credits}
        WHERE {_in_page(sql)} AND {sql.among("period", "$periods")} GROUP BY budget
        {sql.on_conflict("credits")} {adding("credits", CREDITS)}"""
    is_used_up = "(credits_high < 0 OR credits_high = 0 AND credits_low = 0)"
    return [subtracting, _delete(sql, "credits", f"period = $period AND {is_used_up}")]


def forget_calls(sql: Dialect, is_whole_tree: bool) -> list[str]:
    """The entries stay, with no record, so that their ancestors' shares can be corrected."""
    shares, entries = sql.table("shares"), sql.table("entries")
    names = ", model = NULL, step = NULL" if is_whole_tree else ""
    some = sql.one_of("id", f"SELECT id FROM {shares} WHERE {sql.in_range()} LIMIT $count")
    is_unlisted = f"(SELECT record FROM {entries} WHERE entries.id = shares.id) IS NULL"
    return [
        f"UPDATE {entries} SET record = NULL, run_id = NULL{names} WHERE {some}",
        sql.delete_some("shares", f"{sql.in_range()} AND {is_unlisted}"),
        f"SELECT EXISTS (SELECT 1 FROM {shares} WHERE {sql.in_range()})",
    ]


def drop_expired(sql: Dialect) -> list[str]:
    """The last one says whether more is left."""
    expired = f"keep_until <= $now AND keep_until <= CAST({sql.clock} AS BIGINT)"
    drops, is_left = [], []
    for table in (name for name in TABLES if BY_AGE in TABLES[name].indexes):
        condition = f"{expired} AND {_NOTHING_RESERVED}" if table == "totals" else expired
        drops.append(sql.delete_some(table, condition))
        is_left.append(f"EXISTS (SELECT 1 FROM {sql.table(table)} WHERE {condition})")
    return [*drops, "SELECT " + " OR ".join(is_left)]
