"""A process of Nova's, with the plug-ins that are built in it and what it knows of the fleet."""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from oslo_config import cfg

from scheduler_worker.conf import file_arguments
from scheduler_worker.model.errors import (
    ConfigError,
    NoValidHost,
    OptionFault,
    PluginFailed,
    SchedulerUnavailable,
)
from scheduler_worker.openstack.nova_plugins.mirror import Mirror
from scheduler_worker.openstack.nova_plugins.runtime import ChildEnded, ChildRaised, NovaProcess
from scheduler_worker.plugin import Search

T = TypeVar("T")

# Importing Nova and its plug-ins may take this long on a busy machine.
_START_SECONDS = 120
# A call waits this long for a restart, which leaves it time within Nova's usual RPC timeout.
_WAIT_SECONDS = 30
# So much of each call is not counted against the request, which may be for 1,000 instances.
_FREE_SECONDS = 0.1


class PluginsStarting(SchedulerUnavailable):
    """The process is being restarted. Catch this where waiting holds nobody else up."""

    def __init__(self, restart: Future[PluginFailed | None]) -> None:
        super().__init__("The process of Nova's plug-ins is starting.")
        self._restart = restart

    def wait(self, since: float) -> Exception | None:
        """Wait for the restart. Returns None if the plug-ins can run now, or else why not.

        `since` is when the call began, by `time.monotonic`. It is not kept waiting for ever.
        """
        if (left := since + _WAIT_SECONDS - time.monotonic()) <= 0:
            return self
        try:
            return self._restart.result(left)
        except TimeoutError:
            return self


def once_plugins_run(work: Callable[[], T]) -> T:
    """Do the work. If it finds the process starting, wait for that and do the work again."""
    try:
        return work()
    except PluginsStarting as starting:
        if failure := starting.wait(time.monotonic()):
            raise failure from failure.__cause__
    return work()


class PluginProcess:
    """The process starts when it is first needed, and again whenever it has ended."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.python: str | None = conf.nova_plugins.python or None
        self._timeout: float | None = conf.nova_plugins.timeout if self.python else None
        self._process = NovaProcess(self.python, file_arguments(conf))
        # Loading, running, restarting and stopping are each done by a different thread.
        self._lock = threading.Lock()
        self._restart: Future[PluginFailed | None] | None = None
        self._descriptions: dict[str, Any] = {}
        self._paths: list[str] = []
        self._mirrors: weakref.WeakKeyDictionary[object, Mirror] = weakref.WeakKeyDictionary()

    def describe(self, path: str) -> Any:
        """What `nova_answers.describe` says of a dotted path. Raises ChildRaised or ConfigError."""
        if path not in self._descriptions:
            self._descriptions[path] = self._load("describe", path=path)
        return self._descriptions[path]

    def build(self, path: str) -> None:
        """Make the plug-in's object now, so as to raise ConfigError if that fails."""
        if path not in self._paths:
            try:
                self._load("build", paths=[path])
            except ChildRaised as error:
                raise ConfigError(f"{path!r} failed to load: {error.summary}") from None
            self._paths.append(path)

    def build_when_needed(self, path: str) -> None:
        """Have the plug-in's object made at the next start of the process, which this forces."""
        if path not in self._paths:
            self.stop()
            self._paths.append(path)

    def run(self, method: str, path: str, search: Search, may_wait: bool) -> Any:
        """Call a plug-in. If the process must be started, wait or else raise PluginsStarting."""
        name = path.rpartition(".")[2]
        if not may_wait and self._restart and not self._restart.done():
            raise PluginsStarting(self._restart)
        with self._lock:
            if not may_wait and self._process.is_new():
                raise PluginsStarting(self._restart_in_background(name))
            try:
                if may_wait:
                    self._start_if_ended()
                return self._ask(method, path, search)
            except (ChildEnded, ChildRaised) as error:
                if isinstance(error, ChildRaised) and error.kind == NoValidHost.__name__:
                    raise NoValidHost.from_message(error.text) from None
                raise _failure(name, error) from _cause(error)

    def stop(self, unless_needed: bool = False) -> None:
        with self._lock:
            if not (unless_needed and self._paths):
                self._process.stop()

    def _load(self, method: str, **arguments: Any) -> Any:
        with self._lock:
            try:
                self._start_if_ended()
                return self._process.ask(method, _START_SECONDS, **arguments)
            except (ChildEnded, OSError) as error:
                self._process.stop()
                raise ConfigError(OptionFault("nova_plugins", "python", str(error))) from None

    def _restart_in_background(self, name: str) -> Future[PluginFailed | None]:
        self._restart = restart = Future[PluginFailed | None]()
        threading.Thread(
            target=self._restart_for, args=[name, restart], name="nova-plugins", daemon=True
        ).start()
        return restart

    def _restart_for(self, name: str, restart: Future[PluginFailed | None]) -> None:
        failure = None
        try:
            with self._lock:
                self._start_if_ended()
        except Exception as error:
            failure = _failure(name, error)
            failure.__cause__ = _cause(error)
        restart.set_result(failure)

    def _start_if_ended(self) -> None:
        if self._process.is_new():
            self._mirrors.clear()
            try:
                self._process.ask("build", _START_SECONDS, paths=self._paths)
            except ChildRaised:
                self._process.stop()  # Then the next request tries again.
                raise

    def _ask(self, method: str, path: str, search: Search) -> Any:
        mirror = self._mirrors.get(search.fleet) or self._mirrors.setdefault(search.fleet, Mirror())
        if not mirror.has_seen(search):
            mirror.seconds_spent = 0
        news, in_use = mirror.news(search), [each.number for each in self._mirrors.values()]
        left = self._timeout and max(self._timeout - mirror.seconds_spent, self._timeout / 100)
        started = time.monotonic()
        result = self._process.ask(method, left, path=path, in_use=in_use, **news)
        mirror.seconds_spent += max(time.monotonic() - started - _FREE_SECONDS, 0)
        return result


def _failure(name: str, error: Exception) -> PluginFailed:
    """What callers are told. An exception's own text may name hosts, so it is left out."""
    if isinstance(error, ChildEnded):
        return PluginFailed(f"{name} {error}")
    kind = error.kind if isinstance(error, ChildRaised) else type(error).__name__
    return PluginFailed(f"{name} raised {kind}")


def _cause(error: Exception) -> Exception | None:
    """The log shows a failure's cause. The end of a process has no traceback worth showing."""
    return None if isinstance(error, ChildEnded) else error
