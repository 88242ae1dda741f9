"""Runs the command line in this process, as `python -m executionkit_integrations` does."""

import runpy
import sys
from unittest import mock

import pytest


def main(arguments):
    """Returns the exit status."""
    argv = ["executionkit-cost", *arguments]
    with mock.patch.object(sys, "argv", argv), pytest.raises(SystemExit) as caught:
        runpy.run_module("executionkit_integrations", run_name="__main__")
    return caught.value.code
