"""Runs the released package beside this one, so that tests can compare the two."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "00a8d54"
HERE = Path(__file__).parent
ROOT = HERE.parent.parent


class ReleasedWorker:
    """Runs the functions of `programs` in a process that has the released package."""

    def __init__(self, process):
        self._process = process

    def run(self, program, *arguments):
        pickle.dump((program, arguments), self._process.stdin)
        self._process.stdin.flush()
        result, failure = pickle.load(self._process.stdout)
        assert failure is None, f"The released package failed:\n{failure}"
        return result


class CurrentWorker:
    """Runs them here, with this commit's package."""

    def run(self, program, *arguments):
        return program(*arguments)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    _export_release(directory)
    shutil.copytree(HERE, directory / "tests" / "release")
    # `-m` puts the working directory first on the path, so the exported package is imported.
    command = [sys.executable, "-m", "tests.release.worker"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=directory, **pipes) as process:
        yield ReleasedWorker(process)
        process.kill()


@pytest.fixture
def current():
    return CurrentWorker()


@pytest.fixture(params=["released first", "current first"])
def workers(request, released, current):
    """A worker of each version, in each order."""
    return (released, current) if request.param == "released first" else (current, released)


@pytest.fixture(params=["sqlite", "redis"])
def store(request):
    """The URL of an empty store, for each kind that the release has."""
    return request.getfixturevalue(f"{request.param}_url")


def _export_release(directory):
    if not shutil.which("git"):
        pytest.skip("git is needed to export the released package")
    archive = directory / "release.tar"
    command = ["git", "archive", f"--output={archive}", RELEASE]
    if subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"This checkout's history does not reach the release, {RELEASE}")
    subprocess.run(["tar", "-xf", archive], cwd=directory, check=True)
