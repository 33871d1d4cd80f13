"""Draws charts of replays, and of the load before and after a plan. Needs the `chart` extra."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from scheduler_worker.model.report import MEMORY_MB, VCPU
from scheduler_worker.model.text import printable
from scheduler_worker.planning.simulation.replay import Sample
from scheduler_worker.state.columns.table import Column

_COUNTS: dict[str, Callable[[Sample], float]] = {
    "Hosts in use": lambda sample: sample.hosts_in_use,
    "Instances refused so far": lambda sample: sample.refused,
}
_SHARES: dict[str, Callable[[Sample], float]] = {
    "RAM in use": lambda sample: sample.used.get(MEMORY_MB, 0),
    "vCPUs stranded on hosts that no flavor fits": lambda sample: sample.stranded.get(VCPU, 0),
}
# Lines often coincide, and not every reader tells colours apart.
_LINE_STYLES = ("-", "--", "-.", ":")
_NAMED_HOSTS = 50


def draw(runs: Mapping[str, Sequence[Sample]], path: str) -> None:
    """Draws the replays side by side. The file's extension chooses the format."""
    figure = Figure(figsize=(9, 6), dpi=100, layout="constrained")
    panels = figure.subplots(2, 2, sharex=True)
    for panel, (title, figure_of) in zip(panels.flat, (_COUNTS | _SHARES).items(), strict=True):
        for number, samples in enumerate(runs.values()):
            style = _LINE_STYLES[number % len(_LINE_STYLES)]
            panel.plot([each.events for each in samples], list(map(figure_of, samples)), style)
        panel.set_title(title, loc="left", fontsize=11)
        if title in _SHARES:
            panel.set_ylim(0, max(panel.get_ylim()[1], 0.01))
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            panel.set_ylim(0, max(panel.get_ylim()[1], 1))
        for axis in [panel.xaxis] if title in _SHARES else [panel.xaxis, panel.yaxis]:
            axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Requests replayed", fontsize=10)
    names = list(map(_label, runs))
    figure.legend(panels[0, 0].lines, names, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)


def draw_loads(
    hosts: Sequence[str],
    before: tuple[Column, str],
    after: tuple[Column, str],
    meaning: str,
    path: str,
) -> None:
    """Draws loads before and after a plan, each with a caption. Hosts go by their load before."""
    figure = Figure(figsize=(9, 6), dpi=100, layout="constrained")
    order = np.argsort(-before[0], kind="stable")
    panels = figure.subplots(2, sharey=True)
    for panel, title, (load, caption) in zip(
        panels, ("Before", "After"), (before, after), strict=True
    ):
        if len(hosts) <= _NAMED_HOSTS:
            panel.bar(range(len(hosts)), load[order])
            panel.set_xticks(range(len(hosts)), [_label(hosts[row]) for row in order], rotation=90)
        else:  # Thousands of bars would be slow to draw, and too thin to tell apart.
            panel.stairs(load[order], np.arange(len(order) + 1) - 0.5, fill=True)
        panel.set_title(f"{title}: {caption}", loc="left", fontsize=11)
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Hosts", fontsize=10)
    figure.supylabel(meaning, fontsize=10)
    figure.savefig(path)


def _label(name: str) -> str:
    """Escapes a name, as matplotlib typesets text between dollar signs as mathematics."""
    return printable(name).replace("$", r"\$")
