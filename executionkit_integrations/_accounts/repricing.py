"""Prices stored calls again, as a handler with other rates would have."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from .._pricing.media_quote import MediaQuote
from .._pricing.price_list import PriceList
from .._pricing.quote import Cost, Quote
from .._pricing.rates import Rates
from .._providers.media_requests import MediaRequest
from .._report.spend import StoredCall
from .._values.money import to_units
from .._values.periods import wall_clock
from .._values.usage import CallUsage, Reply, Tally, sum_of
from ..stores._types import SETTLED, Details, Entry
from .stored import Unreached, is_only_charges

# A lapsed call's worker may yet settle it, which a new price would shut out. After this it won't.
_SECONDS_TO_SETTLE = 86400


class Repricing:
    """One pass over the calls.

    Attributes:
        sums: By model, and by why its calls were left ("" if they were not): "calls", and their
            cost "before" and "after".
        warnings: Why a new price is an estimate.
        lost_days: Those with calls that the journal no longer has.
    """

    def __init__(self, rates: Mapping[str, Rates]) -> None:
        self._prices = PriceList(None, None, None, rates)
        self.sums: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self.warnings: set[str] = set()
        self.lost_days: set[str] = set()
        self.changed = 0

    def revisions(self, calls: Iterable[StoredCall | Unreached]) -> Iterator[Entry]:
        """The next revision of each entry whose price changes."""
        for call in calls:
            if isinstance(call, Unreached):
                self._leave(*call)
                continue
            replies = call.details.replies or [_estimate_of(call.tally)]
            quote = self._quote_for(call.details)
            costs = [quote.cost(reply) for reply in replies]
            reason = self._reason_to_leave(call, replies, costs[-1])
            tally = call.tally if reason else _with_costs(call.tally, costs)
            sums = self.sums[call.charge.model, reason]
            sums.update(calls=1, before=call.tally.cost, after=tally.cost)
            if tally != call.tally:
                self.changed += 1
                self.warnings.update(warning for cost in costs for warning in cost.warnings)
                yield _revision(call, tally, costs[-1].rate_key)

    def _leave(self, day: str, model: str, tally: Tally) -> None:
        reason = "charges"
        if not is_only_charges(model, tally):
            reason = "the journal no longer reaches them"
            self.lost_days.add(day)
        self.sums[model, reason].update(calls=tally.calls, before=tally.cost, after=tally.cost)

    def _quote_for(self, details: Details) -> Quote:
        if not details.media:
            return Quote(self._prices, details.asked, details.is_embedding)
        kind, outputs, *most_tokens = details.media
        request = MediaRequest(kind, outputs, CallUsage(*most_tokens))
        return MediaQuote(self._prices, details.asked, request)

    def _reason_to_leave(self, call: StoredCall, replies: Sequence[Reply], new: Cost) -> str:
        if call.details.kind == "charge":
            return "charges"
        usages = [reply.usage for reply in replies if reply.usage]
        stated = [to_units(u.stated_cost, "cost") for u in usages if u.stated_cost is not None]
        if stated and sum(stated) == call.tally.cost:
            return "the provider stated the cost"
        if not self._is_named(call, replies, new):
            return "not in the file"
        if call.entry.revision < SETTLED and call.details.time > wall_clock() - _SECONDS_TO_SETTLE:
            return "may still be running"
        return ""

    def _is_named(self, call: StoredCall, replies: Sequence[Reply], new: Cost) -> bool:
        """A handler falls back on other rates for a model that has none. That would not mend."""
        details, was_exact = call.details, not call.tally.estimated

        def has_rate(model: str) -> bool:
            return self._prices.find(model, embedding=details.is_embedding) is not None

        if new.rate_key is None:
            return False
        passes = [each.model for reply in replies for each in reply.passes if each.model]
        if was_exact and new.tally.estimated and not all(map(has_rate, passes)):
            return False
        if details.rate_key in (new.rate_key, None, "*"):
            return True
        # A deployment that had a key of its own is not priced as the model behind it.
        if was_exact and details.rate_key == details.asked and not has_rate(details.asked):
            return False
        return has_rate(call.charge.model)


def _estimate_of(tally: Tally) -> Reply:
    usage = CallUsage(
        tally.input_tokens, tally.output_tokens, embedding_tokens=tally.embedding_tokens
    )
    return Reply(usage, doubt="its reservation lapsed.")


def _with_costs(tally: Tally, costs: Iterable[Cost]) -> Tally:
    new = sum_of(cost.tally for cost in costs)
    return tally._replace(
        cost=new.cost, estimated=new.estimated, unpriced_tokens=new.unpriced_tokens
    )


def _revision(call: StoredCall, tally: Tally, rate_key: str | None) -> Entry:
    # A budget that a second handler charged at other rates, such as a resale price, keeps its own.
    shares = {key: tally if old == call.tally else old for key, old in call.charge.tallies.items()}
    charge = replace(call.charge, tallies=shares, details=replace(call.details, rate_key=rate_key))
    return replace(call.entry, revision=max(call.entry.revision, SETTLED)).repriced(charge)
