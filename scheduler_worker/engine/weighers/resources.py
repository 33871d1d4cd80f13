"""Weighers that spread instances by free RAM, CPU and disk."""

import abc

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.weighers.base import FigureWeigher
from scheduler_worker.plugin import Column, Search
from scheduler_worker.state.fleet.fleet import Figures


class _FreeResourceWeigher(FigureWeigher):
    minval = 0

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        self._by_fraction = conf.filter_scheduler.weigh_by_fraction_free

    @abc.abstractmethod
    def total(self, figures: Figures) -> Column: ...

    def weigh(self, search: Search) -> Column:
        free = super().weigh(search)
        if not self._by_fraction:
            return free
        total = self.total(search.fleet.figures)
        fraction = np.zeros_like(free)
        np.divide(free, total, out=fraction, where=total > 0)
        return fraction


class RAMWeigher(_FreeResourceWeigher):
    multiplier_key = "ram_weight_multiplier"
    figure = "free_ram_mb"

    def total(self, figures: Figures) -> Column:
        return figures.total_usable_ram_mb


class CPUWeigher(_FreeResourceWeigher):
    multiplier_key = "cpu_weight_multiplier"
    figure = "free_vcpus"

    def total(self, figures: Figures) -> Column:
        return figures.free_vcpus + figures.vcpus_used


class DiskWeigher(_FreeResourceWeigher):
    multiplier_key = "disk_weight_multiplier"
    figure = "free_disk_mb"

    def total(self, figures: Figures) -> Column:
        return figures.total_usable_disk_gb * 1024
