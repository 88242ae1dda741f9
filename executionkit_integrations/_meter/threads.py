"""Carries what covers a piece of code into the threads that the code starts.

Only this package's own context variables are carried, so other libraries notice nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from threading import Thread
from types import GeneratorType
from typing import Any
from weakref import WeakKeyDictionary

from . import pools
from .patching import Patch, Patches

_Values = Sequence[tuple[ContextVar[Any], object]]
# Gives a variable's value for a pool's task, or for a new thread if its argument is true.
_Reader = Callable[[bool], object]

_carried: dict[ContextVar[Any], _Reader] = {}
_left_by: WeakKeyDictionary[object, _Values] = WeakKeyDictionary()  # Each generator's last step.
_IS_SUBMITTING = ContextVar("executionkit_submitting", default=False)


def carry(variable: ContextVar[Any], read: _Reader | None = None) -> None:
    """From now on, carry this variable wherever its value is not None."""
    _carried[variable] = read or (lambda is_thread: variable.get())


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Unlike a token's reset, this also works when the collector closes a coroutine."""
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        if variable.get() is value:
            variable.set(before)


def _submit(submit: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    pools.note_use(pool)
    values = _values(is_thread=False)
    # A pool of interpreters pickles its tasks, and none of our objects can go there.
    if not (values and args) or type(pool).__name__ == "InterpreterPoolExecutor":
        return submit(*args, **kwargs)
    # The pool may start a thread now, which will run other callers' tasks too.
    with setting(_IS_SUBMITTING, True):
        return submit(partial(_run_with, values, args[0]), *args[1:], **kwargs)


def _give_task(give: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    """For the methods of `multiprocessing.pool.ThreadPool`, which take a function first."""
    function = partial(_run_with, _values(is_thread=False), args[0] if args else kwargs.pop("func"))
    return give(function, *args[1:], **kwargs)


def _start(start: Any, thread: Thread, args: Any, kwargs: Any) -> Any:
    values = [] if _IS_SUBMITTING.get() else _values(is_thread=True)
    if values:
        run = thread.run

        def run_covered(*_: object) -> None:  # Sentry passes the thread, as to a method.
            vars(thread).pop("run", None)  # Or else the thread would refer to itself for good.
            _run_with(values, run)

        vars(thread)["run"] = run_covered
    return start(*args, **kwargs)


def _take_step(take: Any, _: None, args: Any, kwargs: Any) -> Any:
    """Starlette steps a generator in a new context each time, which would end a block in it."""
    [steps] = args
    if not isinstance(steps, GeneratorType):
        return take(steps)
    for variable, value in _left_by.pop(steps, ()):
        variable.set(value)
    result = take(steps)
    _left_by[steps] = [(variable, variable.get()) for variable in tuple(_carried)]
    return result


def _values(is_thread: bool) -> _Values:
    found = ((variable, read(is_thread)) for variable, read in tuple(_carried.items()))
    return [(variable, value) for variable, value in found if value is not None]


def _run_with(values: _Values, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tokens = [variable.set(value) for variable, value in values]
    try:
        return function(*args, **kwargs)
    finally:
        for token in tokens:
            token.var.reset(token)


PATCHES = Patches(
    Patch("concurrent.futures.thread", "ThreadPoolExecutor", "submit", _submit, is_plain=True),
    Patch("threading", "Thread", "start", _start, is_plain=True),
    *(
        Patch("multiprocessing.pool", "ThreadPool", name, _give_task)
        for name in ("apply_async", "_map_async", "imap", "imap_unordered")
    ),
    Patch("starlette.concurrency", "", "_next", _take_step),
    if_missing="a `with` block does not reach other threads.",
)
