"""Makes what a database lacks: our tables, their migration, or this release's function."""

from ..._contract import Access
from ..._errors import newer_format
from ..._format import FORMAT_VERSION
from ..statement import Rows
from .connection import Connection, ServerError
from .sql import CREATE_FUNCTION, CREATE_REST, CREATE_TABLE, FUNCTION, MIGRATION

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


class RefusedError(Exception):
    """The message is the cause, and what to do about it."""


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
            if script := _what_is_lacking(connection, access, is_for_writing):
                connection.execute(";\n".join(script))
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
    lookups = [f"to_regclass('{name}') IS NULL" for name in CREATE_TABLE]
    lookups += [f"to_regproc('{name}') IS NULL" for name in ("executionkit_rest", FUNCTION)]
    [[(*lacks_table, lacks_rest, lacks_function)]] = connection.execute(
        f"SELECT {', '.join(lookups)}"
    )
    missing = [name for name, lacks in zip(CREATE_TABLE, lacks_table, strict=True) if lacks]
    is_new = "executionkit_format" in missing
    version = None if is_new else format_in(*connection.execute(READ_FORMAT))
    if access == "read" or (is_new and access != "create"):
        raise RefusedError("it has no tables of budgets. No budget has used it yet")
    if version == 1 and not is_for_writing:
        return []
    script = [CREATE_REST] if lacks_rest else []
    script += [CREATE_TABLE[name] for name in missing]
    if missing or version == 1:
        script.append(MIGRATION)
    if version != FORMAT_VERSION:
        script.append(f"INSERT INTO executionkit_format VALUES ({FORMAT_VERSION})")
    return script + [CREATE_FUNCTION] * lacks_function
