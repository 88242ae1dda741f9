"""Runs the released packages beside this one, so that tests can compare them."""

import pickle
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

FIRST, LATEST = "00a8d54", "cc206ae"
HERE = Path(__file__).parent
ROOT = HERE.parent.parent

# Postgres, credits and overrides came with the latest release.
LATEST_STORES = [(LATEST, "sqlite"), (LATEST, "redis"), (LATEST, "postgres")]
ALL_STORES = [(FIRST, "sqlite"), (FIRST, "redis"), *LATEST_STORES]

on_every_store = pytest.mark.parametrize(("released", "store"), ALL_STORES, indirect=True)
on_latest_stores = pytest.mark.parametrize(("released", "store"), LATEST_STORES, indirect=True)


class ReleasedWorker:
    """Runs the functions of `programs` in a process that has a released package."""

    def __init__(self, process):
        self._process = process

    def run(self, program, *arguments):
        return self._send((program, arguments))

    def kill(self):
        """End the process with no clean-up. The next program runs in a new one."""
        self._send(None)

    def _send(self, request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        result, failure = pickle.load(self._process.stdout)
        assert failure is None, f"The released package failed:\n{failure}"
        return result


@pytest.fixture(scope="session")
def worker_of(tmp_path_factory):
    @cache
    def start(release):
        directory = tmp_path_factory.mktemp(release)
        _export(release, directory)
        shutil.copytree(HERE, directory / "tests" / "release", dirs_exist_ok=True)
        # `-m` puts the working directory first on the path, so the exported package is imported.
        command = [sys.executable, "-m", "tests.release.worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = processes.enter_context(subprocess.Popen(command, cwd=directory, **pipes))
        return ReleasedWorker(process)

    with ExitStack() as processes:
        yield start


@pytest.fixture
def released(request, worker_of):
    worker = worker_of(request.param)
    _wait_if_a_period_is_about_to_turn()
    yield worker
    worker.kill()


@pytest.fixture
def store(request):
    """The URL of an empty store."""
    return request.getfixturevalue(f"{request.param}_url")


def _wait_if_a_period_is_about_to_turn():
    """Two releases' figures agree only within one period. India's hours turn at UTC's half past."""
    seconds_left = -time.time() % 1800
    if seconds_left < 30:
        time.sleep(seconds_left)


def _export(release, directory):
    if not shutil.which("git"):
        pytest.skip("git is needed to export the released package")
    archive = directory / "release.tar"
    command = ["git", "archive", f"--output={archive}", release]
    if subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"This checkout's history does not reach the release {release}")
    subprocess.run(["tar", "-xf", archive], cwd=directory, check=True)
