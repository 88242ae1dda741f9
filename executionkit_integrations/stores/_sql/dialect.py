"""The parts of statements in which the two databases differ, and some that are built on them.

A parameter is `$name`, and a list is passed as JSON.
"""

from collections.abc import Sequence

from ..._values.periods import ALL_TIME
from .limbs import CREDITS, RESERVED, TALLY, listed
from .tables import TABLES

# A condition on the rows of `spending`.
IN_TIME = "day BETWEEN $first_day AND $last_day AND ($hour IS NULL OR hour = $hour)"


class Dialect:
    """SQLite's, which is the plain one. Postgres's overrides the methods before `same`."""

    # The database's own time, in seconds since the epoch. That Julian day is the start of 1970.
    clock = "((julianday('now') - 2440587.5) * 86400)"

    def encode_name(self, name: str) -> str:
        """Any text, such as a model's or a step's name, in the form that a row has it."""
        return name

    def decode_name(self, stored: str) -> str:
        return stored

    def table(self, name: str) -> str:
        """A table, under this alias."""
        return name

    def compare(self, column: str, operator: str, value: str) -> str:
        """A comparison with a budget's, a model's or a step's name that an index can serve."""
        return f"{column} {operator} {value}"

    def indexed(self, columns: Sequence[str]) -> str:
        """These columns as an index has them."""
        return listed(columns)

    def key_of(self, table: str) -> str:
        return listed(TABLES[table].key)

    def items(self, parameter: str) -> str:
        """A table `items` with a row for each of a list's items, in the column `value`."""
        return f"json_each({parameter}) AS items"

    def among(self, column: str, parameter: str) -> str:
        return f"{column} IN (SELECT value FROM {self.items(parameter)})"

    def one_of(self, column: str, query: str) -> str:
        """A condition that looks up each of a query's few values in the column's index."""
        return f"{column} IN ({query})"

    def each_in_range(self) -> str:
        """As `in_range`, but it looks each budget up, and so passes over its other days."""
        budgets = f"SELECT budget FROM totals WHERE {self.in_range()} AND period = '{ALL_TIME}'"
        return self.one_of("budget", budgets)

    def delete_some(self, table: str, condition: str) -> str:
        """Delete up to `$count` of the rows that meet a condition."""
        key = self.key_of(table)
        return f"""DELETE FROM {table}
            WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {condition} LIMIT $count)"""

    def same(self, column: str, value: str) -> str:
        return self.compare(column, "=", value)

    def on_conflict(self, table: str) -> str:
        """Assignments follow it."""
        return f"ON CONFLICT ({self.key_of(table)}) DO UPDATE SET"

    def in_range(self, column: str = "budget") -> str:
        return f"{self.compare(column, '>=', '$first')} AND {self.compare(column, '<=', '$last')}"

    def row_of(self, budget: str, entry: str) -> str:
        """The row of `spending` that the record `entry` was added to."""
        return f"""{self.same("spending.budget", budget)}
            AND spending.day = {entry}.day AND spending.hour = {entry}.hour
            AND {self.same("spending.model", f"{entry}.model")}
            AND {self.same("spending.step", f"{entry}.step")}"""

    def balance(self, budget: str, period: str, source: str = "(SELECT 1) AS one") -> str:
        """A query for the budget's key, and then the numbers that `balance_from` takes."""
        columns = [f"coalesce({name}, 0) AS {name}" for name in [*TALLY, *RESERVED, *CREDITS]]
        return f"""SELECT {budget}, {listed(columns)}, cap_high, cap_low FROM {source}
            LEFT JOIN {self.table("totals")}
                ON {self.same("totals.budget", budget)} AND totals.period = {period}
            LEFT JOIN {self.table("credits")}
                ON {self.same("credits.budget", budget)} AND credits.period = {period}
            LEFT JOIN {self.table("overrides")} ON {self.same("overrides.budget", budget)}"""
