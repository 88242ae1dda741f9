"""Writes rates files, and exports with the providers' columns. Each returns the file's name."""

from datetime import datetime
from pathlib import Path


def write(name, *lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


def rates_file(models):
    """`models` has the text of each model's table, in rates per million."""
    tables = (
        f'[models."{model}"]\n{keys.replace(", ", chr(10))}' for model, keys in models.items()
    )
    return write("rates.toml", 'unit = "per_million"', *tables)


def openai_usage(rows, name="usage.csv"):
    """A row is a day, a model, the calls, and the tokens in and out."""
    header = "num_model_requests,model,input_tokens,output_tokens,input_cached_tokens"
    lines = (f"{_times(day)},{n}.0,{model},{i}.0,{o}.0,0.0" for day, model, n, i, o in rows)
    return write(name, f"{_TIMES},{header}", *lines)


def openai_cost(rows, name="cost.csv"):
    """A row is a day, a line item, an amount, and a number of tokens or ""."""
    header = "amount_value,amount_currency,quantity,quantity_unit,line_item"
    lines = (f'{_times(day)},{cost},usd,{n},tokens,"{item}"' for day, item, cost, n in rows)
    return write(name, f"{_TIMES},{header}", *lines)


def anthropic_usage(rows):
    """A row is a time, a model, and its five counts as one text."""
    kinds = ("no_cache", "cache_write_5m", "cache_write_1h", "cache_read")
    counts = ",".join(f"usage_input_tokens_{kind}" for kind in kinds)
    header = f"usage_date_utc,model_version,{counts},usage_output_tokens"
    return write("claude-usage.csv", header, *map(",".join, rows))


def anthropic_cost(rows):
    """A row is a day, a display name and an amount."""
    lines = (
        f"{day},{name},≤ 200k,{cost},{'web_search' if name == '--' else 'token'}"
        for day, name, cost in rows
    )
    return write(
        "claude-cost.csv", "usage_date_utc,model,context_window,cost_usd,cost_type", *lines
    )


_TIMES = "start_time,end_time,start_time_iso,end_time_iso"


def _times(day):
    start = int(datetime.fromisoformat(f"{day}T00:00Z").timestamp())
    return f"{start},{start + 60},{day}T00:00:00,{day}T00:01:00"
