"""The statements that both databases share, which is all but those of `write`.

A parameter is `$name`, and a list is passed as JSON. `sqlite/schema.sql` describes the tables.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection

from ..._values.periods import ALL_TIME
from .limbs import CREDITS, RESERVED, TALLY, adding, listed, negated, summed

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


class Statements(ABC):
    """A subclass says how its database differs."""

    clock: str  # The database's own time, in seconds since the epoch.

    @abstractmethod
    def table(self, name: str) -> str:
        """A table, under this alias."""

    @abstractmethod
    def compare(self, column: str, operator: str, value: str) -> str:
        """A comparison with a budget's, a model's or a step's name that an index can serve."""

    @abstractmethod
    def in_order(self, column: str) -> str:
        """What to sort by, for the order of such a name."""

    @abstractmethod
    def unique(self, *columns: str) -> str:
        """The unique index on these columns, as ON CONFLICT names it."""

    @abstractmethod
    def items(self, parameter: str) -> str:
        """A table `items` with a row for each of a list's items, in the column `value`."""

    @abstractmethod
    def delete_some(self, table: str, key: str, condition: str) -> str:
        """Delete up to `$count` of the rows that meet a condition."""

    # Parts of statements.

    def same(self, column: str, value: str) -> str:
        return self.compare(column, "=", value)

    def balance(self, budget: str, period: str, source: str = "(SELECT 1) AS one") -> str:
        columns = [f"coalesce({name}, 0) AS {name}" for name in [*TALLY, *RESERVED, *CREDITS]]
        return f"""SELECT {listed(columns)}, cap_high, cap_low FROM {source}
            LEFT JOIN {self.table("totals")}
                ON {self.same("totals.budget", budget)} AND totals.period = {period}
            LEFT JOIN {self.table("credits")}
                ON {self.same("credits.budget", budget)} AND credits.period = {period}
            LEFT JOIN {self.table("overrides")} ON {self.same("overrides.budget", budget)}"""

    def row_of(self, budget: str, entry: str) -> str:
        """The row of `spending` that the record `entry` was added to."""
        return f"""{self.same("spending.budget", budget)}
            AND spending.day = {entry}.day AND spending.hour = {entry}.hour
            AND {self.same("spending.model", f"{entry}.model")}
            AND {self.same("spending.step", f"{entry}.step")}"""

    def _among(self, column: str, parameter: str) -> str:
        return f"{column} IN (SELECT value FROM {self.items(parameter)})"

    def _in_range(self, column: str = "budget") -> str:
        return f"{self.compare(column, '>=', '$first')} AND {self.compare(column, '<=', '$last')}"

    def _in_page(self, column: str = "budget") -> str:
        """SQLite finds these budgets by the list, and Postgres by the range around them."""
        return f"{self._in_range(column)} AND {self._among(column, '$budgets')}"

    def _rows_of_days(self) -> str:
        return f"""{self._in_page("spending.budget")} AND day BETWEEN $first_day AND $last_day
            AND ($hour IS NULL OR hour = $hour)"""

    def _one_of(self, column: str, query: str) -> str:
        """A condition that looks up each of a query's few values in the column's index."""
        return f"{column} IN ({query})"

    def _still_counts(self) -> str:
        row = f"{self.table('spending')} WHERE {self.row_of('$budget', 'entries')}"
        return f"tally IS NOT NULL AND (SELECT born FROM {row}) <= entries.position"

    # Reading.

    def balances(self) -> str:
        balance = self.balance("items.value", "$period", self.items("$budgets"))
        return balance.replace("SELECT", "SELECT items.value,", 1)

    def holds(self, is_overdue: bool) -> str:
        return f"""SELECT record FROM {self.table("holds")} WHERE {self.same("root", "$root")}
            AND lease_end {"<=" if is_overdue else ">"} {self.clock}"""

    def journal(self) -> str:
        """A page of times, ids, revisions and records. A record is null if its share is erased."""
        return f"""SELECT shares.time, shares.id, revision,
                CASE WHEN {self._still_counts()} THEN record END
            FROM {self.table("shares")} CROSS JOIN {self.table("entries")}
            WHERE {self.same("shares.budget", "$budget")} AND entries.id = shares.id
                AND shares.time >= $time AND shares.time < $until
                AND (shares.time > $time OR shares.id > $id)
            ORDER BY shares.time, shares.id LIMIT $count"""

    def journal_of_run(self) -> str:
        """The same columns. As a join, Postgres might go through all of the budget's shares."""
        return f"""SELECT time, id, revision, record FROM {self.table("entries")}
            WHERE run_id = $run_id AND time >= $time AND time < $until AND (
                SELECT {self._still_counts()} FROM {self.table("shares")}
                WHERE {self.same("shares.budget", "$budget")}
                AND shares.time = entries.time AND shares.id = entries.id
            )"""

    def sums(self, by: Collection[str]) -> str:
        """Gives the budget, day, model and step, and then the tally's columns."""
        groups = [column for column in ("day", "model", "step") if column in by]
        names = [column if column in groups else "''" for column in ("day", "model", "step")]
        return f"""SELECT budget, {listed(names)}, {summed(TALLY)} FROM {self.table("spending")}
            WHERE {self._rows_of_days()} GROUP BY {listed(["budget", *groups])}"""

    def live_totals(self) -> str:
        """The same columns as `sums`. Expiry may have dropped some of a past period's totals."""
        return f"""SELECT budget, '', '', '', {listed(TALLY)} FROM {self.table("totals")}
            WHERE {self._in_page()} AND period = $period
            AND coalesce(keep_until > {self.clock}, true)"""

    def ranking(self) -> str:
        """The dearest children; then the deepest level, and all the children's count and sum."""
        return f"""WITH below AS (
                SELECT budget, length(budget) - length(replace(budget, '/', '')) AS level,
                    {listed(TALLY)}
                FROM {self.table("totals")} WHERE {self._in_range()} AND period = $period
                AND ({" OR ".join(f"{column} != 0" for column in reversed(TALLY))})
            )
            SELECT * FROM (
                SELECT budget, level, 1, {listed(TALLY)} FROM below WHERE level = $level
                ORDER BY cost_high DESC, cost_low DESC, budget LIMIT $count
            ) AS dearest
            UNION ALL SELECT NULL, (SELECT max(level) FROM below), count(*), {summed(TALLY)}
                FROM below WHERE level = $level"""

    def end_of_page(self) -> str:
        """The key at which a ranking's page ends, or none if the page takes all the rest."""
        return f"""SELECT budget FROM {self.table("totals")}
            WHERE {self._in_range()} AND period = '{ALL_TIME}'
            ORDER BY {self.in_order("budget")} LIMIT 1 OFFSET $skipped"""

    def budgets_with_total(self) -> str:
        """A budget that has rows, credits or any total also has a total for all time."""
        return f"""SELECT budget FROM {self.table("totals")}
            WHERE {self._in_range()} AND period = '{ALL_TIME}'
            ORDER BY {self.in_order("budget")} LIMIT $count"""

    def other_budgets(self) -> str:
        return " UNION ".join(
            f"SELECT budget FROM {self.table(name)} WHERE {self._in_range()}"
            for name in ("overrides", "receipts", "claims")
        )

    def labels(self) -> str:
        return f"SELECT budget, label FROM {self.table('labels')} WHERE {self._in_range()}"

    # Changing.

    def renew(self) -> str:
        return f"""UPDATE {self.table("holds")} SET lease_end = {self.clock} + $lease
            WHERE {self.same("root", "$root")} AND {self._among("id", "$ids")}
            AND lease_end > {self.clock}"""

    def override(self) -> str:
        return f"""INSERT INTO {self.table("overrides")} VALUES ($budget, $high, $low)
            ON CONFLICT ({self.unique("budget")}) DO UPDATE SET cap_high = $high, cap_low = $low"""

    def mark(self) -> list[str]:
        return [
            f"""INSERT INTO {self.table("claims")}
                VALUES ($budget, $period, $name, $token, $keep_until) ON CONFLICT DO NOTHING""",
            f"""SELECT token = $token FROM {self.table("claims")}
                WHERE {self.same("budget", "$budget")} AND period = $period AND name = $name""",
        ]

    def delete(self, table: str) -> str:
        return f"DELETE FROM {self.table(table)} WHERE {self._in_page()}"

    def delete_steps(self) -> str:
        return f"DELETE FROM {self.table('steps')} WHERE {self.same('root', '$root')}"

    def subtract_rows(self, from_hours: bool = False) -> str:
        """Take rows off each budget's total of `$period`, or of their hour, if that is stored."""
        period, groups = ("'H' || hour", "budget, hour") if from_hours else ("$period", "budget")
        return f"""INSERT INTO {self.table("totals")} (budget, period, {listed(TALLY)})
            SELECT budget, {period}, {summed(TALLY, negated(TALLY))} FROM {self.table("spending")}
            WHERE {self._rows_of_days()} GROUP BY {groups}
            HAVING (SELECT true FROM {self.table("totals")}
                WHERE {self.same("totals.budget", "spending.budget")} AND period = {period})
            ON CONFLICT ({self.unique("budget", "period")})
            DO UPDATE SET {adding("totals", TALLY)}"""

    def delete_rows(self) -> str:
        return f"DELETE FROM {self.table('spending')} WHERE {self._rows_of_days()}"

    def subtract_credits(self) -> list[str]:
        """Take the credits of `$periods` off those of `$period`."""
        credits = self.table("credits")
        return [
            f"""INSERT INTO {credits} (budget, period, {listed(CREDITS)})
                SELECT budget, $period, {summed(CREDITS, negated(CREDITS))} FROM {credits}
                WHERE {self._in_page()} AND {self._among("period", "$periods")} GROUP BY budget
                ON CONFLICT ({self.unique("budget", "period")})
                DO UPDATE SET {adding("credits", CREDITS)}""",
            f"""{self.delete("credits")} AND period = $period
                AND (credits_high < 0 OR credits_high = 0 AND credits_low = 0)""",
        ]

    def clear_totals(self, is_every_period: bool) -> list[str]:
        periods = "true" if is_every_period else self._among("period", "$periods")
        zeros = listed([f"{column} = 0" for column in TALLY])
        return [
            f"{self.delete('credits')} AND {periods}",
            f"{self.delete('totals')} AND {periods} AND {_NOTHING_RESERVED}",
            f"""UPDATE {self.table("totals")} SET {zeros}, born = NULL
                WHERE {self._in_page()} AND {periods}""",
        ]

    def forget_calls(self, is_root: bool) -> list[str]:
        """The entries stay, with no record, so that their ancestors' shares can be corrected."""
        shares, entries = self.table("shares"), self.table("entries")
        names = ", model = NULL, step = NULL" if is_root else ""
        some = self._one_of("id", f"SELECT id FROM {shares} WHERE {self._in_range()} LIMIT $count")
        is_unlisted = f"(SELECT record FROM {entries} WHERE entries.id = shares.id) IS NULL"
        return [
            f"UPDATE {entries} SET record = NULL, run_id = NULL{names} WHERE {some}",
            self.delete_some(
                "shares", _EXPIRING["shares"], f"{self._in_range()} AND {is_unlisted}"
            ),
            f"SELECT EXISTS (SELECT 1 FROM {shares} WHERE {self._in_range()})",
        ]

    def drop_expired(self) -> list[str]:
        """The last one says whether more is left."""
        expired = f"keep_until <= $now AND keep_until <= CAST({self.clock} AS BIGINT)"
        conditions = dict.fromkeys(_EXPIRING, expired)
        conditions["totals"] += f" AND {_NOTHING_RESERVED}"
        is_left = [
            f"EXISTS (SELECT 1 FROM {self.table(name)} WHERE {condition})"
            for name, condition in conditions.items()
        ]
        drops = [self.delete_some(name, key, conditions[name]) for name, key in _EXPIRING.items()]
        return [*drops, "SELECT " + " OR ".join(is_left)]
