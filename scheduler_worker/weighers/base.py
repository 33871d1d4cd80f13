"""The base of the built-in weighers."""

from oslo_config import cfg

from scheduler_worker.plugin import Weigher


class ConfiguredWeigher(Weigher):
    """Its `multiplier_key` is also the name of its option in `[filter_scheduler]`."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.multiplier = conf.filter_scheduler[self.multiplier_key]
