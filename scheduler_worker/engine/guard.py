"""Calls plug-ins so that an exception or a bad result fails one request, and names the plug-in."""

import threading
from collections.abc import Callable, Iterable
from typing import NoReturn, TypeVar, TypeVarTuple

import numpy as np

from scheduler_worker.model.errors import PluginFailed, SchedulerError
from scheduler_worker.plugin import Column, Filter, Mask, Plugin, Request, Search

P = TypeVar("P", bound=Plugin)
T = TypeVar("T")
Args = TypeVarTuple("Args")


def blame(plugin: Plugin, error: BaseException) -> NoReturn:
    """Raises PluginFailed for a plug-in's exception, unless it is one of ours or a Ctrl-C."""
    is_main = threading.current_thread() is threading.main_thread()
    if isinstance(error, SchedulerError) or (isinstance(error, KeyboardInterrupt) and is_main):
        raise error
    # The exception's own text may name hosts, so it goes only to the log.
    raise PluginFailed(f"{plugin.name} raised {type(error).__name__}") from error


def ask(plugin: Plugin, question: Callable[[*Args], T], *args: *Args) -> T:
    """Calls one of the plug-in's methods, and blames the plug-in for any exception."""
    try:
        return question(*args)
    except BaseException as error:
        blame(plugin, error)


def applicable(plugins: Iterable[P], request: Request) -> list[P]:
    """Returns the plug-ins that have a say in the request."""
    chosen = []
    for plugin in plugins:
        try:
            if plugin.applies(request):
                chosen.append(plugin)
        except BaseException as error:
            blame(plugin, error)
    return chosen


# numpy accepts many a wrong array, so results are checked here, while we know whose they are.


def passing(step: Filter, search: Search) -> Mask:
    """Returns the candidates that pass the step.

    If the step refuses no node, this is `search.candidates` itself, so a caller can test with `is`.
    """
    try:
        mask = np.asarray(step.mask(search))
        if mask.shape != search.candidates.shape or mask.dtype.kind != "b":
            got = f"{mask.dtype} of shape {mask.shape}"
            raise TypeError(f"expected a boolean for each node, got {got}")
    except BaseException as error:
        blame(step, error)
    return search.candidates & mask if 0 in mask.tobytes() else search.candidates


def capacity_under(step: Filter, search: Search) -> Column:
    return ask(step, lambda: checked_column(step.capacity(search), search))


def checked_column(column: Column, search: Search) -> Column:
    column = np.asarray(column, np.float64)
    if column.shape != search.candidates.shape:
        raise TypeError(f"expected a number for each node, got shape {column.shape}")
    return column
