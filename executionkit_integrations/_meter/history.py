"""What earlier replies in this process say of the size of the next call. It holds no text."""

from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from .._providers.estimate import Content

# A reasoning model with no output limit can write this much, and nothing shows which it is.
_UNKNOWN_LENGTH = 32_768
_LEAST_LENGTH = 4_096
_MOST_REMEMBERED = 4_096

SMALL_INPUT = 2_000  # Below this many bytes, a token for each is close enough.
_LATEST_INPUTS = 256
_MOST_CLUES = 16

_longest_replies: OrderedDict[str, int] = OrderedDict()  # By model.
_conversations: OrderedDict[str, int] = OrderedDict()  # Tokens, by the id of the last reply.


@dataclass(eq=False)
class KnownInput:
    """One call's input as its provider counted it, and the hashes of the texts that it had."""

    tokens: int
    texts: Counter[int]


# By model and by the hash of a text that was new in it.
_inputs: WeakValueDictionary[tuple[str, int], KnownInput] = WeakValueDictionary()
_latest_inputs: deque[KnownInput] = deque(maxlen=_LATEST_INPUTS)


def note_input(model: str, forms: Sequence[Content], tokens: int) -> KnownInput:
    """`forms` are one call's input as an agent, its framework and its HTTP request each had it."""
    known = KnownInput(tokens, Counter())
    for content in forms:
        known.texts |= Counter(map(hash, content.texts))
    earlier = _earlier_inputs(model, known.texts)
    closest = max((each.texts for each in earlier), key=len, default=Counter())
    longest = max(forms[0].texts, key=len, default="")
    for clue in [*list(known.texts - closest)[-_MOST_CLUES:], hash(longest)]:
        _inputs[model, clue] = known
    _latest_inputs.append(known)
    return known


def most_input(model: str, content: Content) -> int | None:
    """An earlier call's true count, plus a token for each byte that it did not have.

    That is a bound whichever call it was, and a close one for an agent's previous step.
    """
    texts = Counter(map(hash, content.texts))
    by_hash = {hash(text): text for text in content.texts}
    bounds = []
    for known in _earlier_inputs(model, texts):
        new = [by_hash[each] for each in (texts - known.texts).elements()]
        bounds.append(known.tokens + content.with_only(new).most_tokens())
    return min(bounds, default=None)


def _earlier_inputs(model: str, texts: Counter[int]) -> list[KnownInput]:
    """Those that the last of these texts lead to. An agent's newest texts come last."""
    found: dict[KnownInput, None] = {}
    for each in reversed(texts):
        if known := _inputs.get((model, each)):
            found[known] = None
            if len(found) == _MOST_CLUES:
                break
    return list(found)


def note_reply(model: str, tokens: int, had_a_limit: bool) -> None:
    """A reply that had a limit does not show how little the model writes without one."""
    if model in _longest_replies or not had_a_limit:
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
    _inputs.clear()


def _remember(latest: OrderedDict[str, int], key: str, value: int) -> None:
    """Threads may lose an update, which only makes a reservation less close."""
    latest.pop(key, None)
    latest[key] = value
    if len(latest) > _MOST_REMEMBERED:
        latest.popitem(last=False)
