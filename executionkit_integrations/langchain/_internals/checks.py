"""What we need of LangChain's callbacks, tried once for each handler, and the warnings for all."""

from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import CallbackManager

from ..._values.errors import BudgetError
from .dispatch import OurHandler

_ADVICE = " Upgrade executionkit-integrations, or go back to an earlier release of LangChain."

CANNOT_STOP = (
    "This LangChain ignores errors in callbacks, so calls are counted but the cap cannot refuse "
    "them." + _ADVICE
)
BLOCK_IS_DEAF = (
    "This LangChain does not add a `with` block's handler to its runs, so neither blocks nor "
    "BudgetMiddleware count or cap calls. Pass the handler in callbacks=[handler]."
)
CANNOT_WAIT = (
    "An async call reached the handler through a plain callback, so it cannot wait for other "
    "calls, and calls made at once can pass the cap together. If you wrap or subclass the "
    "handler, leave its start callbacks as they are. Otherwise LangChain has changed." + _ADVICE
)
NO_OPTIONS = (
    "This LangChain's start events lack invocation_params, so a call's tools and output limit "
    "are not reserved for until its request is seen." + _ADVICE
)
NO_MODEL = (
    "The model that makes a call cannot be seen in this LangChain, so stop='before_limit' may "
    "miss its output limit, and BudgetMiddleware cannot lower it." + _ADVICE
)
NO_RESULTS = (
    "A text model's batch failed, and which of its prompts had been answered cannot be seen. "
    "They count as 0; add them with tracker.charge()."
)
NO_NODES = (
    "The nodes of an agent cannot be seen in this LangGraph. The cap holds, but a refusal of "
    "another middleware's own call is raised, whatever on_limit says." + _ADVICE
)


class _Refuser(OurHandler):
    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        raise BudgetError


def errors_stop_runs() -> bool:
    try:
        CallbackManager([_Refuser()]).on_chat_model_start({}, [[]])
    except BudgetError:
        return True
    return False


def reaches_runs(hook: ContextVar[Any]) -> bool:
    """Whether LangChain gives a new run the handler in this variable."""
    probe = OurHandler()
    token = hook.set(probe)
    try:
        return probe in CallbackManager.configure().inheritable_handlers
    finally:
        hook.reset(token)
