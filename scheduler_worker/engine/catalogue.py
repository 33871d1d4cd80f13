"""Finds filters and weighers by the names that a config file gives them."""

import contextlib
import difflib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import EntryPoint
from typing import Any

from oslo_config import cfg
from stevedore import NamedExtensionManager

from scheduler_worker.engine.solver import constraints
from scheduler_worker.model.errors import ConfigError, OptionFault
from scheduler_worker.plugin import Filter, Plugin, Weigher

FILTERS = "scheduler_worker.filters"
WEIGHERS = "scheduler_worker.weighers"
CONSTRAINTS = "scheduler_worker.constraints"

# `all_weighers` stands for these. Each is either enabled in Nova too, or prefers nothing unless a
# request or an option asks it to.
STANDARD_WEIGHERS = (
    "RAMWeigher",
    "CPUWeigher",
    "DiskWeigher",
    "IoOpsWeigher",
    "NumInstancesWeigher",
    "HypervisorVersionWeigher",
    "BuildFailureWeigher",
    "CrossCellWeigher",
    "PCIWeigher",
    "MetricsWeigher",
    "ImagePropertiesWeigher",
    "ServerGroupSoftAffinityWeigher",
    "ServerGroupSoftAntiAffinityWeigher",
    "ServerGroupAggregateSoftAffinityWeigher",
    "ServerGroupAggregateSoftAntiAffinityWeigher",
)
# These functions of Nova list its own plug-ins, to which a site's fork may have added some.
ALL_FILTERS = "nova.scheduler.filters.all_filters"
ALL_WEIGHERS = "nova.scheduler.weights.all_weighers"

_ADVICE = {"TrustedFilter": "it is not supported; give trusted hosts a trait and require it"}

# A resolver imports what a dotted path names. It may wrap a class written for Nova as a plug-in.
Resolver = Callable[[str], Any]


@functools.cache
def entry_points(namespace: str) -> Mapping[str, Any]:
    """Returns the namespace's entry points by name. A built-in constraint is given as its class."""
    # Given no names, stevedore imports nothing, so an unused plug-in cannot break start-up.
    manager: NamedExtensionManager[Any] = NamedExtensionManager(namespace, names=[])
    found = {each.name: each for each in manager.list_entry_points()}
    return found | constraints.BUILT_IN if namespace == CONSTRAINTS else found


def import_own(path: str) -> Any:
    """The resolver to use without `[nova_plugins]`. Nova's code never runs in this process."""
    if _is_novas(path):
        raise ModuleNotFoundError("No module named 'nova'", name="nova")
    return pkgutil.resolve_name(path)


def last_part(dotted_path: str) -> str:
    return dotted_path.strip().rpartition(".")[2]


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Words the fault of an unknown name, with a guess at what was meant."""
    by_lower = {each.lower(): each for each in known}
    guesses = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.8)
    advice = _ADVICE.get(name) or (f"did you mean {by_lower[guesses[0]]}?" if guesses else "")
    return f"unknown {kind} {name!r}" + (f" ({advice})" if advice else "")


class Catalogue:
    """Builds plug-ins, and collects their faults so that one error can name them all."""

    def __init__(self, conf: cfg.ConfigOpts, resolve: Resolver | None = None) -> None:
        self.conf = conf
        # A fault keeps the engine from being built. A warning is only shown to the operator.
        self.faults: list[str | OptionFault] = []
        self.warnings: list[str] = []
        self._resolve = resolve or import_own
        self._available: list[str] = [
            ALL_FILTERS if path == "all_filters" else path
            for path in filter(None, conf.filter_scheduler.available_filters)
        ]
        self._added_weighers: list[str] = []

    def has_filter(self, name: str) -> bool:
        name = last_part(name)
        return name in entry_points(FILTERS) or name in self._offered

    def filters(self, names: Sequence[str]) -> list[Filter]:
        return self.build(list(map(self._filter_path, names)), FILTERS, Filter, "filter")

    def weighers(self, names: Sequence[str]) -> list[Weigher]:
        paths = [
            path
            for name in names
            for path in (self._all_weighers() if last_part(name) == "all_weighers" else [name])
        ]
        return self.build(paths, WEIGHERS, Weigher, "weigher")

    def build(self, paths: Sequence[str], namespace: str, base: Any, kind: str) -> list[Any]:
        """Builds one plug-in of each distinct class.

        One that fails is left out, and adds a fault.
        """
        plugins: dict[type, Plugin] = {}
        for path in dict.fromkeys(filter(None, paths)):
            # Only the first line is quoted, as the next may be another option
            # with a password in it.
            if "\n" in path:
                name = path.partition("\n")[0]
                self.faults.append(f"{kind} {name!r} runs on into an indented line, with no comma")
                continue
            with self._noting_faults(kind, path):
                for plugin_class in self._classes(self._find(path, namespace, kind)):
                    if not (isinstance(plugin_class, type) and issubclass(plugin_class, base)):
                        raise ConfigError(f"{path!r} is not a {kind} class")
                    if plugin_class not in plugins:
                        plugins[plugin_class] = plugin_class(self.conf)
        return list(plugins.values())

    def raise_faults(self) -> None:
        faults, self.faults = self.faults, []
        if faults:
            raise ConfigError(*dict.fromkeys(faults))

    @contextlib.contextmanager
    def _noting_faults(self, kind: str, path: str) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.faults.extend(error.causes)
        # A site's plug-in may raise anything when it is imported or built.
        except (Exception, SystemExit) as error:
            self.faults.append(f"{kind} {path!r} failed to load: {error!r}")

    def _all_weighers(self) -> list[str]:
        novas = self._paths_at(ALL_WEIGHERS, "weigher")
        self._added_weighers = [each for each in novas if last_part(each) not in STANDARD_WEIGHERS]
        return [*STANDARD_WEIGHERS, *self._added_weighers]

    def _filter_path(self, name: str) -> str:
        """Finds a filter's path.

        `available_filters` is imported only if nothing else has the name.
        """
        for path in self._available:
            if last_part(path) == name:
                return path
        is_found = "." in name or name in entry_points(FILTERS)
        return name if is_found else self._offered.get(name, name)

    @functools.cached_property
    def _offered(self) -> dict[str, str]:
        """The path of each class that `available_filters` offers, by its name."""
        return {
            last_part(each): each
            for path in self._available
            for each in self._paths_at(path, "available_filters entry")
        }

    def _paths_at(self, path: str, kind: str) -> list[str]:
        """Returns the paths of the classes that `path` stands for.

        A path into Nova gives none if Nova is not installed, or if it names a filter that we have
        too.
        """
        with self._noting_faults(kind, path):
            if _is_novas(path):
                found = last_part(path) not in entry_points(FILTERS) and self._installed(path)
            else:
                found = self._find(path, FILTERS, "filter")
            if found:
                return _paths_from(found) if inspect.isfunction(found) else [path]
        return []

    def _find(self, path: str, namespace: str, kind: str) -> Any:
        known, name = entry_points(namespace), last_part(path)
        if "." in path and not _is_novas(path) and name not in known:
            return self._resolve(path)
        # A site's own class wins over ours of the same name, if its package is installed.
        is_replaced = _is_novas(path) and name in known and path not in self._added_weighers
        if "." in path and not is_replaced and (found := self._installed(path)):
            return found
        if name not in known:
            raise ConfigError(unknown(kind, name, known))
        return known[name].load() if isinstance(known[name], EntryPoint) else known[name]

    def _installed(self, path: str) -> Any:
        """Imports what the path names, or returns None if its whole package is missing."""
        try:
            return self._resolve(path)
        except ModuleNotFoundError as error:
            if error.name != path.partition(".")[0]:
                raise
            return None

    def _classes(self, found: Any) -> list[Any]:
        return (
            list(map(self._resolve, _paths_from(found))) if inspect.isfunction(found) else [found]
        )


def _is_novas(path: str) -> bool:
    return path.startswith("nova.")


def _paths_from(function: Callable[[], Iterable[type]]) -> list[str]:
    """A path may name a function that returns classes, as Nova's own `all_filters` does."""
    return [f"{each.__module__}.{each.__qualname__}" for each in function()]
