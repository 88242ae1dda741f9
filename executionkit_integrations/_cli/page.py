"""A page for whoever pays: spend against the cap, and what was dearest."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from importlib.resources import files
from string import Template

from .._books.books import Books
from .._report.arguments import Days, Query
from .._report.breakdown import NOT_ITEMIZED, Breakdown
from .._report.html import escaped
from .._report.sums import break_down
from .._report.table import rounded
from .._values.money import format_share
from .._values.names import path_of
from .._values.periods import FIRST_DAY, LAST_DAY, wall_clock
from .budgets import Budget, calendar_of
from .charts import daily_bars, running_total

_MOST_SECTIONS = 5
_DEAREST = 8
_RECENT_DAYS = 30


def page_of(body: str) -> str:
    """It is ASCII, so that it reads the same in whatever encoding the shell saves it."""
    template = Template(files(__package__).joinpath("page.html").read_text("utf-8"))
    now = datetime.fromtimestamp(wall_clock(), UTC)
    page = template.substitute(body=body, made=f"{now:%Y-%m-%d %H:%M}")
    return page.encode("ascii", "xmlcharrefreplace").decode()


def overview(books: Books, tops: Sequence[Budget], query: Query, days: Days | None) -> str:
    """A section for each top budget, the dearest first, or one for them all if they are many."""
    if len(tops) > _MOST_SECTIONS:
        return _section(books, tops, query, days)
    in_order = sorted(tops, key=lambda top: (-top.balance.spent, top.key))
    sections = [_section(books, [top], query, days) for top in in_order]
    return "".join(sections) or "<h1>The store holds no budgets.</h1>"


def _section(books: Books, tops: Sequence[Budget], query: Query, chosen: Days | None) -> str:
    only = tops[0] if len(tops) == 1 else None
    today = max(calendar_of(top.label).now().day for top in tops)
    # A day or an hour is too short to chart by day, and many budgets share no period.
    is_one_period = not chosen and only is not None and only.label.per not in ("day", "hour")
    days = None if is_one_period else chosen or _recent_days(today)
    spends = [top.spend(books, days) for top in tops]

    daily = break_down(spends, Query(("day",), depth=None, top=None))
    costs = {day: tally.cost for (day,), tally in daily.lines()}
    axis = _axis(spends[0].days, costs, today)
    daily_cap = only.cap if only and only.label.per == "day" else None
    charts = [_card("Spend by day", daily_bars(axis, costs, daily_cap))]
    if only and is_one_period:
        charts.insert(0, _card("Total so far", running_total(axis, costs, today, only)))

    figures = _against_the_cap(only) if only and not chosen else []
    if days:
        figures.append(_figure("Spent in these days", rounded(daily.total.cost), _doubts(daily)))
    else:
        figures.append(_figure("Calls", f"{daily.total.calls:,}", _doubts(daily)))

    title = path_of(only.key) if only else f"{len(tops):,} budgets"
    depth = query.depth if query.depth is not None else 1 if only else 0
    dearest = []
    for name in ("budget", "model", "step"):
        spend = break_down(spends, Query((name,), depth, query.top or _DEAREST))
        prefix = f"{title}/" if only and name == "budget" else ""
        dearest.append(_card(f"Dearest {name}s", _ranking(spend, prefix)))
    return (
        f"<article><h1>{escaped(title)}</h1><p>{daily.covers or 'All time'}</p>"
        f'<div class="figures">{"".join(figures)}</div>'
        f'<div class="cards">{"".join(charts)}</div>'
        f'<div class="cards">{"".join(dearest)}</div></article>'
    )


def _recent_days(today: str) -> Days:
    first = max(date.fromisoformat(today).toordinal() - (_RECENT_DAYS - 1), 1)
    return Days(str(date.fromordinal(first)), today)


def _axis(days: Days, costs: dict[str, int], today: str) -> list[str]:
    """Every day to chart. A span of years is cut to the recent days and those with spend."""
    is_open = days.first == FIRST_DAY or days.last == LAST_DAY
    if is_open or int(days.last[:4]) - int(days.first[:4]) > 1:
        shown = [*_recent_days(min(today, days.last)), *costs.keys() - {NOT_ITEMIZED}]
        days = Days(max(min(shown), min(days.first, today)), max(shown))
    first, last = map(date.fromisoformat, days)
    return [str(first + timedelta(number)) for number in range((last - first).days + 1)]


def _against_the_cap(budget: Budget) -> list[str]:
    spent, cap, projected = budget.balance.spent, budget.cap, budget.projected

    def of_cap(name: str, amount: int) -> str:
        note = f"{format_share(amount / cap)} of the cap" if cap else ""
        return _figure(name, rounded(amount), note, is_over=cap is not None and amount > cap)

    figures = [of_cap(f"Spent {budget.period}" if budget.label.per else "Spent", spent)]
    if cap is not None:
        figures.append(_figure("Cap", rounded(cap), f"{rounded(max(cap - spent, 0))} left"))
    if projected is not None:
        figures.append(of_cap("Projected at this pace", projected))
    return figures


def _doubts(spend: Breakdown) -> str:
    """What keeps the total from being exact."""
    total = spend.total
    doubts = [f"{rounded(total.estimated)} of the spend is estimated"] if total.estimated else []
    if total.unpriced_tokens:
        doubts.append(f"{total.unpriced_tokens:,} tokens had no rate")
    return "; ".join(doubts)


def _figure(name: str, value: str, note: str, is_over: bool = False) -> str:
    content = f"<strong>{value}</strong><p>{escaped(note)}</p>"
    return _card(name, f'<div class="over">{content}</div>' if is_over else content)


def _card(heading: str, content: str) -> str:
    return f"<section><h2>{heading}</h2>{content}</section>"


def _ranking(spend: Breakdown, prefix: str) -> str:
    """A bar for each row, which is named without the prefix."""
    items = []
    for (name,), tally in spend.lines():
        shown = name.removeprefix(prefix) or f"(no {spend.query.by[0]})"
        share = min(max(tally.cost / (spend.total.cost or 1), 0), 1)
        items.append(
            f"<li><bdi>{escaped(shown)}</bdi><b>{rounded(tally.cost)}</b>"
            f"<small>{escaped(format_share(share))}</small>"
            f'<i style="--share:{share:.1%}"></i></li>'
        )
    return f"<ol>{''.join(items)}</ol>" if items else "<p>Nothing was spent.</p>"
