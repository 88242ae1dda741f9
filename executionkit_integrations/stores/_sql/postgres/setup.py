"""Makes what a database lacks: our tables, their migration, or this release's function."""

from ...._values.periods import ALL_TIME
from ..._contract import Access
from ..._errors import RefusedError, newer_format
from ..._format import FORMAT_VERSION
from ..limbs import listed
from ..tables import TABLES, Rows, type_of
from .connection import Connection, ServerError
from .dialect import CREATE_DIGEST, PostgresDialect
from .writing import CREATE_FUNCTION, FUNCTION

READ_FORMAT = "SELECT budget_format FROM executionkit_format"

_UNDEFINED_COLUMN = "42703"
NOT_SET_UP = ("42P01", _UNDEFINED_COLUMN, "42883")
# Another worker came first: a name is taken, a row was updated meanwhile, or the two deadlocked.
_CAME_SECOND = ("42P07", "42723", "42710", "23505", "XX000", "40P01")
_NOT_ALLOWED = ("42501", "3F000")

_FOREIGN = (
    "something else has a name that starts with 'executionkit_'. It was left untouched. "
    "Give budgets another schema or database"
)
_MAY_NOT_CREATE = (
    "its tables or their function are missing or out of date, and this role may not create them. "
    "Grant it CREATE on the schema, or use the store once as the role that owns the tables"
)

_TYPES = {"position": "bigint GENERATED ALWAYS AS IDENTITY", "tally": "bigint[]"}

# From format 1. It copies nothing, so it is quick at any size, and leaves format 2 as it is. Every
# transaction reads the format first, so the lock waits for those that are under way.
_MIGRATION = """LOCK TABLE executionkit_format;
    ALTER TABLE executionkit_totals ADD COLUMN IF NOT EXISTS born bigint DEFAULT 0;
    ALTER TABLE executionkit_spending ADD COLUMN IF NOT EXISTS born bigint DEFAULT 0;
    DROP TABLE IF EXISTS executionkit_lapsed, executionkit_ended;
    DELETE FROM executionkit_format WHERE budget_format = 1"""


def format_in(rows: Rows) -> int | None:
    """From the result of READ_FORMAT. None if the tables have been emptied."""
    match rows:
        case []:
            return None
        case [(int(version),)] if version > FORMAT_VERSION:
            raise RefusedError(newer_format(version))
        case [(int(version),)] if version > 0:
            return version
    raise RefusedError(_FOREIGN)


def set_up(connection: Connection, access: Access, is_for_writing: bool) -> None:
    """In one transaction. When workers race, the losers wait, and then find less to do."""
    for _ in range(3):
        try:
            connection.execute(";\n".join(_what_is_lacking(connection, access, is_for_writing)))
            return
        except ServerError as error:
            if error.code in _NOT_ALLOWED:
                raise RefusedError(_MAY_NOT_CREATE) from None
            if error.code == _UNDEFINED_COLUMN:
                break
            if error.code not in _CAME_SECOND:
                raise
    raise RefusedError(_FOREIGN)


def _what_is_lacking(connection: Connection, access: Access, is_for_writing: bool) -> list[str]:
    lookups = {name: f"to_regclass('executionkit_{name}')" for name in ("format", *TABLES)}
    lookups |= {"digest": "to_regproc('executionkit_rest')", "write": f"to_regproc('{FUNCTION}')"}
    [[found]] = connection.execute(f"SELECT {', '.join(lookups.values())}")
    missing = [name for name, each in zip(lookups, found, strict=True) if each is None]
    is_new = "format" in missing
    version = None if is_new else format_in(*connection.execute(READ_FORMAT))
    if access == "read" or (is_new and access != "create"):
        raise RefusedError("it has no tables of budgets. No budget has used it yet")
    if version == 1 and not is_for_writing:
        return []
    script = []
    if is_new:
        script.append("CREATE TABLE executionkit_format (budget_format integer PRIMARY KEY)")
    if "digest" in missing:
        script.append(CREATE_DIGEST)
    new_tables = [name for name in TABLES if name in missing]
    script += [statement for name in new_tables for statement in _creating(name)]
    if new_tables or version == 1:
        script.append(_MIGRATION)
    for name, table in TABLES.items():
        # This fails if another application's table has one of our names.
        script.append(f"SELECT {listed(table.columns)} FROM executionkit_{name} LIMIT 0")
    if version != FORMAT_VERSION:
        script.append(f"INSERT INTO executionkit_format VALUES ({FORMAT_VERSION})")
    return [*script, CREATE_FUNCTION] if "write" in missing else script


def _creating(name: str) -> list[str]:
    sql, table, target = PostgresDialect(), TABLES[name], f"executionkit_{name}"
    columns = listed([f"{each} {_TYPES.get(each, type_of(each))}" for each in table.columns])
    # All text is ASCII, and sorts by its bytes whatever the database's collation.
    columns = columns.replace(" text", ' text COLLATE "C"')
    script = [
        f"CREATE TABLE {target} ({columns})",
        f"CREATE UNIQUE INDEX ON {target} ({sql.key_of(name)})",
        # Without this or a primary key, a database that publishes all its tables refuses updates.
        f"ALTER TABLE {target} REPLICA IDENTITY FULL",
    ]
    indexes = {sql.indexed(index): f"{index[-1]} IS NOT NULL" for index in table.indexes}
    if name == "totals":  # Every call updates these rows, and listings page by those for all time.
        script.append(f"ALTER TABLE {target} SET (fillfactor = 80)")
        indexes[sql.indexed(["budget"])] = f"period = '{ALL_TIME}'"
    for indexed, condition in indexes.items():
        script.append(f"CREATE INDEX ON {target} ({indexed}) WHERE {condition}")
    return script
