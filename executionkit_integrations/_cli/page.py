"""A page for whoever pays: spend against the cap, and what was dearest."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from html import escape
from importlib.resources import files
from string import Template

from .._books.books import Books
from .._report.arguments import Days, Query
from .._report.rows import NOT_ITEMIZED, Breakdown, break_down
from .._report.table import rounded, visible
from .._values.money import format_share
from .._values.names import path_of
from .._values.periods import FIRST_DAY, LAST_DAY, days_of, wall_clock
from .charts import daily_bars, running_total
from .nodes import Node, current_period
from .tree import BudgetTree

_MOST_SECTIONS = 5
_DEAREST = 8
_RECENT_DAYS = 30


def page_of(body: str) -> str:
    """It is ASCII, so that it reads the same in whatever encoding the shell saves it."""
    template = Template(files(__package__).joinpath("page.html").read_text("utf-8"))
    now = datetime.fromtimestamp(wall_clock(), UTC)
    page = template.substitute(body=body, made=f"{now:%Y-%m-%d %H:%M}")
    return page.encode("ascii", "xmlcharrefreplace").decode()


def overview(books: Books, tree: BudgetTree, query: Query) -> str:
    """A section for each top budget, or one for them all if they are many."""
    tops = tree.read(None, None)
    if len(tops) > _MOST_SECTIONS:
        return _section(books, tops, query)
    sections = [_section(books, [node], query) for node in tops]
    return "".join(sections) or "<h1>The store holds no budgets.</h1>"


def _section(books: Books, tops: Sequence[Node], query: Query) -> str:
    periods = [current_period(node.key, node.label) for node in tops]
    node = tops[0] if len(tops) == 1 else None
    today = max(period.slot.day for period in periods)
    # A day or an hour is too short to chart by day, and many budgets share no period.
    is_one_period = not query.days and node is not None and node.label.per not in ("day", "hour")
    days = None if is_one_period else query.days or _recent_days(today)

    def spend_by(name: str, top: int | None = query.top or _DEAREST) -> Breakdown:
        depth = query.depth if query.depth is not None else 1 if node else 0
        return break_down(books, periods, Query((name,), days, depth, top))

    daily = spend_by("day", top=None)
    costs = {day: tally.cost for (day,), tally in daily.rows}
    axis = _axis(days or Days(*days_of(periods[0].slot, periods[0].per)), costs, today)
    daily_cap = node.cap if node and node.label.per == "day" else None
    charts = [_card("Spend by day", daily_bars(axis, costs, daily_cap))]
    if node and is_one_period:
        charts.insert(0, _card("Total so far", running_total(axis, costs, today, node)))

    title = path_of(node.key) if node else f"{len(tops):,} budgets"
    figures = _against_the_cap(node) if node and not query.days else []
    if days:
        figures.append(_figure("Spent in these days", rounded(daily.total.cost), _doubts(daily)))
    else:
        figures.append(_figure("Calls", f"{daily.total.calls:,}", _doubts(daily)))
    dearest = [
        _card(f"Dearest {name}s", _ranking(spend_by(name), title if node else None))
        for name in ("budget", "model", "step")
    ]
    return (
        f"<article><h1>{_text(title)}</h1><p>{daily.covers or 'All time'}</p>"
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


def _against_the_cap(node: Node) -> list[str]:
    spent, cap, projected = node.balance.spent, node.cap, node.projected

    def of_cap(name: str, amount: int) -> str:
        note = f"{format_share(amount / cap)} of the cap" if cap else ""
        return _figure(name, rounded(amount), note, is_over=cap is not None and amount > cap)

    figures = [of_cap(f"Spent {node.period}" if node.label.per else "Spent", spent)]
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
    content = f"<strong>{value}</strong><p>{escape(note)}</p>"
    return _card(name, f'<div class="over">{content}</div>' if is_over else content)


def _card(heading: str, content: str) -> str:
    return f"<section><h2>{heading}</h2>{content}</section>"


def _ranking(spend: Breakdown, parent: str | None) -> str:
    """A bar for each row. Budgets are named without their parent's path."""
    items = []
    for (name,), tally in spend.rows:
        if parent and spend.by == ("budget",):
            name = name.removeprefix(parent + "/")
        share = min(max(tally.cost / (spend.total.cost or 1), 0), 1)
        items.append(
            f"<li><bdi>{_text(name or f'(no {spend.by[0]})')}</bdi><b>{rounded(tally.cost)}</b>"
            f"<small>{escape(format_share(share))}</small>"
            f'<i style="--share:{share:.1%}"></i></li>'
        )
    return f"<ol>{''.join(items)}</ol>" if items else "<p>Nothing was spent.</p>"


def _text(name: str) -> str:
    return escape(visible(name))
