"""Which of an export's names and of ours mean the same model."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from .._providers.models import is_same_model

# Bedrock's and Vertex's ids. Those clouds bill the call, so the provider's export lacks it.
_BILLED_BY_A_CLOUD = re.compile(r"\b(anthropic|openai)\.|@\d{8}")
# A reply says "ft:gpt-4o:acme::id" where the cost export says "ft-gpt-4o".
_FINE_TUNED = re.compile(r"^ft:([^:]+):.*")


def common_names(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """For each name, one that stands for all the names of its model. Ours are preferred."""
    common = {}
    distinct: list[str] = []
    for name in [*sorted(ours), *sorted(theirs)]:
        same = next((other for other in distinct if _is_same(name, other)), None)
        if same is None:
            distinct.append(name)
        common[name] = name if same is None else same
    return common


def is_chosen(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern of `--model` fits the name, or is another name of its model."""
    return any(
        fnmatchcase(_plain(name), _plain(pattern)) or _is_same(name, pattern)
        for pattern in patterns
    )


def may_be_billed_by(provider: str, model: str) -> bool:
    """For an export that names no models."""
    is_claude = "claude" in model.lower()
    return is_claude == (provider == "Anthropic") and not _BILLED_BY_A_CLOUD.search(model)


def _is_same(one: str, other: str) -> bool:
    if _BILLED_BY_A_CLOUD.search(one) or _BILLED_BY_A_CLOUD.search(other):
        return one == other
    return is_same_model(_plain(one), _plain(other))


def _plain(name: str) -> str:
    """A display name, such as "Claude Sonnet 4.5", becomes an id."""
    name = _FINE_TUNED.sub(r"ft-\1", "-".join(name.lower().split()))
    return name.replace("ada-002-v2", "ada-002")
