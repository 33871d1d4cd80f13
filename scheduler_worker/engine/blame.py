"""Makes a plug-in's exception fail one request, under the plug-in's name."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from scheduler_worker.model.errors import PluginFailed, SchedulerError
from scheduler_worker.plugin import Plugin


def raise_for(plugin: Plugin, error: Exception) -> NoReturn:
    """For the loops of every request, where a `try` costs nothing and a `with` does."""
    if isinstance(error, SchedulerError):
        raise error
    # The exception's own text may name hosts, so it goes only to the log.
    raise PluginFailed(f"{plugin.name} raised {type(error).__name__}") from error


@contextlib.contextmanager
def blame(plugin: Plugin) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_for(plugin, error)
