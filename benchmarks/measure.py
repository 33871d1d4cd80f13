"""Times contenders in turns, so that they share whatever else the machine is doing."""

import statistics
import time
from typing import NamedTuple


class Result(NamedTuple):
    work: str
    figure: float
    target: float | None
    unit: str
    detail: str
    higher_is_better: bool = False

    @property
    def is_met(self):
        if self.target is None:
            return True
        return self.figure >= self.target if self.higher_is_better else self.figure <= self.target

    def __str__(self):
        bound = "at least" if self.higher_is_better else "at most"
        figure = f"{self.figure:.2f}" if self.figure < 100 else f"{self.figure:,.0f}"
        if self.target is None:
            return f"       {self.work}: {figure}{self.unit} ({self.detail})"
        return (
            f"{'met   ' if self.is_met else 'MISSED'} {self.work}: {figure}{self.unit} "
            f"({bound} {self.target:,}{self.unit}; {self.detail})"
        )


class Times(list):
    """Seconds."""

    @property
    def median(self):
        return statistics.median(self)

    @property
    def p99(self):
        return statistics.quantiles(self, n=100)[-1]


def timed(action, *args):
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


def in_turns(rounds, *contenders):
    """A contender is a function that times one run, and its runs per round. One round warms up."""
    times = [Times() for _ in contenders]
    for turn in range(rounds + 1):
        for record, (run, repeats) in zip(times, contenders, strict=True):
            taken = [run() for _ in range(repeats)]
            record.extend(taken if turn else [])
    return times


def ratio(work, measured, base, target, higher_is_better=False):
    detail = f"{measured * 1000:,.2f} ms against {base * 1000:,.2f} ms"
    return Result(work, measured / base, target, "x", detail, higher_is_better)
