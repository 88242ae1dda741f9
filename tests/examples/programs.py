"""Runs an example as a program, but in this process, which has already imported the frameworks."""

import io
import logging
import runpy
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
RATES = {"input": 2e-6, "output": 7e-6}


def run_example(name, *arguments):
    """Return the example's globals, with `stdout`, and `stderr` as a new process would show it."""
    stdout, stderr = io.StringIO(), io.StringIO()
    log = logging.StreamHandler(stderr)
    log.setLevel(logging.WARNING)
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True) as caught,
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        warnings.simplefilter("always", UserWarning)
        patch.syspath_prepend(EXAMPLES)
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.setattr(logging.root, "handlers", [log])
        names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    stderr.writelines(f"{w.message}\n" for w in caught if issubclass(w.category, UserWarning))
    return SimpleNamespace(**names, stdout=stdout.getvalue(), stderr=stderr.getvalue())


def endpoint(url, model="any-model"):
    """The arguments that point an example at a server, at `RATES`."""
    rates = ["--input-rate", RATES["input"], "--output-rate", RATES["output"]]
    return ["--base-url", url, "--model", model, *rates]
