"""A weigher that packs or spreads instances by the properties of their images."""

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.weighers.base import ConfiguredWeigher
from scheduler_worker.model.report import Instance
from scheduler_worker.plugin import Column, Request, Search


class _EveryName:
    """A container that holds every name, for a weigher that reads all image properties."""

    def __contains__(self, name: object) -> bool:
        return True


class ImagePropertiesWeigher(ConfiguredWeigher):
    """Counts the image properties that a host's instances have in common with the request."""

    multiplier_key = "image_props_weight_multiplier"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        self._weights = dict(conf.filter_scheduler.image_props_weight_setting)
        if self.multiplier:
            self.image_properties = self._weights or _EveryName()

    def applies(self, request: Request) -> bool:
        # As in Nova, a multiplier in aggregate metadata does not turn this weigher on by itself.
        return bool(self.multiplier and request.image.properties)

    def weigh(self, search: Search) -> Column:
        tally, total = search.fleet.tally(_properties), np.zeros(len(search.fleet))
        for key, value in search.request.image.properties.items():
            if weight := self._weights.get(key, 0) if self._weights else 1:
                total += weight * tally.count((key, str(value)))
        return total


def _properties(instance: Instance) -> frozenset[tuple[str, str]]:
    return instance.image_properties
