"""The statements that reset, forget and expire."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._format import to_json
from .._types import Clearing
from .dialect import Dialect
from .limbs import CREDITS, TALLY, adding, listed, negated, summed
from .statement import Statement

# Each table whose rows expire, with its primary key in SQLite.
_EXPIRING = {
    "totals": "budget, period",
    "credits": "budget, period",
    "spending": "budget, day, hour, model, step",
    "steps": "root, day, step",
    "claims": "budget, period, name",
    "entries": "position",
    "shares": "budget, time, id",
}
_NOTHING_RESERVED = "reserved_high = 0 AND reserved_low = 0"


def clear(
    sql: Dialect, root: str, budgets: Sequence[str], clearing: Clearing
) -> Iterator[Statement]:
    page: dict[str, Any] = {"first": min(budgets), "last": max(budgets)}
    page |= {"budgets": to_json(budgets), "periods": to_json(clearing.periods)}
    # SQLite finds the budgets by their list, and Postgres by the range around them.
    in_page = f"{sql.in_range()} AND {sql.among('budget', '$budgets')}"
    in_periods = "true" if clearing.days is None else sql.among("period", "$periods")

    def delete(table: str, condition: str = "true") -> str:
        return f"DELETE FROM {sql.table(table)} WHERE {in_page} AND {condition}"

    if clearing.days:
        on_days = f"{sql.among('day', '$days')} AND day BETWEEN $first_day AND $last_day"
        on_days += " AND ($hour IS NULL OR hour = $hour)"
        rows = page | {"first_day": min(clearing.days), "last_day": max(clearing.days)}
        rows |= {"hour": clearing.hour, "days": to_json(list(clearing.days))}
        for period in {period for periods in clearing.days.values() for period in periods}:
            its_days = [day for day, periods in clearing.days.items() if period in periods]
            subtracting = _subtract_rows(sql, f"{in_page} AND {on_days}", "$period", "budget")
            yield subtracting, rows | {"period": period, "days": to_json(its_days)}
        yield _subtract_rows(sql, f"{in_page} AND {on_days}", "'H' || hour", "budget, hour"), rows
        yield delete("spending", on_days), rows
    else:
        yield delete("spending"), page

    for period, parts in clearing.credits.items():
        taking = page | {"period": period, "periods": to_json(parts)}
        yield _subtract_credits(sql, f"{in_page} AND {in_periods}"), taking
        is_used_up = "(credits_high < 0 OR credits_high = 0 AND credits_low = 0)"
        yield delete("credits", f"period = $period AND {is_used_up}"), taking

    zeros = listed([f"{column} = 0" for column in TALLY])
    yield delete("credits", in_periods), page
    yield delete("totals", f"{in_periods} AND {_NOTHING_RESERVED}"), page
    yield (
        f"UPDATE {sql.table('totals')} SET {zeros}, born = NULL WHERE {in_page} AND {in_periods}",
        page,
    )
    yield delete("claims"), page
    if clearing.forgets:
        yield from ((delete(table), page) for table in ("labels", "overrides", "receipts"))
        if root in budgets:
            yield (
                f"DELETE FROM {sql.table('steps')} WHERE {sql.same('root', '$root')}",
                {"root": root},
            )


def _subtract_rows(sql: Dialect, condition: str, period: str, groups: str) -> str:
    """Take rows off each budget's total of a period, if that is stored."""
    return f"""INSERT INTO {sql.table("totals")} (budget, period, {listed(TALLY)})
        SELECT budget, {period}, {summed(TALLY, negated(TALLY))} FROM {sql.table("spending")}
        WHERE {condition} GROUP BY {groups}
        HAVING (SELECT true FROM {sql.table("totals")}
            WHERE {sql.same("totals.budget", "spending.budget")} AND period = {period})
        ON CONFLICT ({sql.unique("budget", "period")}) DO UPDATE SET {adding("totals", TALLY)}"""


def _subtract_credits(sql: Dialect, condition: str) -> str:
    """Take credits off those of `$period`."""
    return f"""INSERT INTO {sql.table("credits")} (budget, period, {listed(CREDITS)})
        SELECT budget, $period, {summed(CREDITS, negated(CREDITS))} FROM {sql.table("credits")}
        WHERE {condition} GROUP BY budget
        ON CONFLICT ({sql.unique("budget", "period")}) DO UPDATE SET {adding("credits", CREDITS)}"""


def forget_calls(sql: Dialect, is_whole_tree: bool) -> list[str]:
    """The entries stay, with no record, so that their ancestors' shares can be corrected."""
    shares, entries = sql.table("shares"), sql.table("entries")
    names = ", model = NULL, step = NULL" if is_whole_tree else ""
    some = sql.one_of("id", f"SELECT id FROM {shares} WHERE {sql.in_range()} LIMIT $count")
    is_unlisted = f"(SELECT record FROM {entries} WHERE entries.id = shares.id) IS NULL"
    return [
        f"UPDATE {entries} SET record = NULL, run_id = NULL{names} WHERE {some}",
        sql.delete_some("shares", _EXPIRING["shares"], f"{sql.in_range()} AND {is_unlisted}"),
        f"SELECT EXISTS (SELECT 1 FROM {shares} WHERE {sql.in_range()})",
    ]


def drop_expired(sql: Dialect) -> list[str]:
    """The last one says whether more is left."""
    expired = f"keep_until <= $now AND keep_until <= CAST({sql.clock} AS BIGINT)"
    drops, is_left = [], []
    for table, key in _EXPIRING.items():
        condition = f"{expired} AND {_NOTHING_RESERVED}" if table == "totals" else expired
        drops.append(sql.delete_some(table, key, condition))
        is_left.append(f"EXISTS (SELECT 1 FROM {sql.table(table)} WHERE {condition})")
    return [*drops, "SELECT " + " OR ".join(is_left)]
