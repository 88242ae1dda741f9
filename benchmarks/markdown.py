"""Tables, ready to paste into the docs."""

from importlib import import_module


def run_as_table(name: str) -> str:
    if name == "comparison":
        return import_module("benchmarks.comparison.report").publish()
    header, *rows = import_module(f"benchmarks.{name}").measure()
    return table(header, rows)


def table(header, rows) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)
