"""The Lua scripts, the keys that they are given, and commands that run them."""

from collections.abc import Sequence
from functools import cache
from hashlib import sha1
from pathlib import Path
from typing import Any
from urllib.parse import quote

from redis.exceptions import NoScriptError

from .._base import MAX_STEPS_PER_DAY, OTHER_STEPS
from .._expiry import DROPS_AT_ONCE
from .._records import FORMAT_VERSION, RECENT_IDS
from .target import Client

PREFIX = "executionkit:"

# Every script gets these first, in the order that common.lua names them.
_COMMON_KEYS = ("format", "holds", "leases", "reserved", "ended", "ended-earlier", "lapsed")
_INCLUDES = {
    "reserve": ("amounts",),
    "settle": ("amounts", "entries"),
    "lapse": ("amounts", "entries"),
    "reset": ("amounts",),
}
# Read now: the first settle may come while Python exits, or after an upgrade has replaced them.
_FILES = {path.stem: path.read_text("utf-8") for path in Path(__file__).parent.glob("lua/*.lua")}


def key_prefix(root: str) -> str:
    """The braces put a whole tree in one slot of a cluster. A root's key has none of its own."""
    return f"{PREFIX}{{{root}}}:"


@cache
def source_of(script: str) -> str:
    constants = (
        f"local VERSION = '{FORMAT_VERSION}'\n"
        f"local RECENT_IDS, DROPS_AT_ONCE = {RECENT_IDS}, {DROPS_AT_ONCE}\n"
        f"local MAX_STEPS_PER_DAY, OTHER_STEPS = {MAX_STEPS_PER_DAY}, '{quote(OTHER_STEPS)}'\n"
    )
    parts = ("common", *_INCLUDES.get(script, ()), script)
    return constants + "".join(_FILES[part] for part in parts)


def run_script(
    script: str, root: str, keys: Sequence[str], arguments: Sequence[str], client: Client
) -> Any:
    names = [key_prefix(root) + key for key in (*_COMMON_KEYS, *keys)]
    try:
        return client.evalsha(_digest_of(script), len(names), *names, *arguments)
    except NoScriptError:
        return client.eval(source_of(script), len(names), *names, *arguments)


@cache
def _digest_of(script: str) -> str:
    return sha1(source_of(script).encode(), usedforsecurity=False).hexdigest()
