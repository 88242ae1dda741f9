"""Background jobs that this process booked at their worst case, until their usage is read."""

from collections import OrderedDict

from .._tracker.notices import Notices
from .._tracker.route import landed
from .._tracker.waits import run_sync
from .._values.usage import Reply
from .expense import Expense

_MOST_JOBS = 10_000  # Older ones keep their estimate.

waiting: OrderedDict[str, Expense] = OrderedDict()  # By the id of the job's first reply.


def remember(reply_id: str, expense: Expense) -> None:
    waiting[reply_id] = expense
    if len(waiting) > _MOST_JOBS:
        waiting.popitem(last=False)


def correct(reply: Reply) -> None:
    """If this is a finished job's reply, book its true cost in place of the worst case."""
    if reply.is_queued or reply.is_running or not reply.usage:
        return
    if expense := waiting.pop(reply.id, None):
        notices = Notices(uses_shared_store=True)
        expense.book(reply, notices)
        expense.announce(notices)
        run_sync(notices.tell_after(landed(expense.routes)))
        notices.warn()
