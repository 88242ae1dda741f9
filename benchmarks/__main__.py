"""Prints the tables of docs/benchmarks.md. `comparison` also redraws that page's chart."""

import argparse
import multiprocessing
import os
import platform
import re
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks.markdown import run_as_table

OFFLINE = ["comparison", "speed", "memory", "stores"]
PACKAGES = [
    "langchain",
    "langchain-core",
    "langchain-community",
    "langchain-openai",
    "llama-index-core",
    "llama-index-llms-openai",
    "openai",
    "redis",
]


def main() -> None:
    parser = argparse.ArgumentParser("nox -s benchmarks --", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="name",
        help=f"{', '.join(OFFLINE)} (the default is these four), or estimates",
    )
    names = parser.parse_args().names or OFFLINE
    if unknown := set(names) - {*OFFLINE, "estimates"}:
        parser.error(f"no benchmark {min(unknown)!r}: use {', '.join(OFFLINE)} or estimates")
    if "estimates" in names and not os.environ.get("REAL_MODEL_URL"):
        parser.error("estimates needs REAL_MODEL_URL, the root of a llama.cpp server")

    print(_setting(), flush=True)
    for name in names:
        # Each has a new process, so that none inherits another's hooks or heap.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"\n## {name}\n\n{process.submit(run_as_table, name).result()}", flush=True)


def _setting() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{platform.system()}, Python {platform.python_version()}, "
        f"SQLite {sqlite3.sqlite_version}; "
        f"{', '.join(f'{name} {version(name)}' for name in PACKAGES)}."
    )


if __name__ == "__main__":
    main()
