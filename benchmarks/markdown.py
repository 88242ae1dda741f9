"""Tables, ready to paste into the docs."""

from importlib import import_module


def run_as_table(name: str) -> str:
    if name == "comparison":
        return import_module("benchmarks.comparison.report").publish()
    results = import_module(f"benchmarks.{name}").measure()
    if name == "stores":
        return table(results[0], results[1:])
    rows = [(*cells, "met" if is_met else "**missed**") for *cells, is_met in results]
    return table(["Work", "Target", "Measured", "Result"], rows)


def table(header, rows) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)
