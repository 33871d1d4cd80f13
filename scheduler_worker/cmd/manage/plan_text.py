"""Shows plans to the operator."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from scheduler_worker.cmd.manage.tables import columns
from scheduler_worker.model.text import counted, ram_size
from scheduler_worker.planning.moves.plan import Plan, PlannedMove, Stuck
from scheduler_worker.planning.moves.rolling import RollPlan

# Each column has a heading, a side to align to, and its text for a move. On a narrow terminal
# the last go under the row, so the hosts come early.
_COLUMNS: list[tuple[str, str, Callable[[PlannedMove], object]]] = [
    ("wave", ">", lambda move: move.wave),
    ("instance", "<", lambda move: move.instance),
    ("RAM", ">", lambda move: move.memory_mb and ram_size(move.memory_mb)),
    ("from", "<", lambda move: move.source),
    ("to", "<", lambda move: move.target + (f" (zone {move.new_zone})" if move.new_zone else "")),
    ("name", "<", lambda move: move.name),
    ("project", "<", lambda move: move.project),
    ("reason", "<", lambda move: move.reason),
]


def describe_plan(plan: Plan, may_cross_zones: bool = False) -> Iterator[str]:
    yield from _table(plan.moves)
    waves = counted(len({move.wave for move in plan.moves}), "wave")
    yield f"{counted(len(plan.moves), 'move')} in {waves}." if plan.moves else "No moves."
    yield from _crossings(plan.moves, may_cross_zones)
    yield from _stuck(plan.stuck)


def describe_roll(plan: RollPlan, may_cross_zones: bool, with_moves: bool = True) -> Iterator[str]:
    for number, each in enumerate(plan.rounds if with_moves else (), 1):
        yield f"Round {number}: {', '.join(each.hosts)}"
        yield from _table(each.moves)
    moves = [move for each in plan.rounds for move in each.moves]
    hosts = sum(len(each.hosts) for each in plan.rounds)
    yield (
        f"{counted(hosts, 'host')} in {counted(len(plan.rounds), 'round')}, with "
        f"{counted(len(moves), 'move')} of {counted(len({x.instance for x in moves}), 'instance')}."
    )
    yield from _crossings(moves, may_cross_zones)
    yield from _stuck(plan.stuck)


def in_one_line(stuck: Iterable[Stuck]) -> str:
    """Gives each reason once, after all the instances that have it."""
    names: dict[str, list[str]] = defaultdict(list)
    for each in stuck:
        names[f"{each.reason.removesuffix('.')}."] += [_named(each)] if each.instance else []
    return " ".join(f"{', '.join(who)}: {why}" if who else why for why, who in names.items())


def _table(moves: Sequence[PlannedMove]) -> Iterator[str]:
    """Leaves out the columns that are empty, such as that of names where hosts report none."""
    shown = [column for column in _COLUMNS if any(map(column[2], moves))]
    rows = [[text(move) or "" for _, _, text in shown] for move in moves]
    if rows:
        headings, sides, _ = zip(*shown, strict=True)
        yield from columns([headings, *rows], "".join(sides), has_heading=True)


def _crossings(moves: Sequence[PlannedMove], may_cross_zones: bool) -> Iterator[str]:
    count = sum(move.new_zone is not None for move in moves)
    if count or (may_cross_zones and moves):
        verb = "changes" if count == 1 else "change"
        yield f"{count} of {counted(len(moves), 'move')} {verb} zone."


def _stuck(stuck: Sequence[Stuck]) -> Iterator[str]:
    if stuck:
        yield "Stuck:"
    rows = [
        (_named(each) + (f" on {each.host}" if each.host else ""), each.reason)
        for each in stuck
        if each.instance
    ]
    yield from columns(rows, "<<")
    for each in stuck:
        if not each.instance:
            is_clear = each.host is None or each.reason.startswith(f"{each.host} ")
            yield f"  {each.reason}" if is_clear else f"  {each.host}: {each.reason}"


def _named(stuck: Stuck) -> str:
    return f"{stuck.name} ({stuck.instance})" if stuck.name else stuck.instance
