"""How SQLite's statements differ."""

from ..limbs import listed
from ..statements import Statements


class SQLiteStatements(Statements):
    clock = "((julianday('now') - 2440587.5) * 86400)"  # That Julian day is the start of 1970.

    def table(self, name: str) -> str:
        return name

    def compare(self, column: str, operator: str, value: str) -> str:
        return f"{column} {operator} {value}"

    def in_order(self, column: str) -> str:
        return column

    def unique(self, *columns: str) -> str:
        return listed(columns)

    def items(self, parameter: str) -> str:
        return f"json_each({parameter}) AS items"

    def end_of_page(self) -> str:
        # Counting totals would walk every period's. Budgets with no label make a page longer,
        # which holds up no write here.
        return f"""SELECT budget FROM labels WHERE {self._in_range()}
            ORDER BY budget LIMIT 1 OFFSET $skipped"""

    def delete_some(self, table: str, key: str, condition: str) -> str:
        return f"""DELETE FROM {table}
            WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {condition} LIMIT $count)"""


STATEMENTS = SQLiteStatements()
