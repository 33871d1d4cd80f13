"""Base classes of the built-in weighers."""

from typing import ClassVar

from oslo_config import cfg

from scheduler_worker.plugin import Column, Search, Weigher


class ConfiguredWeigher(Weigher):
    """A weigher whose multiplier is the `[filter_scheduler]` option named by `multiplier_key`."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.multiplier = conf.filter_scheduler[self.multiplier_key]


class FigureWeigher(ConfiguredWeigher):
    """Weighs hosts by one of the fleet's standard columns, such as `free_ram_mb`."""

    ignores_request = True
    # This names the field of `Figures` to weigh by.
    figure: ClassVar[str]

    def weigh(self, search: Search) -> Column:
        column: Column = getattr(search.figures, self.figure)
        return column
