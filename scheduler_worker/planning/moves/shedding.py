"""Chooses which instances a hot host should give up. This is arithmetic, and asks no filter."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

# This absorbs rounding, so that a set which takes a host exactly to a limit counts as enough.
_SLACK = 1e-6
# The search for the least RAM keeps at most this many sets of each size.
_MOST_SETS = 64
# For more moves than this, there is no search, and the busiest instances go.
_MOST_SEARCHED = 12


class Burden(NamedTuple):
    """An instance, with the CPUs that it keeps busy and the RAM that a move would copy."""

    uuid: str
    cpus: float
    ram: float


class _Set(NamedTuple):
    ram: float
    cpus: float
    members: tuple[Burden, ...]


def to_shed(
    burdens: Sequence[Burden], excess: float, margin: float, min_gain: float, most: float
) -> Sequence[Burden]:
    """Returns the fewest burdens that add up to `excess`. `burdens` has the busiest first.

    Of such sets it takes the one with the least RAM that sheds the `margin` too, as a host that is
    left just under the line is soon hot again. If none does, it takes the one with the least RAM.
    If that takes more than `most`, it returns the busiest, and a later plan can go on from there.
    If all of them are not enough, it returns those that shed at least `min_gain`.
    """
    allowed = burdens[: int(min(most, len(burdens)))]
    for count, total in enumerate(itertools.accumulate(each.cpus for each in burdens), 1):
        if total >= excess - _SLACK:
            if count > min(most, _MOST_SEARCHED):
                return allowed[:count]
            enough = excess + margin if total >= excess + margin - _SLACK else excess
            return _least_ram(burdens, count, enough - _SLACK)
    return [each for each in allowed if each.cpus >= min_gain]


def _least_ram(burdens: Sequence[Burden], count: int, enough: float) -> Sequence[Burden]:
    """Solves a knapsack problem. Of two sets with equal RAM, the busier wins."""
    # For each size, these are the sets so far for which no other has less RAM and more CPUs.
    by_size = [[_Set(0, 0, ())], *([] for _ in range(count))]
    for burden in burdens:
        for size in reversed(range(count)):
            # No later burden is busier than this one, so some sets can be seen to be hopeless.
            grown = [
                _Set(each.ram + burden.ram, each.cpus + burden.cpus, (*each.members, burden))
                for each in by_size[size]
                if each.cpus + (count - size) * burden.cpus >= enough
            ]
            if grown:
                by_size[size + 1] = _unbeaten(by_size[size + 1] + grown)
    return by_size[count][0].members if by_size[count] else burdens[:count]


def _unbeaten(sets: list[_Set]) -> list[_Set]:
    """Returns, by rising RAM, the sets that shed more than any with less."""
    kept: list[_Set] = []
    for each in sorted(sets, key=lambda each: (each.ram, -each.cpus)):
        if not kept or each.cpus > kept[-1].cpus:
            kept.append(each)
    return kept[:_MOST_SETS]
