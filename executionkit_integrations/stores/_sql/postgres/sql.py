"""Postgres's SQL: how its statements differ, its tables, and the function that writes."""

import hashlib
import string
from pathlib import Path
from urllib.parse import quote, unquote

from ..._format import FORMAT_VERSION, LIMB, MAX_STEPS_PER_DAY, OTHER_STEPS
from ..._types import LAPSED, OPEN, SETTLED
from ..dialect import Dialect
from ..limbs import CREDITS, RESERVED, TALLY, adding, listed, negated

_LONG_NAMES = ("budget", "root", "model", "step")
_PLAIN_CHARACTERS = " " + string.punctuation.replace("%", "").replace("\\", "")


class PostgresDialect(Dialect):
    """An index holds only the start of a name (see schema.sql), so statements must mention that."""

    clock = "date_part('epoch', statement_timestamp())"

    def encode_name(self, name: str) -> str:
        """Names are percent-encoded, as text cannot hold a NUL, and may not be in UTF-8."""
        return quote(name, safe=_PLAIN_CHARACTERS, errors="surrogatepass")

    def decode_name(self, stored: str) -> str:
        return unquote(stored, errors="surrogatepass")

    def table(self, name: str) -> str:
        return f"executionkit_{name} AS {name}"

    def compare(self, column: str, operator: str, value: str) -> str:
        return f"left({column}, 600) {operator} left({value}, 600) AND {column} {operator} {value}"

    def in_order(self, column: str) -> str:
        return f"left({column}, 600), {column}"

    def unique(self, *columns: str) -> str:
        form = "left({0}, 600), executionkit_rest({0})"
        return listed([form.format(name) if name in _LONG_NAMES else name for name in columns])

    def items(self, parameter: str) -> str:
        return f"json_array_elements_text({parameter}) AS items"

    def each_in_range(self) -> str:
        return self.in_range()

    def delete_some(self, table: str, key: str, condition: str) -> str:
        # It passes over rows that another tree's write has locked, so it cannot deadlock.
        return f"""DELETE FROM {self.table(table)} WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {self.table(table)} WHERE {condition}
            LIMIT $count FOR UPDATE SKIP LOCKED))"""

    def one_of(self, column: str, query: str) -> str:
        return f"{column} = ANY (ARRAY({query}))"

    def among(self, column: str, parameter: str) -> str:
        # This makes the list a hashed filter. As a join, it could be searched once for each row.
        return f"({super().among(column, parameter)}) IS TRUE"


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _write_function(sql: Dialect) -> str:
    places = range(1, len(TALLY) + 1)
    taken = negated(TALLY, [f"taken[{place}]" for place in places])
    return _read("write.sql").format(
        format_version=FORMAT_VERSION,
        limb=LIMB,
        open=OPEN,
        lapsed=LAPSED,
        settled=SETTLED,
        max_steps=MAX_STEPS_PER_DAY,
        other_steps=OTHER_STEPS,
        clock=sql.clock,
        in_tree=sql.same("root", "given.root"),
        of_step=sql.same("step", "given.step"),
        of_part=sql.same("budget", "part.budget"),
        labelled=sql.same("labels.budget", "new.budget"),
        earlier_row=sql.row_of("part.budget", "earlier"),
        balance=sql.balance("asked.budget", "asked.period"),
        unique_budget=sql.unique("budget"),
        unique_total=sql.unique("budget", "period"),
        unique_row=sql.unique("budget", "day", "hour", "model", "step"),
        zeros=listed(["0"] * len(TALLY)),
        tally_or_zeros=listed([f"coalesce(tally[{place}], 0)" for place in places]),
        adding_credits=adding("credits", CREDITS),
        adding_reserved=adding("totals", RESERVED),
        adding_to_total=adding("totals", [*TALLY, *RESERVED]),
        adding_to_row=adding("spending", TALLY),
        taking_off_total=adding("totals", TALLY, taken),
        taking_off_row=adding("spending", TALLY, taken),
    )


MIGRATION = _read("migration.sql")

_, CREATE_REST, *_paragraphs = _read("schema.sql").split("\n\n")
CREATE_TABLE = {paragraph.split()[2]: paragraph for paragraph in _paragraphs}  # By its name.

_DEFINITION = _write_function(PostgresDialect())
# It is named after its text, so that workers on different releases each find their own.
FUNCTION = f"executionkit_write_{hashlib.sha256(_DEFINITION.encode()).hexdigest()[:12]}"
CREATE_FUNCTION = f"CREATE FUNCTION {FUNCTION}\n{_DEFINITION}"
