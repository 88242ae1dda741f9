"""What a model's name says about it."""

import re
from functools import lru_cache

# A gateway's or a cloud's prefix, as in "openai/gpt-4o" and "us.anthropic.claude-sonnet-4-5".
_PREFIX = re.compile(r"^(.*/)?([a-z-]+\.(?=[a-z]))*")
# Dates, revisions and moving aliases, as in "-2024-08-06", "-001", "-v1:0" and ":latest".
_SUFFIXES = re.compile(
    r"([-@:](\d{4}-\d\d-\d\d|\d\d-20\d\d|\d\d-\d\d|20\d{6}|\d{3,4}|v\d+:\d+|latest|0"
    r"|nitro|floor|online|free))+$"
)
# An id, a profile or an ARN, as in "us.anthropic.claude-sonnet-4-5-20250929-v1:0".
_ON_BEDROCK = re.compile(r"arn:aws|([a-z-]+\.|ai21\.)+[a-z][^/]*$")
_ALWAYS_SEARCHES = re.compile(r"gpt-.*-search-(preview|api)")


def is_same_model(asked: str, served: str) -> bool:
    """Whether a reply's name is only another way to write the name asked for."""
    return asked == served or _family(asked) == _family(served)


def is_reranker(model: str) -> bool:
    return "rerank" in model.lower()


def is_on_bedrock(model: str) -> bool:
    return _ON_BEDROCK.match(model) is not None


def billed_searches(queries: int, model: str) -> int:
    """Gemini 1 and 2 bill a grounded prompt once, and later models each distinct query."""
    if _ALWAYS_SEARCHES.search(model):
        return 1  # OpenAI's search models for chat search once for each call, and do not say so.
    bills_each_prompt = "gemini-1" in model or "gemini-2" in model
    return min(queries, 1) if bills_each_prompt else queries


@lru_cache(maxsize=256)
def _family(name: str) -> str:
    # OpenRouter writes "claude-sonnet-4.5" as "claude-4.5-sonnet", so the order does not count.
    words = re.split(r"[-_]", _SUFFIXES.sub("", _PREFIX.sub("", name.lower())).replace(".", "-"))
    return "-".join(sorted(words, key=lambda word: "" if word.isdigit() else word))
