"""The `Store` contract, kept in SQL tables."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ..._values.names import root_of
from ..._values.periods import ALL_TIME
from ..._values.usage import Tally
from .._contract import Access
from .._errors import read_only
from .._format import DROPS_AT_ONCE, LIMB, decode_entry, decode_label, join, keep_until, to_json
from .._types import (
    Account,
    Balance,
    Clearing,
    Entry,
    Grouping,
    Label,
    Outcome,
    Ranking,
    Row,
    Write,
    is_near,
)
from .database import Database, Rows, Statement, balance_of, indexed_run_id, microseconds

# A listing reads a page of budgets at a time, and sizes each to take at most about this long.
_PAGE_SECONDS = 0.25
_FIRST_PAGE, _LARGEST_PAGE = 16, 8192
_RANKED_AT_ONCE = 25_000
_ENTRIES_AT_ONCE = 1000
_LAST_CHARACTER = "\x7f"  # It sorts after every character that a budget's key can have.


class _Page(NamedTuple):
    """A range of keys, with both its ends, and the budgets in it that have a total."""

    first: str
    last: str
    budgets: list[str]


class SqlStore:
    def __init__(self, database: Database, timeout: float, access: Access) -> None:
        self.identity = database.identity
        self.target = database.target
        self._database = database
        self._timeout = timeout
        self._access = access
        self._sql = database.sql
        self._balances = (
            self._sql.balances()
        )  # Made once, as a tool's check may read with each call.
        self._swept_to: int | None = None

    def write(self, writes: Sequence[Write]) -> list[Outcome]:
        return self._writable().write(writes)

    def renew(self, root: str, entry_ids: Sequence[str], lease: float) -> None:
        renewal = {"root": root, "ids": to_json(list(entry_ids)), "lease": lease}
        self._writable().change(root, Statement(self._sql.renew(), renewal))

    def override(self, root: str, budget: str, cap: int | None) -> None:
        if cap is None:
            statement = Statement(self._sql.delete("overrides"), _page_of([budget]))
        else:
            high, low = divmod(cap, LIMB)
            statement = Statement(
                self._sql.override(), {"budget": budget, "high": high, "low": low}
            )
        self._writable().change(root, statement, is_durable=True)

    def mark(self, root: str, account: Account, name: str, token: str) -> bool:
        budget, period = account
        encode = self._database.encode_name
        mark = {"budget": budget, "period": period, "keep_until": keep_until(period)}
        mark |= {"name": encode(name), "token": encode(token)}
        [(is_ours,)] = self._writable().change(root, *_each(self._sql.mark(), mark))
        return bool(is_ours)

    def clear(self, root: str, budgets: Sequence[str], clearing: Clearing) -> None:
        sql, page = self._sql, _page_of(budgets)
        statements = [Statement(sql.delete("claims"), page)]
        if clearing.days is None:
            statements.append(Statement(sql.delete("spending"), page))
        else:
            statements += self._taking_out_rows(page | {"hour": clearing.hour}, clearing.days)
        for period, parts in clearing.credits.items():
            taking = page | {"period": period, "periods": to_json(parts)}
            statements += _each(sql.subtract_credits(), taking)
        periods = page | {"periods": to_json(clearing.periods)}
        statements += _each(sql.clear_totals(is_every_period=clearing.days is None), periods)
        if clearing.forgets:
            statements += _each(map(sql.delete, ("labels", "overrides", "receipts")), page)
            if root in budgets:
                statements.append(Statement(sql.delete_steps(), {"root": root}))
        self._writable().change(root, *statements, is_durable=True)

    def forget_calls(self, root: str, top: str) -> bool:
        forgetting = self._sql.forget_calls(is_root=top == root)
        for first, last in [(top, top), _descendants_of(top)]:
            some = {"first": first, "last": last, "count": _ENTRIES_AT_ONCE}
            [(has_more,)] = self._writable().change(root, *_each(forgetting, some))
            if has_more:
                return True
        return False

    def drop_expired(self, roots: Collection[str], now: int) -> bool:
        if now == self._swept_to:
            return False  # One sweep covers every tree.
        some = {"now": now, "count": DROPS_AT_ONCE}
        [(has_more,)] = self._writable().change(None, *_each(self._sql.drop_expired(), some))
        self._swept_to = None if has_more else now
        return bool(has_more)

    def read(self, root: str, accounts: Sequence[Account]) -> tuple[list[Balance], list[Entry]]:
        budgets_by_period: dict[str, list[str]] = {}
        for budget, period in accounts:
            budgets_by_period.setdefault(period, []).append(budget)
        queries = [
            Statement(self._balances, {"budgets": to_json(budgets), "period": period})
            for period, budgets in budgets_by_period.items()
        ]
        overdue_query = Statement(self._sql.holds(is_overdue=True), {"root": root})
        *results, overdue = self._database.query(*queries, overdue_query)
        balances = {
            (row[0], period): balance_of(row[1:])
            for period, rows in zip(budgets_by_period, results, strict=True)
            for row in rows
        }
        entries = [decode_entry(root, record) for (record,) in overdue]
        return [balances[account] for account in accounts], entries

    def holds(self, root: str, which: Literal["live", "overdue"]) -> list[Entry]:
        query = Statement(self._sql.holds(is_overdue=which == "overdue"), {"root": root})
        [rows] = self._database.query(query)
        return [decode_entry(root, record) for (record,) in rows]

    def journal(
        self, root: str, budget: str, since: float, until: float, run_id: str | None
    ) -> Iterator[Entry]:
        if not self._database.has_journal():
            return
        sql = self._sql.journal() if run_id is None else self._sql.journal_of_run()
        page = {"budget": budget, "time": microseconds(since), "until": microseconds(until)}
        page |= {"id": "", "count": _ENTRIES_AT_ONCE}
        page["run_id"] = self._database.encode_name(indexed_run_id(run_id or ""))
        while True:
            rows = sorted(self._listed(Statement(sql, page)))
            for _, _, revision, record in rows:
                entry = decode_entry(root, record, revision) if record else None
                if entry and entry.details and run_id in (None, entry.details.run_id):
                    yield entry
            if run_id is not None or len(rows) < _ENTRIES_AT_ONCE:
                return
            page["time"], page["id"] = rows[-1][:2]

    def sums(
        self,
        root: str,
        budget: str,
        first_day: str,
        last_day: str,
        *,
        hour: int | None,
        by: Collection[Grouping],
        depth: int | None,
    ) -> Iterator[Row]:
        span = {"first_day": first_day, "last_day": last_day, "hour": hour}
        summing = Statement(self._sql.sums(by), span)
        yield from self._rows(summing, [budget])
        if depth == 0:
            return
        if not by and hour is None:
            summing = self._totals_instead(summing, budget) or summing
        for page in self._pages(*_descendants_of(budget)):
            near = [key for key in page.budgets if is_near(key, budget, depth)]
            yield from self._rows(summing, near)

    def ranking(self, root: str, budget: str, period: str, count: int) -> Ranking:
        level = budget.count("/") + 1
        dearest, children, total, is_flat = [], 0, Tally(), True
        first, last = _descendants_of(budget)
        while first <= last:
            keys = {"first": first, "last": last, "skipped": _RANKED_AT_ONCE}
            [(end,)] = self._listed(Statement(self._sql.end_of_page(), keys)) or [(last,)]
            page = {"first": first, "last": end, "period": period, "level": level, "count": count}
            for key, deepest, budgets, *tally in self._listed(Statement(self._sql.ranking(), page)):
                if key:
                    dearest.append((key, join(tally)))
                    continue
                is_flat = is_flat and deepest in (None, level)
                if budgets:
                    children, total = children + budgets, total.plus(join(tally))
            first = _after(end)
        dearest.sort(key=lambda child: (-child[1].cost, child[0]))
        return Ranking(dearest[:count], children, total, is_flat)

    def budgets(self, root: str, top: str) -> Iterator[tuple[str, Label | None]]:
        yield from self._labelled(top, top)
        yield from self._labelled(*_descendants_of(top))

    def roots(self) -> list[str]:
        roots: list[str] = []
        first = ""
        while True:
            page = self._page(first, _LAST_CHARACTER, _LARGEST_PAGE)
            roots += map(root_of, self._labels_in(page))
            if page.last == _LAST_CHARACTER:
                return list(dict.fromkeys(roots))
            root, is_descendant, _ = page.last.partition("/")
            first = _after(_descendants_of(root)[1] if is_descendant else root)

    def close(self) -> None:
        self._database.close()

    def _writable(self) -> Database:
        if self._access == "read":
            raise read_only(self.identity)
        return self._database

    def _listed(self, query: Statement) -> Rows:
        return self._database.query(query, is_listing=True)[0]

    def _taking_out_rows(
        self, page: dict[str, Any], days: Mapping[str, Sequence[str]]
    ) -> list[Statement]:
        """Each total is updated once, for all the days that it has. They follow one another."""
        days_by_period: dict[str, list[str]] = {}
        for day, periods in days.items():
            for period in periods:
                days_by_period.setdefault(period, []).append(day)
        statements = [
            Statement(self._sql.subtract_rows(), page | _span(its_days) | {"period": period})
            for period, its_days in days_by_period.items()
        ]
        of_all_days = [self._sql.subtract_rows(from_hours=True), self._sql.delete_rows()]
        return statements + _each(of_all_days, page | _span(days))

    def _rows(self, summing: Statement, budgets: Sequence[str]) -> Iterator[Row]:
        decode = self._database.decode_name
        for key, day, model, step, *tally in self._listed(_for_page(summing, budgets)):
            yield Row(key, day, decode(model), decode(step), join(tally))

    def _totals_instead(self, summing: Statement, top: str) -> Statement | None:
        """A query that reads one total for each budget, if that gives what `summing` would.

        It does if the days lie in a period, and hold all that `top` has spent in that period.
        """
        first_month, last_month = (summing.parameters[end][:7] for end in ("first_day", "last_day"))
        for period in [first_month, ALL_TIME] if first_month == last_month else [ALL_TIME]:
            reading = Statement(self._sql.live_totals(), {"period": period})
            queries = _for_page(summing, [top]), _for_page(reading, [top])
            sums, totals = self._database.query(*queries, is_listing=True)
            if totals and _tallies(sums) == _tallies(totals):
                return reading
        return None

    def _labelled(self, first: str, last: str) -> Iterator[tuple[str, Label | None]]:
        for page in self._pages(first, last):
            labels = self._labels_in(page)
            yield from ((key, decode_label(labels[key])) for key in sorted(labels))

    def _labels_in(self, page: _Page) -> dict[str, str | None]:
        """Every budget in the page's range, with its stored label if it has one."""
        keys = {"first": page.first, "last": page.last}
        queries = Statement(self._sql.other_budgets(), keys), Statement(self._sql.labels(), keys)
        others, labels = self._database.query(*queries, is_listing=True)
        return dict.fromkeys([*page.budgets, *(key for (key,) in others)]) | dict(labels)

    def _pages(self, first: str, last: str) -> Iterator[_Page]:
        """Pages that cover a range. Each one's size follows from how long the one before took."""
        size = _FIRST_PAGE
        while True:
            began = time.monotonic()
            page = self._page(first, last, size)
            yield page
            if page.last == last:
                return
            first = _after(page.last)
            is_quick = time.monotonic() - began < min(_PAGE_SECONDS, self._timeout / 10)
            size = min(size * 2, _LARGEST_PAGE) if is_quick else max(size // 2, _FIRST_PAGE)

    def _page(self, first: str, last: str, size: int) -> _Page:
        keys = {"first": first, "last": last, "count": size}
        rows = self._listed(Statement(self._sql.budgets_with_total(), keys))
        budgets = [key for (key,) in rows]
        return _Page(first, budgets[-1] if len(budgets) == size else last, budgets)


def _each(sqls: Iterable[str], parameters: Mapping[str, Any]) -> list[Statement]:
    return [Statement(sql, parameters) for sql in sqls]


def _page_of(budgets: Sequence[str]) -> dict[str, Any]:
    first, last = min(budgets, default=""), max(budgets, default="")
    return {"budgets": to_json(budgets), "first": first, "last": last}


def _span(days: Collection[str]) -> dict[str, Any]:
    return {"first_day": min(days), "last_day": max(days)}


def _descendants_of(budget: str) -> tuple[str, str]:
    """The first and last key that a descendant can have."""
    return f"{budget}/", f"{budget}/{_LAST_CHARACTER}"


def _for_page(query: Statement, budgets: Sequence[str]) -> Statement:
    return Statement(query.sql, {**query.parameters, **_page_of(budgets)})


def _tallies(rows: Rows) -> list[Tally]:
    return [join(tally) for _budget, _day, _model, _step, *tally in rows]


def _after(key: str) -> str:
    """The start of the range that follows this key. A space sorts before all that keys hold."""
    return key + " "
