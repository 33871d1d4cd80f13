"""Works out all that the page shows, on one copy of the fleet."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from oslo_config import cfg

from scheduler_worker.bus.wire.instances import spec_of
from scheduler_worker.cmd.manage.flavors import Flavors, commonest_flavors
from scheduler_worker.cmd.manage.hosts import used_and_limit
from scheduler_worker.cmd.manage.report.live import Live
from scheduler_worker.cmd.manage.snapshots import mover_for, reserve_for
from scheduler_worker.cmd.manage.stand_in import StandIn
from scheduler_worker.engine.filters.rules import division
from scheduler_worker.engine.filters.server_groups import by_aggregate
from scheduler_worker.model import progress
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, PCPU, VCPU
from scheduler_worker.planning.failover.check import current_reserve
from scheduler_worker.planning.failover.status import reserved_on, status_of
from scheduler_worker.planning.failover.survival import Loss, survive
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.groups import Groups
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.repairing import outside_their_zones
from scheduler_worker.planning.moves.restrictions import Restrictions
from scheduler_worker.service.configuration import failover_scope, request_reader
from scheduler_worker.service.holds import describing
from scheduler_worker.service.host_summary import host_summary
from scheduler_worker.state.snapshot import Snapshot
from scheduler_worker.state.topology.domains import RACK_KEY

Json = dict[str, Any]

# In a cloud that is nearly full, trying the loss of every domain would take minutes.
SURVIVAL_SECONDS = 30


class Total(NamedTuple):
    """One resource class, added up over the nodes that are up. `used` does not include `held`."""

    resource: str
    limit: float
    used: float
    held: float
    reserved: float

    @property
    def free(self) -> float:
        return max(self.limit - self.used - self.held - self.reserved, 0)


class Survival(NamedTuple):
    scope: str
    domains: int
    tried: int
    # These are the domains that cannot be lost, the worst first.
    losses: list[Loss]
    # These others run instances of which too little is known to tell.
    unsure: list[str]
    # These hosts are in no domain, so their loss was not tried.
    outside: list[str]


class Survey:
    def __init__(
        self, conf: cfg.ConfigOpts, snapshot: Snapshot, flavors: Flavors | None, live: Live | None
    ) -> None:
        """With no `flavors`, room is counted for the commonest sizes."""
        mover = mover_for(conf, snapshot, Restrictions(crosses_zones=True))
        self.live, self.taken_at, self.cache = live, snapshot.taken_at, mover.draft.cache
        self.hot_percent = conf.load.hot_percent
        with progress.task("Finding the room that is kept for a failure"):
            reserve = current_reserve(mover.engine, mover.draft)
        self.reserve = status_of(reserve) if reserve else None
        self.is_reserve_kept = bool(reserve and conf.failover.enforce)

        fleet = mover.fleet
        # These are as `list_hosts` gives them, in the order of `nodes`.
        self.nodes = sorted(fleet.nodes, key=lambda node: node.key)
        self.rows: list[Json] = [
            host_summary(node, self.cache, self.taken_at)
            | {"reserved": reserved_on(reserve, node) if reserve and self.is_reserve_kept else {}}
            for node in self.nodes
        ]
        self.host_count = len({node.host for node in self.nodes})
        self.states = Counter(row["state"] for row in self.rows)
        self.totals = list(_totals([row for row in self.rows if row["state"] == "up"]))
        self.zones = sorted({zone for row in self.rows for zone in row["zones"]})

        groups = Groups(mover, by_aggregate(conf))
        self.group_count = len(groups.by_id)
        self.broken_groups = [each for each in groups if each.is_broken]
        self.unknowns = facts.unknown_requests(mover, fleet.nodes)
        self.holds = live.holds if live else _holds(mover)

        self.misplaced = [guest for guest, _ in outside_their_zones(mover)]
        reader = request_reader(conf)
        self.specs = {shape: spec_of(shape, reader) for shape in fleet.shapes}
        self.has_own_flavors = flavors is not None
        self.flavors = flavors or commonest_flavors(
            (self.specs[x], count) for x, count in fleet.shapes.items()
        )
        self.room = StandIn(conf, mover.engine, mover.draft).room(self.flavors)
        self.survival = _survival(conf, mover)


def _totals(rows: list[Json]) -> Iterator[Total]:
    for resource in VCPU, PCPU, MEMORY_MB, DISK_GB:
        if having := [row for row in rows if row["resources"].get(resource, {}).get("limit")]:
            used, limit = used_and_limit(having, resource)
            held, reserved = (
                sum(row[key].get(resource, 0) for row in having)
                for key in ("held_resources", "reserved")
            )
            yield Total(resource, limit, used - held, held, reserved)


def _holds(mover: Mover) -> list[Json]:
    """A file does not say which slots are short, so we take those on nodes that are not up."""
    cache = mover.draft.cache
    for node in mover.fleet.nodes:
        for slot in () if mover.usable[node.row] else cache.slots.charged_to(node.key):
            cache.slots.judge(slot, is_short=True)
    return [describing.summary(x, cache) for x in sorted(cache.holds, key=lambda hold: hold.name)]


def _survival(conf: cfg.ConfigOpts, mover: Mover) -> Survival:
    fleet, scope = mover.fleet, failover_scope(conf) or RACK_KEY
    scope = scope if fleet.has_scope(scope) else "host"
    domains = division("" if scope == "host" else scope)(fleet)
    deadline, tried = time.monotonic() + SURVIVAL_SECONDS, list[Loss]()
    for loss in survive(mover, domains, reserve_for(conf, mover, scope)):
        tried.append(loss)
        if time.monotonic() > deadline:
            break
    losses = sorted((each for each in tried if each.is_certain), key=lambda each: -each.total)
    unsure = [each.domain for each in tried if each.total and not each.is_certain]
    count = len({name for node in fleet.nodes for name in domains.of(node)})
    outside = sorted({node.host for node in fleet.nodes if not domains.of(node)})
    return Survival(scope, count, len(tried), losses, unsure, outside)
