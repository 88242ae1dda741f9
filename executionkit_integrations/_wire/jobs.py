"""A background job is booked at its worst case, until a later request fetches its usage."""

import json
from contextlib import suppress
from urllib.parse import urlsplit

from .._meter import jobs
from .._providers.replies import read_reply
from .faults import FaultsAsWarnings


def is_about_a_job(url: object) -> bool:
    """Whether a request fetches or cancels a job whose cost is still an estimate."""
    if not jobs.waiting:
        return False
    return urlsplit(str(url)).path.removesuffix("/cancel").rpartition("/")[2] in jobs.waiting


def correct_job(body: bytes | None) -> None:
    """This may wait for a store. If the body cannot be read, the estimate stands."""
    with FaultsAsWarnings(), suppress(ValueError):
        jobs.correct(read_reply(json.loads(body or b"")))
