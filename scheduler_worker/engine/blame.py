"""Makes a plug-in's exception fail one request, under the plug-in's name."""

from types import TracebackType

from scheduler_worker.model.errors import PluginFailed, SchedulerError
from scheduler_worker.plugin import Plugin


class blame:
    """A context manager; a class because it is on the hot path."""

    __slots__ = ("_plugin",)

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Exception) and not isinstance(error, SchedulerError):
            # The exception's own text may name hosts, so it goes only to the log.
            raise PluginFailed(f"{self._plugin.name} raised {type(error).__name__}") from error
