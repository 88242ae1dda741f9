"""The wording of refusals: the cause, the figures and the fix."""

from collections import Counter

from .._providers.estimate import HIDDEN_PROMPT_TOKENS
from .._tracker.route import Guard, Leg, Reading
from .._values.errors import BudgetBusyError, BudgetError, StoreUnavailableError, UnknownModelError
from .._values.money import format_amount
from .reservation import Reservation, Shortfall


def cap_reached(call: Reservation, reading: Reading) -> BudgetError:
    return reading.reached(f"The {_subject(call)} was not sent.")


def no_limit(call: Reservation, guard: Guard, cap: int) -> BudgetError:
    slot = guard.budget.tree.calendar.now()
    spent = guard.budget.read(slot)[0].cost
    return Reading(guard, slot, cap, spent).exceeded(
        f"refused the {_subject(call)} before it was sent: stop='before_limit' needs an output "
        "limit, and this call has none that can be seen or set. Give the model max_tokens (or "
        "its provider's equivalent), or in a LangChain agent use BudgetMiddleware."
    )


def no_embedding_rate(call: Reservation) -> BudgetError:
    return UnknownModelError(
        f"No rate for embedding model {call.request.model!r}, so stop='before_limit' did not "
        "send the call. Add embedding_rate=... (per token; 0 if it is free)."
    )


def no_room(call: Reservation, shortfall: Shortfall, is_own: bool) -> BudgetError:
    """A call does not fit and cannot wait. `is_own` if no other caller's call is to blame."""
    reading = shortfall.reading
    figures = (
        f"{format_amount(max(shortfall.room, 0))} of max_cost={format_amount(reading.cap)} "
        f"remains ({format_amount(reading.spent)} spent, {format_amount(reading.reserved)} "
        "reserved by open calls)"
    )
    fix = "Raise max_cost"
    if shortfall.need > 1:
        figures = f"it could cost {format_amount(shortfall.need)}, but {figures}"
        fix = "Shorten the input, lower max_tokens or raise max_cost"
    if _batch_size(call) > 1:
        figures = f"at call {call.place_in_batch + 1}, {figures}"
        fix += ", or send a smaller batch"
    message = f"refused the {_subject(call)} before it was sent: {figures}."
    if reading.guard.is_strict and not call.request.embedding:
        fix += f" (the worst case allows for {HIDDEN_PROMPT_TOKENS:,} tokens of hidden prompt)"
    if is_own:
        return reading.exceeded(f"{message} {fix}.")
    return BudgetBusyError(
        f"{reading.guard.budget.title()} {message} It could not wait: its caller has a call open "
        "or is sync code on an event loop, or a stream that is no longer read holds the money. "
        "Close such streams, use the async method, or lower max_tokens."
    )


def wait_ran_out(call: Reservation, leg: Leg, key: str, cap: int, seconds: float) -> BudgetError:
    budget = next(guard.budget for guard in leg.guards if guard.budget.key == key)
    return BudgetBusyError(
        f"{budget.title()} did not send the {_subject(call)}: it waited max_wait={seconds:g} s "
        f"and no call settled. What is left of max_cost={format_amount(cap)} is reserved by "
        f"{_holders(leg, key)}. Lower their max_tokens, or raise max_wait or max_cost."
    )


def _holders(leg: Leg, key: str) -> str:
    try:
        holds = leg.ledger.briefly(lambda: leg.ledger.store.holds(leg.root, key)) or []
    except StoreUnavailableError:
        holds = []
    amounts: Counter[tuple[str, str]] = Counter()
    counts = Counter(hold[:2] for hold in holds)
    for model, step, amount in holds:
        amounts[model, step] += amount
    named = [
        f"{counts[model, step]} call{'s' * (counts[model, step] != 1)} to {model!r}"
        + (f" in step {step!r}" if step else "")
        + f" ({format_amount(amount)})"
        for (model, step), amount in amounts.most_common(5)
    ]
    return ", ".join(named) + ", ..." * (len(amounts) > 5) or "open calls"


def _batch_size(call: Reservation) -> int:
    return call.request.batch.size if call.request.batch else 1


def _subject(call: Reservation) -> str:
    model = f" to {call.request.model!r}" if call.request.model else ""
    size = _batch_size(call)
    return f"whole batch of {size} calls{model}" if size > 1 else f"call{model}"
