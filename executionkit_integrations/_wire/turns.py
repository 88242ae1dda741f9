"""A call has one request at a time. Any other that its code sends meanwhile is a stray."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from .._meter.call import Call

# A call is not sending yet while it waits for room. `setdefault` lets only one thread in.
_about_to_send: WeakKeyDictionary[Call, object] = WeakKeyDictionary()


def take(call: Call) -> bool:
    """Whether the call is free to send. If so, it is no longer free for any other request."""
    turn = object()
    if _about_to_send.setdefault(call, turn) is not turn:
        return False
    if call.is_sending:
        del _about_to_send[call]
        return False
    return True


def give_back(calls: Iterable[Call]) -> None:
    """Each call is now sending, or has been refused."""
    for call in calls:
        _about_to_send.pop(call, None)
