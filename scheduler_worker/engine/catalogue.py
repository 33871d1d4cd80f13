"""Finds filters and weighers by the names that a config file gives them."""

import difflib
import functools
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import EntryPoint
from typing import Any

from oslo_config import cfg
from stevedore import extension

from scheduler_worker.model.errors import ConfigError
from scheduler_worker.plugin import Filter, Plugin, Weigher

FILTERS = "scheduler_worker.filters"
WEIGHERS = "scheduler_worker.weighers"

# What `all_weighers` stands for. Each prefers nothing unless a request or an option asks it to,
# or Nova enables it too.
STANDARD_WEIGHERS = (
    "RAMWeigher",
    "CPUWeigher",
    "DiskWeigher",
    "IoOpsWeigher",
    "NumInstancesWeigher",
    "HypervisorVersionWeigher",
    "BuildFailureWeigher",
    "CrossCellWeigher",
    "ServerGroupSoftAffinityWeigher",
    "ServerGroupSoftAntiAffinityWeigher",
)

_ADVICE = {"TrustedFilter": "it is not supported; give trusted hosts a trait and require it"}

# Wraps a foreign class, such as one of Nova's filters, as a plug-in. None if it cannot.
Adapter = Callable[[type], type | None]


class _Listing(extension.ExtensionManager[Any]):
    """Lists a namespace without importing it, so that an unused plug-in cannot break start-up."""

    def _load_plugins(self, *args: Any, **kwargs: Any) -> list[extension.Extension[Any]]:
        return []


@functools.cache
def entry_points(namespace: str) -> Mapping[str, EntryPoint]:
    return {each.name: each for each in _Listing(namespace).list_entry_points()}


def last_part(dotted_path: str) -> str:
    return dotted_path.strip().rpartition(".")[2]


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The fault of a name that nothing has, with a guess at what was meant."""
    by_lower = {each.lower(): each for each in known}
    guesses = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.8)
    advice = _ADVICE.get(name) or (f"did you mean {by_lower[guesses[0]]}?" if guesses else "")
    return f"unknown {kind} {name!r}" + (f" ({advice})" if advice else "")


class Catalogue:
    """Builds plug-ins, and gathers the faults of all of them before it gives up."""

    def __init__(self, conf: cfg.ConfigOpts, adapt: Adapter | None = None) -> None:
        self.conf = conf
        self.faults: list[str] = []
        self._adapt = adapt
        self._filter_paths = {
            last_part(path): path for path in conf.filter_scheduler.available_filters
        }

    def has_filter(self, name: str) -> bool:
        name = last_part(name)
        return name != "all_filters" and (
            name in entry_points(FILTERS) or name in self._filter_paths
        )

    def filters(self, names: Sequence[str]) -> list[Filter]:
        paths = [self._filter_paths.get(name, name) for name in names]
        return self.build(paths, FILTERS, Filter, "filter")

    def weighers(self, names: Sequence[str]) -> list[Weigher]:
        paths = [
            path
            for name in names
            for path in (STANDARD_WEIGHERS if last_part(name) == "all_weighers" else [name])
        ]
        return self.build(paths, WEIGHERS, Weigher, "weigher")

    def build(self, paths: Sequence[str], namespace: str, base: Any, kind: str) -> list[Any]:
        """One plug-in for each distinct name, leaving out those that add to `faults`."""
        plugins: dict[type, Plugin] = {}
        for path in dict.fromkeys(filter(None, paths)):
            try:
                plugin_class = self._find(path, namespace, base, kind)
                if plugin_class not in plugins:
                    plugins[plugin_class] = plugin_class(self.conf)
            except ConfigError as error:
                self.faults.extend(error.faults)
            except Exception as error:  # other people's code, at import or construction
                self.faults.append(f"{kind} {path!r} failed to load: {error!r}")
        return list(plugins.values())

    def raise_faults(self) -> None:
        faults, self.faults = self.faults, []
        if faults:
            raise ConfigError(*dict.fromkeys(faults))

    def _find(self, path: str, namespace: str, base: type, kind: str) -> type:
        known = entry_points(namespace)
        name = last_part(path)
        if name in known:
            found = known[name].load()
        elif "." in path and not path.startswith("nova."):
            found = pkgutil.resolve_name(path)
        else:
            raise ConfigError(unknown(kind, name, known))

        if isinstance(found, type) and not issubclass(found, Plugin) and self._adapt:
            found = self._adapt(found)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise ConfigError(f"{path!r} is not a {kind} class")
        return found
