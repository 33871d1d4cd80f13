"""What a worker knows and a snapshot does not: its health, its history and maintenance runs."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import msgspec

from scheduler_worker.cmd.manage.flavors import name_of
from scheduler_worker.cmd.manage.status import problems_of
from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.spec import Flavor

Json = dict[str, Any]


@dataclasses.dataclass
class Refusals:
    """The requests for one flavor and zone that the same step refused."""

    flavor: str
    zone: str | None
    step: str | None
    # Each of them asked for more than one instance.
    is_multiple: bool
    latest: Json
    count: int = 0
    projects: set[str | None] = dataclasses.field(default_factory=set)


class Live(NamedTuple):
    # Each of these sentences names a worker, or the source of measured load.
    problems: list[str]
    holds: list[Json]
    # Each run also has its `progress`, which lists its hosts.
    runs: list[Json]
    # The history was read from this time on.
    since: float
    # The commonest come first. This is None if the history could not be read.
    refusals: list[Refusals] | None
    # So many calls got no decision at all.
    failures: int


def ask_worker(workers: Workers, since: float) -> Live:
    status = workers.status()
    problems = [f"{x['name']}: {problem}" for x in status["workers"] for problem in problems_of(x)]
    problems += status.get("load", {}).get("faults", ())
    runs = [
        run | {"progress": workers.show_maintenance(run["name"])}
        for run in workers.list_maintenance()
        if run["done"] < run["hosts"]
    ]
    try:
        refusals = _grouped(workers.list_decisions(since=since, outcome="refused", detail=True))
        failures = sum(1 for _ in workers.list_decisions(since=since, outcome="failed"))
    except SchedulerUnavailable as error:
        # The page matters most while something is wrong, so it is made without the history.
        problems.append(f"The history cannot be read: {error}")
        return Live(problems, workers.list_holds(), runs, since, None, 0)
    return Live(problems, workers.list_holds(), runs, since, refusals, failures)


def _grouped(decisions: Iterable[Json]) -> list[Refusals]:
    groups: dict[Hashable, Refusals] = {}
    for decision in decisions:
        spec, steps = decision["spec"], decision["steps"]
        name = name_of(msgspec.convert(spec["flavor"], Flavor))
        step = steps[-1]["name"] if steps else None
        key = name, spec.get("availability_zone"), step, len(decision["instance_uuids"]) > 1
        group = groups.setdefault(key, Refusals(*key, decision))
        group.latest = decision
        group.count += 1
        group.projects.add(decision["project_id"])
    return sorted(groups.values(), key=lambda each: -each.count)
