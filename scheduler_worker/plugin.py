"""The public interface for filters and weighers.

Subclass `HostFilter` or `HostWeigher` to look at one host at a time, or `Filter` or `Weigher`
to compute on whole columns. A plug-in is built at start and on each reload. It must not change
what it is given, nor keep anything of one request for the next. docs/develop/plugins.rst lists the
attributes that are public; the others may change in any release.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
from oslo_config import cfg

from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.request import Request
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.columns.table import Column, Mask
from scheduler_worker.state.fleet.fleet import Change, Figures, Fleet
from scheduler_worker.state.fleet.state import HostState

__all__ = [
    "Column",
    "Filter",
    "HostFilter",
    "HostState",
    "HostWeigher",
    "Mask",
    "NoValidHost",
    "Request",
    "Search",
    "Weigher",
]

T = TypeVar("T")


@dataclasses.dataclass(slots=True)
class Search:
    """The state of one decision in progress. The fleet includes the request's earlier picks."""

    request: Request
    fleet: Fleet
    cache: HostCache
    now: float
    # The nodes that have passed every step so far.
    candidates: Mask
    # The nodes picked for the request's earlier instances.
    picks: list[HostState] = dataclasses.field(default_factory=list)
    # If an earlier call gave an instance a node, and that claim is still open, this has the node.
    earlier: dict[str, HostState] = dataclasses.field(default_factory=dict)
    # A plug-in may keep anything here until the search ends, with itself as the key.
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # Free slots normally count as members of their groups. They do not while the engine is choosing
    # which slots to offer a request.
    counts_free_slots: bool = True

    @property
    def instance_uuid(self) -> str:
        """The instance being placed."""
        uuids = self.request.instance_uuids
        return uuids[min(len(self.picks), len(uuids) - 1)]

    @property
    def figures(self) -> Figures:
        """Columns such as `free_ram_mb`, in the order of `candidates`."""
        return self.fleet.figures

    def column(self, value_of: Callable[[HostState], float]) -> Column:
        """Returns a number for each node, computed again only for the nodes that have changed.

        The column is cached with the function as its key, so pass the same one each time, and not a
        lambda.
        """
        return self.fleet.derive((Search, value_of), value_of, Change.USAGE)

    def prepared(self, prepare: Callable[["Search"], T]) -> T:
        """Returns `prepare(search)`, which is called only once in each search.

        The result is cached with the function as its key, so do not pass a lambda.
        """
        if prepare not in self.memo:
            self.memo[prepare] = prepare(self)
        return cast(T, self.memo[prepare])

    def candidate_hosts(self) -> Iterator[HostState]:
        return (self.fleet.nodes[row] for row in np.flatnonzero(self.candidates).tolist())


class Plugin:
    """What filters, weighers and the solver's costs have in common."""

    # A plug-in lists the scheduler hints that it reads, and the image properties other than Nova's
    # own. Those that no plug-in reads are left out of the history, holds and exports.
    hints: ClassVar[tuple[str, ...]] = ()
    image_properties: Container[str] = ()
    # These are the server group policies that the plug-in enforces.
    policies: ClassVar[tuple[str, ...]] = ()
    # The constructor lists here any settings that are valid but probably not what was meant. It
    # does not log them, because a worker builds each plug-in more than once.
    config_warnings: Sequence[str] = ()

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        """Read options here, not for each request."""

    @functools.cached_property
    def name(self) -> str:
        return type(self).__name__

    def applies(self, request: Request) -> bool:
        """Whether the plug-in has a say in this request. If not, it is not run for it."""
        return True


class Filter(Plugin, abc.ABC):
    """Decides which nodes may take an instance, for the whole fleet at once."""

    # This is true if placing one instance cannot change the filter's verdict on the next.
    once_per_request: bool = False
    # A rebuild changes only the image, so most filters have no say in one.
    run_on_rebuild: ClassVar[bool] = False
    # This is true if the filter's verdict on a node depends on what other nodes hold.
    looks_across_nodes: ClassVar[bool] = False

    @abc.abstractmethod
    def mask(self, search: Search) -> Mask:
        """Which nodes may take the next instance. Only the candidates' entries are read.

        Raise NoValidHost if the request itself is at fault.
        """

    def capacity(self, search: Search) -> Column:
        """How many more instances each node may take. Infinity for no limit."""
        return np.where(self.mask(search), np.inf, 0.0)

    def has_exact_capacity(self, request: Request) -> bool:
        """Whether `capacity` is all that limits how many of the instances a node may take.

        It is not if a pick can change the verdict on its node in a way that `capacity` cannot
        foresee. Callers must then place the instances one by one.
        """
        return self.once_per_request or type(self).capacity is not Filter.capacity

    def requirement(self, request: Request) -> str:
        """Says what the filter asks of a host. Tenants read this, so it must name no host."""
        return ""

    def why_not(self, host: HostState, search: Search) -> str:
        """Tells the operator why the host fails. It is called only for a host that does."""
        requirement = self.requirement(search.request)
        return f"lacks {requirement}" if requirement else f"refused by {self.name}"


class HostFilter(Filter):
    """A filter that looks at one host at a time, as Nova's filters do."""

    @abc.abstractmethod
    def host_passes(self, host: HostState, request: Request) -> bool:
        """Whether the host may take the next instance."""

    def mask(self, search: Search) -> Mask:
        return search.fleet.mask_of(
            host for host in search.candidate_hosts() if self.host_passes(host, search.request)
        )


class Weigher(Plugin, abc.ABC):
    """Gives each node a value, so that the candidates can be ranked.

    The values are scaled to 0..1 over the candidates, and multiplied by the multiplier. The node
    with the highest sum over all weighers wins.
    """

    multiplier: float = 1.0
    # The key of aggregate metadata that overrides the multiplier for a host.
    multiplier_key: ClassVar[str | None] = None
    # If set, these are the ends of the scale,
    # in place of the candidates' lowest and highest values.
    minval: float | None = None
    maxval: float | None = None
    # This is true if `weigh` and `multipliers` give the same for every request. If the column is
    # read-only, it is then asked for again only when a node's facts or hardware change.
    ignores_request: ClassVar[bool] = False

    @abc.abstractmethod
    def weigh(self, search: Search) -> Column:
        """A value for each node. Only the candidates' entries are read."""

    def multipliers(self, search: Search) -> Column | float:
        """Each node's multiplier, or one number for all."""
        if self.multiplier_key is None:
            return self.multiplier
        return search.fleet.override(self.multiplier_key, self.multiplier)


class HostWeigher(Weigher):
    """A weigher that looks at one host at a time, as Nova's weighers do."""

    @abc.abstractmethod
    def weigh_host(self, host: HostState, request: Request) -> float:
        """Returns the host's value. With a positive multiplier, higher is better."""

    def weigh(self, search: Search) -> Column:
        values = np.zeros(len(search.fleet))
        for host in search.candidate_hosts():
            values[host.row] = self.weigh_host(host, search.request)
        return values
