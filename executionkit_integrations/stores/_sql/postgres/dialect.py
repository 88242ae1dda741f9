"""How Postgres's statements differ from SQLite's.

An index entry holds at most 2,704 bytes, and a name can be longer. So an index has the first 600
characters of each name, which statements must mention, and a unique one has a digest of the rest.
"""

import string
from collections.abc import Sequence
from urllib.parse import quote, unquote

from ..dialect import Dialect
from ..limbs import listed
from ..tables import LONG_NAMES, TABLES

CREATE_DIGEST = """CREATE FUNCTION executionkit_rest(text) RETURNS bytea
    LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
        SELECT CASE WHEN length($1) > 600 THEN sha256(decode($1, 'escape')) ELSE '' END
    $$"""
_PLAIN_CHARACTERS = " " + string.punctuation.replace("%", "").replace("\\", "")


class PostgresDialect(Dialect):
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

    def indexed(self, columns: Sequence[str]) -> str:
        return listed([f"left({name}, 600)" if name in LONG_NAMES else name for name in columns])

    def key_of(self, table: str) -> str:
        key = TABLES[table].key
        digests = [f"executionkit_rest({name})" for name in key if name in LONG_NAMES]
        return listed([self.indexed(key), *digests])

    def items(self, parameter: str) -> str:
        return f"json_array_elements_text({parameter}) AS items"

    def among(self, column: str, parameter: str) -> str:
        # This makes the list a hashed filter. As a join, it could be searched once for each row.
        return f"({super().among(column, parameter)}) IS TRUE"

    def one_of(self, column: str, query: str) -> str:
        return f"{column} = ANY (ARRAY({query}))"

    def each_in_range(self) -> str:
        return self.in_range()

    def delete_some(self, table: str, condition: str) -> str:
        # It passes over rows that another tree's write has locked, so it cannot deadlock.
        return f"""DELETE FROM {self.table(table)} WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {self.table(table)} WHERE {condition}
            LIMIT $count FOR UPDATE SKIP LOCKED))"""
