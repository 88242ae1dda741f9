"""From a released Redis store's settings to what `open_store` takes now."""

import pickle
from collections.abc import Callable
from typing import Any

from .stand_ins import Bag


def target(pickled_settings: bytes, timeout: float, read_only: bool) -> dict[str, Any]:
    """The release kept a store's settings as a pickle inside the pickle."""
    return _plain(pickle.loads(pickled_settings))


def after_handshake(prepare: Callable[[Any], None], connection: Any) -> None:
    """Runs the `redis_connect_func` of a cluster's client."""
    connection.on_connect()
    prepare(connection)


def _plain(settings: Bag) -> dict[str, Any]:
    plain = {
        "connection_class": settings.kind,
        "options": settings.options,
        "nodes": list(settings.nodes),
    }
    if settings.remap or len(settings.nodes) > 1:
        plain["cluster"] = {"address_remap": settings.remap}
    if settings.sentinels:
        plain["sentinels"] = [_plain(each) for each in settings.sentinels]
    return plain
