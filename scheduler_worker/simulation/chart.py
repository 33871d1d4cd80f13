"""Draws replays side by side. Needs the `chart` extra."""

from collections.abc import Callable, Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from scheduler_worker.model.report import MEMORY_MB, VCPU
from scheduler_worker.model.text import printable
from scheduler_worker.simulation.replay import Sample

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


def draw(runs: Mapping[str, Sequence[Sample]], path: str) -> None:
    """The file's extension chooses the format."""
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
    # Between dollar signs, a name would be typeset as mathematics.
    names = [printable(name).replace("$", r"\$") for name in runs]
    figure.legend(panels[0, 0].lines, names, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)
