"""Filters and weighers that were written for Nova, run as they are in Nova's interpreter."""

from typing import Any, ClassVar

import numpy as np
from oslo_config import cfg

from scheduler_worker.openstack.nova_plugins.process import PluginProcess
from scheduler_worker.plugin import Column, Filter, Mask, Search, Weigher


class NovaPlugins:
    """Makes the classes by which one engine calls Nova's plug-ins.

    `loader` finds the plug-ins and checks that they load. They run in `runner`, which may be the
    same process. `may_wait` is whether the engine's thread may wait for that process to start.
    """

    def __init__(self, loader: PluginProcess, runner: PluginProcess, may_wait: bool) -> None:
        self.python = loader.python
        self._loader = loader
        self._runner = runner
        self._may_wait = may_wait
        self._classes: dict[str, type] = {}

    def find(self, path: str) -> Any:
        """Our stand-in for the class at this path, or None if that was not written for Nova.

        If the path names a function that lists classes, this returns such a function too.
        """
        if path in self._classes:
            return self._classes[path]
        found = self._loader.describe(path)
        if isinstance(found, list):
            classes = list(map(self._adapt, found))
            return lambda: classes
        return found and self._adapt(found)

    def build(self, path: str) -> None:
        self._loader.build(path)
        self._runner.build_when_needed(path)

    def run(self, method: str, path: str, search: Search) -> Any:
        return self._runner.run(method, path, search, self._may_wait)

    def _adapt(self, description: dict[str, Any]) -> type:
        attributes = dict(description)
        module, _, name = attributes["path"].rpartition(".")
        base = _NovaFilter if attributes.pop("is_filter") else _NovaWeigher
        adapted = type(name, (base,), attributes | {"__module__": module, "nova": self})
        return self._classes.setdefault(attributes["path"], adapted)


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
