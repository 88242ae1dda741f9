"""The first write to a released version's store migrates it, whole or not at all."""

import itertools
import os
import signal
import sys
import threading

import pytest

from tests.loopback import Reply
from tests.release import programs
from tests.release.conftest import on_every_store, on_latest_stores
from tests.stores.helpers import forking, in_processes

REPLY = Reply(input_tokens=1000, output_tokens=90)  # It costs 0.1.
STORE_COMMANDS = {"execute", "executemany", "executescript", "execute_command", "commit"}


@on_every_store
def test_a_read_leaves_the_store_to_the_old_workers(released, store):
    released.run(programs.charge, store, ("ann",), 1)
    assert programs.summary(store) == released.run(programs.summary, store)
    assert programs.command_line("report", store)[0] == 0

    released.run(programs.charge, store, ("ann",), 2)
    assert released.run(programs.status, store)["total_cost"] == 3
    assert programs.status(store)["total_cost"] == 3


@on_every_store
def test_an_old_worker_that_is_left_fails_clearly_and_changes_nothing(released, store, provider):
    provider.reply = REPLY
    assert released.run(programs.ask, store, provider.url) is None
    with provider.hold():
        released.run(programs.start_asking, store, provider.url)
        provider.wait_for_held(1)
        assert programs.status(store)["reserved"] > 0
        programs.charge(store, (), 1)
        migrated = programs.summary(store)
    released.run(programs.finish_asking)

    refusals = [released.run(programs.ask, store, provider.url)]
    released.run(programs.charge, store, (), 1)
    released.kill()
    refusals.append(released.run(programs.ask, store, provider.url))
    for refusal in refusals:
        assert refusal.startswith("StoreUnavailableError")
        assert "Upgrade executionkit-integrations" in refusal
    assert len(provider.requests) == 2
    # The call that was running keeps its reservation, which becomes an estimate.
    assert programs.summary(store) == migrated


@on_latest_stores
def test_workers_that_start_together_are_all_served(released, store, provider):
    provider.reply = REPLY
    released.run(programs.charge, store, ("ann",), 1)
    released.kill()
    assert in_processes(4, lambda _: programs.ask(store, provider.url, ("ann",))) == [None] * 4
    assert programs.status(store)["total_cost"] == pytest.approx(1.4)


def write_until_killed(store, commands):
    """Start a write that changes no figure, and die after this many of its commands."""
    counted = itertools.count(1)

    def watch(frame, event, function):
        name = {"return": frame.f_code.co_name, "c_return": getattr(function, "__name__", "")}
        if name.get(event) in STORE_COMMANDS and next(counted) == commands:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(watch)
    sys.setprofile(watch)
    programs.override_cap(store, ("bob",), None)


@on_latest_stores
@pytest.mark.matrix
def test_a_migration_that_is_killed_at_any_point_loses_nothing(released, store):
    released.run(programs.charge, store, ("ann",), 1)
    released.run(programs.credit, store, ("ann",), 5, "ticket")
    expected = released.run(programs.summary, store)
    for commands in itertools.count(1):
        worker = forking.Process(target=write_until_killed, args=(store, commands))
        worker.start()
        worker.join()
        assert programs.summary(store) == expected
        as_released = released.run(programs.summary, store)
        assert as_released == expected or "Upgrade executionkit-integrations" in as_released
        if worker.exitcode != -signal.SIGKILL:
            break
    assert (worker.exitcode, commands > 1, as_released != expected) == (0, True, True)
    programs.credit(store, ("ann",), 5, "ticket")
    assert programs.summary(store) == expected
