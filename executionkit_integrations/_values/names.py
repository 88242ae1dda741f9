"""Budget names, and the keys that stores know budgets by."""

from urllib.parse import quote, unquote

MAX_NAME_LENGTH = 256
MAX_DEPTH = 16
DEFAULT_NAME = "default"


def check_name(name: object, argument: str = "name") -> None:
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a str, not {type(name).__name__}. Pass it to str().")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(
            f"{argument} must have 1 to {MAX_NAME_LENGTH} characters, not {len(name)}. "
            "Use an id, or a hash of a longer text."
        )


def budget_key(parent_key: str | None, name: str) -> str:
    """Percent-encoded names joined by "/": plain ASCII, and one key for one path."""
    part = quote(name, safe="", errors="surrogatepass")
    return part if parent_key is None else f"{parent_key}/{part}"


def names_of(key: str) -> tuple[str, ...]:
    return tuple(unquote(part, errors="surrogatepass") for part in key.split("/"))


def path_of(key: str) -> str:
    """A budget's names joined by "/". One that holds a slash or a quote is quoted, as in CSV."""
    return "/".join(
        '"' + name.replace('"', '""') + '"' if "/" in name or '"' in name else name
        for name in names_of(key)
    )


def root_of(key: str) -> str:
    return key.partition("/")[0]


def parent_of(key: str) -> str:
    """Empty for a root."""
    return key.rpartition("/")[0]


def is_within(key: str, ancestor: str) -> bool:
    """Whether `key` is that budget or one of its descendants."""
    return key == ancestor or key.startswith(ancestor + "/")


def storable(text: str) -> str:
    """A model's or a step's name, cut to length and valid as UTF-8."""
    return text[:MAX_NAME_LENGTH].encode(errors="backslashreplace").decode()


def quoted_model(name: str) -> str:
    """For a message. Some models do not give their name."""
    return repr(name) if name else "an unnamed model"
