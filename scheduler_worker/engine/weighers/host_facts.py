"""Weighers on a host's hypervisor version and on its Nova cell."""

import numpy as np

from scheduler_worker.engine.weighers.base import ConfiguredWeigher, FigureWeigher
from scheduler_worker.plugin import Column, Request, Search


class HypervisorVersionWeigher(FigureWeigher):
    multiplier_key = "hypervisor_version_weight_multiplier"
    figure = "hypervisor_version"


class CrossCellWeigher(ConfiguredWeigher):
    """Prefers the instance's current cell, for a move that is allowed to leave it."""

    multiplier_key = "cross_cell_move_weight_multiplier"

    def applies(self, request: Request) -> bool:
        destination = request.destination
        return destination.cell_uuid is not None and destination.allow_cross_cell_move

    def weigh(self, search: Search) -> Column:
        source = search.request.destination.cell_uuid
        cells = search.fleet.by_nova_cell
        return cells.judge(("is", source), lambda cell: 1 if cell == source else -1, np.float64)
