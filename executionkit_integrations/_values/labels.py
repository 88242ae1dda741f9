"""The labels that users put on calls and charges, to sum them by."""

from collections.abc import Mapping

from .names import MAX_NAME_LENGTH, check_name

MAX_LABELS = 16


def checked_labels(labels: object) -> dict[str, str]:
    """A copy, so that a later change to the user's mapping reaches no record. None is no labels."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise TypeError(
            f"labels must be a dict such as {{'feature': 'search'}}, not {type(labels).__name__}."
        )
    if len(labels) > MAX_LABELS:
        raise ValueError(f"labels can have at most {MAX_LABELS} items, not {len(labels)}.")
    for name, value in labels.items():
        check_name(name, "A label's name")
        if not isinstance(value, str):
            raise TypeError(
                f"The label {name!r} must be a str, not {type(value).__name__}. Pass str(value)."
            )
        if len(value) > MAX_NAME_LENGTH:
            raise ValueError(
                f"The label {name!r} can have at most {MAX_NAME_LENGTH} characters, not "
                f"{len(value)}. Use an id, or a hash of a longer text."
            )
    return dict(labels)
