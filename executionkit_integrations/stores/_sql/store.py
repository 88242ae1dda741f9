"""The `Store` contract, kept in SQL tables. Each database adds `write`, and runs the statements."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, Literal

from ..._values.names import root_of
from ..._values.periods import ALL_TIME
from ..._values.usage import Tally
from .._format import (
    DROPS_AT_ONCE,
    LIMB,
    balance_from,
    decode_entry,
    decode_label,
    join,
    keep_until,
    to_json,
)
from .._types import (
    Account,
    Balance,
    Clearing,
    Entry,
    Keys,
    Label,
    Ranking,
    Row,
    Selection,
    below,
    subtree,
)
from . import removal
from .dialect import IN_TIME, Dialect
from .limbs import TALLY, listed, summed
from .tables import Rows, Statement, each, indexed_run_id, microseconds

# Each purpose has connections of its own, so that no call waits for a report.
Purpose = Literal["writing", "reading", "listing"]

# A listing reads a page of budgets at a time, and sizes each to take at most about this long.
_PAGE_SECONDS = 0.25
_FIRST_PAGE, _LARGEST_PAGE = 16, 16384
_ENTRIES_AT_ONCE = 1000
_LEVEL = "length(budget) - length(replace(budget, '/', ''))"  # How many ancestors it has.


class SqlStore(ABC):
    def __init__(self, sql: Dialect, timeout: float) -> None:
        self._sql = sql
        self._timeout = timeout
        # Made once, as a tool's check may read with each call.
        self._balances = sql.balance("items.value", "$period", sql.items("$budgets"))
        self._swept_to: int | None = None

    @abstractmethod
    def _change(self, root: str | None, *statements: Statement, is_durable: bool = False) -> Rows:
        """One transaction, serial with the tree's writes. Gives the last statement's rows.

        Args:
            is_durable: Wait for the disk. Otherwise a commit outlives its process, but perhaps
                not a power cut.
        """

    @abstractmethod
    def _query(self, purpose: Purpose, *queries: Statement) -> list[Rows]:
        """Each query's rows, all from one moment."""

    @abstractmethod
    def _has_journal(self) -> bool:
        """Format 1 has none."""

    def renew(self, root: str, entry_ids: Sequence[str], lease: float) -> None:
        sql = self._sql
        renewing = f"""UPDATE {sql.table("holds")} SET lease_end = {sql.clock} + $lease
            WHERE {sql.same("root", "$root")} AND {sql.among("id", "$ids")}
            AND lease_end > {sql.clock}"""
        self._change(root, (renewing, {"root": root, "ids": to_json(entry_ids), "lease": lease}))

    def override(self, root: str, budget: str, cap: int | None) -> None:
        overrides = self._sql.table("overrides")
        sqls = [f"DELETE FROM {overrides} WHERE {self._sql.same('budget', '$budget')}"]
        if cap is not None:
            sqls.append(f"INSERT INTO {overrides} VALUES ($budget, $high, $low)")
        high, low = divmod(cap or 0, LIMB)
        self._change(root, *each(sqls, budget=budget, high=high, low=low), is_durable=True)

    def mark(self, root: str, account: Account, name: str, token: str) -> bool:
        sql, (budget, period) = self._sql, account
        sqls = [
            f"""INSERT INTO {sql.table("claims")}
                VALUES ($budget, $period, $name, $token, $until) ON CONFLICT DO NOTHING""",
            f"""SELECT token = $token FROM {sql.table("claims")}
                WHERE {sql.same("budget", "$budget")} AND period = $period AND name = $name""",
        ]
        mark = {"name": sql.encode_name(name), "token": sql.encode_name(token)}
        marking = each(sqls, budget=budget, period=period, until=keep_until(period), **mark)
        [(is_ours,)] = self._change(root, *marking)
        return bool(is_ours)

    def clear(self, root: str, budgets: Sequence[str], clearing: Clearing) -> None:
        self._change(root, *removal.clear(self._sql, root, budgets, clearing), is_durable=True)

    def forget_calls(self, root: str, keys: Keys) -> bool:
        sqls = removal.forget_calls(self._sql, is_whole_tree=keys in subtree(root))
        [(has_more,)] = self._change(root, *each(sqls, count=_ENTRIES_AT_ONCE, **keys._asdict()))
        return bool(has_more)

    def drop_expired(self, roots: Collection[str], now: int) -> bool:
        if now == self._swept_to:
            return False  # One sweep covers every tree.
        dropping = each(removal.drop_expired(self._sql), now=now, count=DROPS_AT_ONCE)
        [(has_more,)] = self._change(None, *dropping)
        self._swept_to = None if has_more else now
        return bool(has_more)

    def read(self, root: str, accounts: Sequence[Account]) -> tuple[list[Balance], list[Entry]]:
        budgets_by_period: dict[str, list[str]] = {}
        for budget, period in accounts:
            budgets_by_period.setdefault(period, []).append(budget)
        queries = [
            (self._balances, {"budgets": to_json(budgets), "period": period})
            for period, budgets in budgets_by_period.items()
        ]
        *results, overdue = self._query("reading", *queries, self._holds(root, "overdue"))
        balances = {
            (budget, period): balance_from(numbers)
            for period, rows in zip(budgets_by_period, results, strict=True)
            for budget, *numbers in rows
        }
        entries = [decode_entry(root, record) for (record,) in overdue]
        return [balances[account] for account in accounts], entries

    def holds(self, root: str, which: Literal["live", "overdue"]) -> list[Entry]:
        [rows] = self._query("reading", self._holds(root, which))
        return [decode_entry(root, record) for (record,) in rows]

    def journal(
        self, root: str, budget: str, since: float, until: float, run_id: str | None
    ) -> Iterator[Entry]:
        if not self._has_journal():
            return
        query = _page_of_journal(self._sql, is_of_a_run=run_id is not None)
        page = {"budget": budget, "time": microseconds(since), "until": microseconds(until)}
        page |= {"id": "", "run_id": self._sql.encode_name(indexed_run_id(run_id or ""))}
        while True:
            rows = sorted(self._listed(query, count=_ENTRIES_AT_ONCE, **page))
            for _, _, revision, record in rows:
                entry = decode_entry(root, record, revision) if record else None
                if entry and entry.details and run_id in (None, entry.details.run_id):
                    yield entry
            if run_id is not None or len(rows) < _ENTRIES_AT_ONCE:
                return
            page["time"], page["id"] = rows[-1][:2]

    def sums(self, root: str, selection: Selection) -> Iterator[Row]:
        sql = self._sql
        keys, deepest, first_day, last_day, hour, by = selection
        names = [name if name in by else "''" for name in ("day", "model", "step")]
        query = f"""SELECT budget, {listed(names)}, {summed(TALLY)} FROM {sql.table("spending")}
            WHERE {sql.each_in_range()} AND {_LEVEL} <= $deepest AND {IN_TIME}
            GROUP BY {listed(["budget", *(name for name in names if name in by)])}"""
        span = {"first_day": first_day, "last_day": last_day, "hour": hour}
        for rows in self._paged(query, keys, deepest=deepest, **span):
            for key, day, model, step, *tally in rows:
                yield Row(key, day, sql.decode_name(model), sql.decode_name(step), join(tally))

    def totals(self, root: str, keys: Keys, period: str) -> Iterator[tuple[str, Tally]]:
        query = f"""SELECT budget, {listed(TALLY)} FROM {self._sql.table("totals")}
            WHERE {self._sql.in_range()} AND period = $period"""
        for rows in self._paged(query, keys, period=period):
            yield from ((key, join(tally)) for key, *tally in rows)

    def ranking(self, root: str, budget: str, period: str, count: int) -> Iterator[Ranking]:
        level = budget.count("/") + 1
        query = f"""WITH below AS (
                SELECT budget, {_LEVEL} AS level, {listed(TALLY)} FROM {self._sql.table("totals")}
                WHERE {self._sql.in_range()} AND period = $period
                AND ({" OR ".join(f"{column} != 0" for column in reversed(TALLY))})
            )
            SELECT * FROM (
                SELECT budget, level, 1, {listed(TALLY)} FROM below WHERE level = $level
                ORDER BY cost_high DESC, cost_low DESC, budget LIMIT $count
            ) AS dearest
            UNION ALL SELECT '', (SELECT max(level) FROM below), count(*), {summed(TALLY)}
                FROM below WHERE level = $level"""
        for rows in self._scanned(query, below(budget), period=period, level=level, count=count):
            (_, deepest, children, *total), *ranked = sorted(rows)  # The sum has no key.
            dearest = [(key, join(tally)) for key, _, _, *tally in ranked]
            is_flat = deepest in (None, level)
            yield Ranking(dearest, children, join(total) if children else Tally(), is_flat)

    def budgets(self, root: str, keys: Keys) -> Iterator[tuple[str, Label | None]]:
        def in_range(table: str) -> str:
            return f"FROM {self._sql.table(table)} WHERE {self._sql.in_range()}"

        query = f"""SELECT budget, label {in_range("labels")}
            UNION ALL SELECT budget, '' {in_range("totals")} AND period = '{ALL_TIME}'"""
        for table in ("overrides", "receipts", "claims"):
            query += f" UNION ALL SELECT DISTINCT budget, '' {in_range(table)}"
        for rows in self._paged(query, keys):
            labels: dict[str, str] = dict(sorted(rows))  # A budget's label comes last of its rows.
            yield from ((key, decode_label(label)) for key, label in labels.items())

    def roots(self) -> list[str]:
        found: list[str] = []
        keys = Keys()
        while page := [key for key, _ in islice(self.budgets("", keys), _ENTRIES_AT_ONCE)]:
            found += map(root_of, page)
            # Once in a root's descendants, pass over the rest of them.
            keys = keys.after(below(found[-1]).last if "/" in page[-1] else page[-1])
        return list(dict.fromkeys(found))

    def _holds(self, root: str, which: Literal["live", "overdue"]) -> Statement:
        sql = self._sql
        query = f"""SELECT record FROM {sql.table("holds")} WHERE {sql.same("root", "$root")}
            AND lease_end {">" if which == "live" else "<="} {sql.clock}"""
        return query, {"root": root}

    def _listed(self, query: str, **parameters: Any) -> Rows:
        return self._query("listing", (query, parameters))[0]

    def _paged(self, query: str, keys: Keys, **parameters: Any) -> Iterator[Rows]:
        """Run a query for one page of budgets after another, from `$first` to `$last`."""
        sql, size = self._sql, _FIRST_PAGE
        # A budget that has rows, credits or any total also has a total for all time.
        end_of_page = f"""SELECT budget FROM {sql.table("totals")}
            WHERE {sql.in_range()} AND period = '{ALL_TIME}'
            ORDER BY {sql.indexed(["budget"])}, budget LIMIT 1 OFFSET $size - 1"""
        while keys.first <= keys.last:
            began = time.monotonic()
            [(last,)] = self._listed(end_of_page, size=size, **keys._asdict()) or [(keys.last,)]
            rows = self._listed(query, first=keys.first, last=last, **parameters)
            is_quick = time.monotonic() - began < min(_PAGE_SECONDS, self._timeout / 10)
            size = min(size * 2, _LARGEST_PAGE) if is_quick else max(size // 2, _FIRST_PAGE)
            keys = keys.after(last)
            yield rows

    def _scanned(self, query: str, keys: Keys, **parameters: Any) -> Iterator[Rows]:
        """As `_paged`, for a query that gives only a few rows, however many it reads."""
        return self._paged(query, keys, **parameters)


def _page_of_journal(sql: Dialect, is_of_a_run: bool) -> str:
    """Times, ids, revisions and records. A record is null if its share is erased."""
    shares, entries = sql.table("shares"), sql.table("entries")
    born = f"SELECT born FROM {sql.table('spending')} WHERE {sql.row_of('$budget', 'entries')}"
    still_counts = f"tally IS NOT NULL AND ({born}) <= entries.position"
    is_its_share = f"{sql.same('shares.budget', '$budget')} AND shares.id = entries.id"
    if is_of_a_run:  # As a join, Postgres might go through all of the budget's shares.
        return f"""SELECT time, id, revision, record FROM {entries}
            WHERE run_id = $run_id AND time >= $time AND time < $until AND (
                SELECT {still_counts} FROM {shares}
                WHERE {is_its_share} AND shares.time = entries.time
            )"""
    return f"""SELECT shares.time, shares.id, revision, CASE WHEN {still_counts} THEN record END
        FROM {shares} CROSS JOIN {entries}
        WHERE {is_its_share} AND shares.time >= $time AND shares.time < $until
            AND (shares.time > $time OR shares.id > $id)
        ORDER BY shares.time, shares.id LIMIT $count"""
