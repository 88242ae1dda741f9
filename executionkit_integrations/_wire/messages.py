"""The watcher's warnings."""

from collections.abc import Iterable

from .._meter.meter import Meter
from .._values.names import quoted_model


def unpriced(api: str) -> str:
    return (
        f"A request to a paid API ({api}) was sent but not counted, as its cost cannot be worked "
        "out from it. Record that cost with tracker.charge()."
    )


def unreadable(model: str) -> str:
    return (
        f"The watcher could not read a reply from {quoted_model(model)}: it was cut, too large, or "
        "not what its content type says. The framework's figures count for it, or else an "
        "estimate."
    )


def unreadable_request(api: str) -> str:
    return (
        f"The watcher could not read a request to {api}, as its body is streamed or has an unknown "
        "compression. Only the framework's figures count for it, so a retry may be missed."
    )


def fault(error: Exception) -> str:
    # The error's own message may quote a prompt.
    return (
        f"The watcher failed with {type(error).__name__}, and let the request go on. Only the "
        "framework's figures count for it, so a retry or a direct SDK call may be missed."
    )


def warn(meters: Iterable[Meter], message: str) -> None:
    for meter in meters:
        if meter.watch != "off":
            meter.warn(message)
