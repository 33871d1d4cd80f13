"""What an instance costs on each node. Lower is better."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.filters import destination
from scheduler_worker.plugin import Column, Mask, Plugin, Request, Search, Weigher
from scheduler_worker.state.fleet.capabilities import metric, summable

_HOST_CHOICES = (
    destination.RequestedHostCheck(),
    destination.IgnoredHostsCheck(),
    destination.ForcedHostsCheck(),
)


class Line(NamedTuple):
    """The k-th further instance on a node costs `base + slope * k`."""

    base: Column
    slope: float = 0.0

    @property
    def first(self) -> Column:
        return self.base + self.slope

    def times(self, factor: float) -> "Line":
        return Line(self.base * factor, self.slope * factor)


def permitted_nodes(search: Search) -> Mask:
    """Returns the nodes that the request's choice of hosts allows, whether or not they are full."""
    whole = dataclasses.replace(search, candidates=search.fleet.everywhere())
    for check in _HOST_CHOICES:
        if check.applies(search.request):
            whole.candidates = whole.candidates & check.mask(whole)
    return whole.candidates


class Cost(Plugin, abc.ABC):
    """The solver's counterpart of a weigher."""

    # This is false if a pick changes prices in a way that a `Line` cannot foresee. The instances
    # are then placed one at a time.
    judges_batches: ClassVar[bool] = True

    @abc.abstractmethod
    def line(self, search: Search) -> Line:
        """Returns the cost of further instances on each node, multiplier included."""


class SoftPolicyCost(Cost):
    """Wraps the weigher of a soft group policy. Each member costs, or saves, its multiplier."""

    judges_batches = False

    def __init__(self, weigher: Weigher) -> None:
        self.name = weigher.name
        self.config_warnings = weigher.config_warnings
        self._weigher = weigher

    def applies(self, request: Request) -> bool:
        return self._weigher.applies(request)

    def line(self, search: Search) -> Line:
        return Line(-self._weigher.weigh(search) * self._weigher.multipliers(search))


class ConfiguredCost(Cost):
    # This names the option of `[solver_scheduler]` that has the cost's multiplier.
    option: ClassVar[str]

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.multiplier: float = conf.solver_scheduler[self.option]

    def applies(self, request: Request) -> bool:
        return bool(self.multiplier)


class _ScaledCost(ConfiguredCost):
    """A cost that is scaled so that its largest base is 1, which makes units comparable."""

    @abc.abstractmethod
    def unscaled(self, search: Search) -> Line: ...

    def line(self, search: Search) -> Line:
        line = self.unscaled(search)
        largest = float(np.abs(line.base[permitted_nodes(search)]).max(initial=0))
        return line.times(self.multiplier / (largest or 1))


def _by_instances_that_fit(free: Column, demand: int) -> Line:
    return Line(-np.floor(free / demand), 1) if demand else Line(-free)


class RamCost(_ScaledCost):
    option = "ram_cost_multiplier"

    def unscaled(self, search: Search) -> Line:
        return _by_instances_that_fit(
            search.fleet.figures.free_ram_mb, search.request.flavor.memory_mb
        )


class VcpuCost(_ScaledCost):
    option = "vcpu_cost_multiplier"

    def unscaled(self, search: Search) -> Line:
        figures = search.fleet.figures
        return _by_instances_that_fit(
            figures.vcpus_total - figures.vcpus_used, search.request.flavor.vcpus
        )


class IoOpsCost(_ScaledCost):
    option = "io_ops_cost_multiplier"

    def unscaled(self, search: Search) -> Line:
        return Line(search.fleet.figures.num_io_ops, 1)


class MetricsCost(_ScaledCost):
    option = "metrics_cost_multiplier"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        self._ratios: Sequence[tuple[str, float]] = conf.metrics.weight_setting
        self._unavailable: float = conf.metrics.weight_multiplier_of_unavailable

    def unscaled(self, search: Search) -> Line:
        sums = np.zeros(len(search.fleet))
        for name, ratio in self._ratios:
            sums += metric(search.fleet, name, summable) * ratio
        is_complete = ~np.isnan(sums)
        known = sums[is_complete & permitted_nodes(search)]
        if not known.size:
            return Line(np.zeros_like(sums))
        stand_in = known.min() + np.ptp(known) * self._unavailable
        return Line(-np.where(is_complete, sums, stand_in))


class _HintCost(ConfiguredCost):
    """A cost of being near, or far from, the instances that a hint names.

    The instances of the request also attract or repel each other, whatever the multiplier's size.
    """

    attracts: ClassVar[bool]

    def applies(self, request: Request) -> bool:
        return super().applies(request) and bool(request.hints.get(self.hints[0]))

    def line(self, search: Search) -> Line:
        fleet, named = search.fleet, search.request.hints[self.hints[0]]
        is_unwanted = (fleet.beside(named) != self.attracts) & any(named)
        slope = -1 if self.attracts else 1
        picked = np.bincount([node.row for node in search.picks], minlength=len(fleet))
        return Line(is_unwanted * self.multiplier + slope * picked, slope)


class AffinityCost(_HintCost):
    option = "affinity_cost_multiplier"
    hints = ("soft_same_host",)
    attracts = True


class AntiAffinityCost(_HintCost):
    option = "anti_affinity_cost_multiplier"
    hints = ("soft_different_host",)
    attracts = False
