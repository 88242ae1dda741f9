"""Carries what covers a piece of code into the threads that the code starts.

Only this package's own context variables are carried, so other libraries notice nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from threading import Thread
from types import GeneratorType
from typing import Any
from weakref import WeakKeyDictionary

from . import pools
from .patching import Patch, Patches

_Values = Sequence[tuple[ContextVar[Any], object]]

# How to read each variable's value for a pool's task, and for a new thread.
_for_tasks: dict[ContextVar[Any], Callable[[], object]] = {}
_for_threads: dict[ContextVar[Any], Callable[[], object]] = {}
_left_by: WeakKeyDictionary[object, _Values] = WeakKeyDictionary()  # Each generator's last step.
_IS_SUBMITTING = ContextVar("executionkit_submitting", default=False)


def carry(
    variable: ContextVar[Any],
    to_a_task: Callable[[], object] | None = None,
    to_a_thread: Callable[[], object] | None = None,
) -> None:
    """From now on, carry this variable's value, or what these functions give, unless it is None."""
    _for_tasks[variable] = to_a_task or variable.get
    _for_threads[variable] = to_a_thread or _for_tasks[variable]


class setting:
    """Sets a variable for a block. Unlike a token's reset, this works in any context.

    That matters when the collector closes a coroutine.
    """

    def __init__(self, variable: ContextVar[Any], value: object) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._before = self._variable.get()
        self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        if self._variable.get() is self._value:
            self._variable.set(self._before)


def _submit(submit: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    pools.note_use(pool)
    values = _values(_for_tasks)
    # A pool of interpreters pickles its tasks, and none of our objects can go there.
    if not (values and args) or type(pool).__name__ == "InterpreterPoolExecutor":
        return submit(*args, **kwargs)
    # The pool may start a thread now, which will run other callers' tasks too.
    with setting(_IS_SUBMITTING, True):
        return submit(partial(_run_with, values, args[0]), *args[1:], **kwargs)


def _give_task(give: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    """For the methods of `multiprocessing.pool.ThreadPool`, which take a function first."""
    function = partial(_run_with, _values(_for_tasks), args[0] if args else kwargs.pop("func"))
    return give(function, *args[1:], **kwargs)


def _start(start: Any, thread: Thread, args: Any, kwargs: Any) -> Any:
    values = [] if _IS_SUBMITTING.get() else _values(_for_threads)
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
    _left_by[steps] = [(variable, variable.get()) for variable in tuple(_for_tasks)]
    return result


def _values(readers: Mapping[ContextVar[Any], Callable[[], object]]) -> _Values:
    everything = tuple(readers.items())  # An import on another thread may add to it.
    return [(variable, value) for variable, read in everything if (value := read()) is not None]


def _run_with(values: _Values, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tokens = [variable.set(value) for variable, value in values]
    try:
        return function(*args, **kwargs)
    finally:
        for token in tokens:
            token.var.reset(token)


PATCHES = Patches(
    Patch("concurrent.futures.thread", "ThreadPoolExecutor", "submit", _submit),
    Patch("threading", "Thread", "start", _start),
    *(
        Patch("multiprocessing.pool", "ThreadPool", name, _give_task)
        for name in ("apply_async", "_map_async", "imap", "imap_unordered")
    ),
    Patch("starlette.concurrency", "", "_next", _take_step),
    if_missing="a `with` block does not reach other threads.",
)
