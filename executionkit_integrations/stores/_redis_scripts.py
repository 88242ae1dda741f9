"""The Lua scripts, the keys that they are given, and commands that run them."""

from collections.abc import Iterable
from functools import cache, lru_cache
from hashlib import sha1
from pathlib import Path
from urllib.parse import quote

from ._base import MAX_STEPS_PER_DAY, OTHER_STEPS
from ._expiry import DROPS_AT_ONCE
from ._records import FORMAT_VERSION, RECENT_IDS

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


def script_command(
    script: str, root: str, keys: tuple[str, ...], arguments: tuple[str, ...], *, loaded: bool
) -> bytes:
    """The command in Redis's protocol. Unless the script is `loaded`, it carries the source."""
    count = 3 + len(_COMMON_KEYS) + len(keys) + len(arguments)
    head = _cached_head if len(keys) < 64 else _head
    return b"*%d\r\n%b%b" % (count, head(script, root, keys, loaded), _pack(arguments))


def plain_command(*words: str) -> bytes:
    return b"*%d\r\n%b" % (len(words), _pack(words))


def _head(script: str, root: str, keys: tuple[str, ...], loaded: bool) -> bytes:
    prefix = key_prefix(root)
    names = [prefix + key for key in _COMMON_KEYS + keys]
    run = ("EVALSHA", _digest_of(script)) if loaded else ("EVAL", source_of(script))
    return _pack((*run, str(len(names)), *names))


# Calls repeat the same twenty keys for an hour, and packing them would cost more than the script.
_cached_head = lru_cache(maxsize=256)(_head)


@cache
def _digest_of(script: str) -> str:
    return sha1(source_of(script).encode(), usedforsecurity=False).hexdigest()


def _pack(words: Iterable[str]) -> bytes:
    return b"".join([b"$%d\r\n%b\r\n" % (len(data), data) for data in map(str.encode, words)])
