"""What earlier replies in this process say of the size of the next call. It holds no text."""

from collections import OrderedDict
from typing import TypeVar

# A reasoning model with no output limit can write this much, and nothing shows which it is.
_UNKNOWN_LENGTH = 32_768
_LEAST_LENGTH = 4_096
_MOST_REMEMBERED = 4_096

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_longest_replies: OrderedDict[str, int] = OrderedDict()  # By model.
_conversations: OrderedDict[str, int] = (
    OrderedDict()
)  # Their tokens, by the id of their last reply.


def note_reply(model: str, tokens: int) -> None:
    _remember(_longest_replies, model, max(tokens, _longest_replies.get(model, 0)))


def length_to_reserve(model: str) -> int:
    """For a call that has no output limit."""
    longest = _longest_replies.get(model)
    return _UNKNOWN_LENGTH if longest is None else max(2 * longest, _LEAST_LENGTH)


def note_conversation(reply_id: str, tokens: int) -> None:
    _remember(_conversations, reply_id, tokens)


def size_of_conversation(reply_id: str) -> int | None:
    """The input that the provider adds to a request which goes on from this reply."""
    return _conversations.get(reply_id)


def forget_all() -> None:
    _longest_replies.clear()
    _conversations.clear()


def _remember(latest: OrderedDict[_Key, _Value], key: _Key, value: _Value) -> None:
    """Threads may lose an update, which only makes a reservation less close."""
    latest.pop(key, None)
    latest[key] = value
    if len(latest) > _MOST_REMEMBERED:
        latest.popitem(last=False)
