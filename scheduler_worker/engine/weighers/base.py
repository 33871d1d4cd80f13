"""The base of the built-in weighers."""

from typing import ClassVar

from oslo_config import cfg

from scheduler_worker.plugin import Column, Search, Weigher


class ConfiguredWeigher(Weigher):
    """Its `multiplier_key` is also the name of its option in `[filter_scheduler]`."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.multiplier = conf.filter_scheduler[self.multiplier_key]


class FigureWeigher(ConfiguredWeigher):
    ignores_request = True
    # Its name in `Figures`.
    figure: ClassVar[str]

    def weigh(self, search: Search) -> Column:
        column: Column = getattr(search.figures, self.figure)
        return column
