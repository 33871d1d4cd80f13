"""Filters and weighers that were written for Nova, run as they are in Nova's interpreter."""

import threading
import time
import weakref
from typing import Any, ClassVar

import numpy as np
from oslo_config import cfg

from scheduler_worker.conf import file_arguments
from scheduler_worker.model.errors import ConfigError, NoValidHost, PluginFailed
from scheduler_worker.openstack.nova_plugins.mirror import Mirror
from scheduler_worker.openstack.nova_plugins.runtime import ChildEnded, ChildRaised, NovaProcess
from scheduler_worker.plugin import Column, Filter, Mask, Search, Weigher

# For importing Nova and its plug-ins on a busy machine.
_START_SECONDS = 120
# So much of each call is not counted against the request, which may be for 1,000 instances.
_FREE_SECONDS = 0.1


class NovaPlugins:
    """The plug-ins of one configuration, and their process, which starts when it is needed."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.python: str | None = conf.nova_plugins.python or None
        self._timeout: float | None = conf.nova_plugins.timeout if self.python else None
        self._process = NovaProcess(self.python, file_arguments(conf))
        # Slow questions are asked on other threads, about copies of the fleet.
        self._lock = threading.Lock()
        self._found: dict[str, Any] = {}
        self._built: list[str] = []
        self._mirrors: weakref.WeakKeyDictionary[object, Mirror] = weakref.WeakKeyDictionary()

    def find(self, path: str) -> Any:
        """A class of ours for Nova's at this path, or a function for a function. Or else None."""
        if path not in self._found:
            found = self._prepare("describe", path=path)
            if isinstance(found, list):
                classes = list(map(self._adapt, found))
                self._found[path] = lambda: classes
            else:
                self._found[path] = found and self._adapt(found)
        return self._found[path]

    def build(self, path: str) -> None:
        if path not in self._built:
            try:
                self._prepare("build", paths=[path])
            except ChildRaised as error:
                raise ConfigError(f"{path!r} failed to load: {error.summary}") from None
            self._built.append(path)

    def run(self, method: str, path: str, search: Search) -> Any:
        name = path.rpartition(".")[2]
        with self._lock:
            try:
                self._revive()
                return self._ask(method, path, search)
            except ChildEnded as error:
                raise PluginFailed(f"{name} {error}") from None
            except ChildRaised as error:
                if error.kind == NoValidHost.__name__:
                    raise NoValidHost(error.text.removeprefix(NoValidHost.PREFIX)) from None
                # The exception's own text may name hosts, so it goes only to the log.
                raise PluginFailed(f"{name} raised {error.kind}") from error

    def stop(self, unless_needed: bool = False) -> None:
        with self._lock:
            if not (unless_needed and self._built):
                self._process.stop()

    def _prepare(self, method: str, **arguments: Any) -> Any:
        with self._lock:
            try:
                self._revive()
                return self._process.ask(method, _START_SECONDS, **arguments)
            except (ChildEnded, OSError) as error:
                self._process.stop()
                raise ConfigError(f"[nova_plugins] python: {error}") from None

    def _revive(self) -> None:
        if self._process.is_new():
            self._mirrors.clear()
            try:
                self._process.ask("build", _START_SECONDS, paths=self._built)
            except ChildRaised:
                self._process.stop()  # so that the next request tries again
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

    def _adapt(self, description: dict[str, Any]) -> type:
        module, _, name = description["path"].rpartition(".")
        base = _NovaFilter if description.pop("is_filter") else _NovaWeigher
        adapted = type(name, (base,), description | {"__module__": module, "nova": self})
        return self._found.setdefault(description["path"], adapted)  # type: ignore[no-any-return]


class _Remote:
    nova: ClassVar[NovaPlugins]
    path: ClassVar[str]

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.nova.build(self.path)


class _NovaFilter(_Remote, Filter):
    def mask(self, search: Search) -> Mask:
        mask = np.zeros(len(search.candidates), np.bool_)
        mask[self.nova.run("passing", self.path, search)] = True
        return mask


class _NovaWeigher(_Remote, Weigher):
    def weigh(self, search: Search) -> Column:
        values, self.minval, self.maxval = self.nova.run("weigh", self.path, search)
        return _column(search, values)

    def multipliers(self, search: Search) -> Column:
        return _column(search, self.nova.run("multipliers", self.path, search))


def _column(search: Search, values_of_candidates: list[float]) -> Column:
    column = np.zeros(len(search.candidates))
    column[search.candidates] = values_of_candidates
    return column
