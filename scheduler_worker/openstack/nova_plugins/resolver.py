"""Decides whether a dotted path in the options names Nova's kind of plug-in or ours."""

import contextlib
import functools
import importlib.util
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from oslo_config import cfg

from scheduler_worker.engine import catalogue
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.openstack.nova_plugins.adapters import NovaPlugins
from scheduler_worker.openstack.nova_plugins.process import PluginProcess
from scheduler_worker.openstack.nova_plugins.runtime import ChildRaised

_HELPER_MODULES = ("__init__", "extra_specs_ops", "utils")


class _Processes(NamedTuple):
    # This one loads the plug-ins, and runs them for a command or for the owner of a worker's cache.
    main: PluginProcess
    # This one starts only when a worker first asks one of Nova's plug-ins about a snapshot.
    for_snapshots: PluginProcess


# By the id of a ConfigOpts, whose engine is built once to check it and again to use it.
_processes: dict[int, _Processes] = {}


@contextlib.contextmanager
def plugin_resolver(conf: cfg.ConfigOpts) -> Iterator[catalogue.Resolver]:
    """For building the engine of a command, which has no calls to hold up and so may wait."""
    with _loading(conf) as (main, _):
        yield functools.partial(_resolve, NovaPlugins(main, main, may_wait=True))


@contextlib.contextmanager
def worker_resolvers(
    conf: cfg.ConfigOpts,
) -> Iterator[tuple[catalogue.Resolver, catalogue.Resolver]]:
    """For building a worker's two engines: that of the cache's owner, and that for snapshots."""
    with _loading(conf) as (main, for_snapshots):
        yield (
            functools.partial(_resolve, NovaPlugins(main, main, may_wait=False)),
            functools.partial(_resolve, NovaPlugins(main, for_snapshots, may_wait=True)),
        )


def stop_plugins(conf: cfg.ConfigOpts) -> None:
    """End the processes, once no engine that was built from these options is in use."""
    for process in _processes[id(conf)]:
        process.stop()


@contextlib.contextmanager
def _loading(conf: cfg.ConfigOpts) -> Iterator[_Processes]:
    """Nova's process outlasts the block only if a plug-in runs in it."""
    if id(conf) not in _processes:
        _processes[id(conf)] = _Processes(PluginProcess(conf), PluginProcess(conf))
        weakref.finalize(conf, _processes.pop, id(conf))
    processes = _processes[id(conf)]
    try:
        yield processes
    finally:
        processes.main.stop(unless_needed=True)


def _resolve(nova: NovaPlugins, path: str) -> Any:
    package = path.partition(".")[0]
    is_here = importlib.util.find_spec(package) is not None
    if not (nova.python or (is_here and _may_be_for_our_own_nova(path))):
        return catalogue.import_own(path)
    try:
        return nova.find(path) or catalogue.import_own(path)
    except ChildRaised as error:
        if error.text in (f"No module named {name!r}" for name in (package, "scheduler_worker")):
            return catalogue.import_own(path)
        if nova.python:  # It may be one of ours, which needs a library that Nova lacks.
            with contextlib.suppress(ImportError):
                return catalogue.import_own(path)
        raise ConfigError(f"{path!r} failed to load: {error.summary}") from None


def _may_be_for_our_own_nova(path: str) -> bool:
    """Importing Nova takes seconds, so look first whether its folders hold anything new."""
    installed = importlib.util.find_spec("nova")
    if not (installed and installed.origin):
        return False
    if path == catalogue.ALL_FILTERS:
        known = set(catalogue.entry_points(catalogue.FILTERS))
    elif path == catalogue.ALL_WEIGHERS:
        known = set(catalogue.STANDARD_WEIGHERS)
    else:
        return True
    folder = Path(installed.origin).parent.joinpath(*path.split(".")[1:-1])
    classes_by_module = (
        set(re.findall(r"^class ([^_]\w*)", module.read_text("latin-1"), re.MULTILINE))
        for module in folder.rglob("*.py")
        if module.stem not in _HELPER_MODULES
    )
    # A module that defines no class may import one.
    return not all(classes and classes <= known for classes in classes_by_module)
