"""The instances that a plan may move, each with the request that would place it again."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import msgspec
from msgspec.structs import replace

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.holds.offers import guarding_hardware, keeping_links
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.groups import Group
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, PCPU, VCPU, Instance, MoveKind
from scheduler_worker.model.request import Request
from scheduler_worker.model.spec import Demand, Destination, Flavor, ServerGroup
from scheduler_worker.planning.moves.features import Server, describe, rebuilt
from scheduler_worker.planning.moves.obstacles import Obstacles, why_not_in_state
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.topology.occupancy import Locator

_GROUP_HINTS = ("group", "group_scope")
# A host that does not report its reserve is assumed to keep at most this share for itself, or
# Nova's default amount of RAM if that is more.
_RESERVED_SHARE = 1 / 8
_NOVAS_RESERVED_MB = 512
# The share is larger for a disk, which also holds the system and cached images.
_RESERVED_DISK_SHARE = 1 / 4


@dataclasses.dataclass(frozen=True, eq=False)
class Guest:
    """An instance as the planner knows it. `Mover.node_of` tells where it is in the draft."""

    request: Request
    # This says why the guest must stay where it is. It is empty if the guest may move.
    why_stuck: str = ""
    # This is false if the instance's request could not be read. `request` is then a placeholder.
    is_known: bool = True
    # A new guest is yet to be built or evacuated, and so has no node to leave.
    is_new: bool = False
    move_kind: MoveKind = "live"
    # Nova checks these facts before a move. They are None for an unknown or unbuilt instance.
    server: Server | None = None
    # What keeps a busy guest where it is will end by itself, as a build or a snapshot does.
    is_busy: bool = False
    name: str | None = None
    project: str | None = None
    # This node has reported the guest, wherever the draft has it now.
    home: HostState | None = None

    @property
    def uuid(self) -> str:
        return self.request.instance_uuids[0]

    @property
    def ram(self) -> int:
        return self.request.flavor.memory_mb

    @property
    def has_ties(self) -> bool:
        """Whether a group, a hint or a hold may tie the guest's place to that of other guests."""
        return bool(self.request.group or self.request.hints or self.request.hold_terms)

    @functools.cached_property
    def placement_key(self) -> Hashable:
        """A key that two guests share only if they ask exactly the same of a target."""
        request = replace(self.request, instance_uuids=(), nova_spec=None)
        digest = hashlib.blake2b(msgspec.json.encode(request), digest_size=16).digest()
        return digest, self.move_kind, self.is_new, self.server


class Guests:
    """Makes a `Guest` of each instance when it is first asked for, and keeps it through moves."""

    def __init__(
        self,
        engine: Engine,
        cache: HostCache,
        read_request: Callable[[Instance], Request],
        may_read_keys: bool,
        failed_targets: Mapping[str, frozenset[str]],
    ) -> None:
        self._cache = cache
        self._failed_targets = failed_targets
        self._locator = Locator(cache)
        self._obstacles = Obstacles(cache.fleet, may_read_keys)
        self._read = functools.cache(lambda each: engine.prefilter(read_request(each), cache))
        self._by_uuid: dict[str, Guest] = {}
        self._evacuees: dict[Guest, Guest] = {}
        self._groups: dict[str, ServerGroup] = {}

    def add(self, guests: Iterable[Guest]) -> None:
        """Registers instances that are yet to be built, so that none is moved as a bystander."""
        self._by_uuid |= {
            each.uuid: Guest(each.request, "it is yet to be built") for each in guests
        }

    def on(self, nodes: Iterable[HostState]) -> list[Guest]:
        found = {uuid: node for node in nodes for uuid in node.instances}
        return [self.get(uuid, node) for uuid, node in sorted(found.items())]

    def get(self, uuid: str, node: HostState) -> Guest:
        if uuid not in self._by_uuid:
            try:
                guest = self._to_migrate(self._request(uuid, node), node)
            except SchedulerError as error:
                placeholder = Request(
                    instance_uuids=(uuid,),
                    flavor=Flavor(0, 0),
                    demand=Demand(),
                    is_prefiltered=True,
                )
                why = self._why_stuck(uuid, node) or str(error)
                guest = Guest(placeholder, why, is_known=False, is_busy=self._is_in_transit(uuid))
            listed = node.listed.get(uuid, Instance())
            project = listed.project_id or guest.request.project_id
            self._by_uuid[uuid] = dataclasses.replace(
                guest, name=listed.name, project=project, home=node
            )
        return self._by_uuid[uuid]

    def _to_migrate(self, request: Request, node: HostState) -> Guest:
        (uuid,) = request.instance_uuids
        server = describe(self._cache.fleet, node, request)
        kind: MoveKind = "cold" if server.state == "stopped" else "live"
        why = self._obstacles.why_not(kind, uuid, server) or self._why_stuck(uuid, node)
        is_busy = bool(server.task) or server.state == "building"
        # A resized server is on two hosts until its owner confirms, which may take days.
        is_busy |= self._is_in_transit(uuid) and server.state != "resized"
        return Guest(request, why, move_kind=kind, server=server, is_busy=is_busy)

    def to_evacuate(self, guest: Guest) -> Guest:
        """Returns the guest as one that must be built again, because its host has failed."""
        if guest.server is None:
            return guest
        if guest not in self._evacuees:
            why = self._obstacles.why_not("evacuate", guest.uuid, guest.server)
            self._evacuees[guest] = Guest(
                guest.request,
                guest.why_stuck if guest.server.tied_to_host else why,
                is_new=True,
                move_kind="evacuate",
                server=rebuilt(guest.server),
                home=guest.home,
            )
        return self._evacuees[guest]

    def to_evacuate_now(self, guest: Guest) -> Guest:
        """Like `to_evacuate`, for a host that has really failed.

        The guest stays on that host until it is moved, because the scheduler will count it there
        when it judges the guest's evacuation, and those of the others of its group.
        """
        evacuee, uuid = self.to_evacuate(guest), guest.uuid
        # Nova may be evacuating it already. Otherwise no task on a dead host will ever end.
        is_busy = self._is_in_transit(uuid) and guest.is_busy
        why = self._why_in_transit(uuid) if is_busy else evacuee.why_stuck
        if guest.server and guest.server.state == "building":
            why = why_not_in_state(uuid, "building")
        return dataclasses.replace(
            evacuee,
            why_stuck=why,
            is_new=False,
            move_kind="evacuate",
            is_busy=is_busy,
            name=guest.name,
            project=guest.project,
        )

    def group(self, uuid: str, node: HostState) -> ServerGroup | None:
        """Returns the instance's server group, from its host's report or else from the ledger.

        If members disagree about the group's policy, the first hard policy that was seen wins.
        """
        group = server_group_of(node.listed.get(uuid), node, self._stored_groups(uuid))
        if group is None:
            return None
        known = self._groups.get(group.id)
        if not (known and known.policy) or group.policy.is_hard > known.policy.is_hard:
            self._groups[group.id] = replace(group, scope=self._locator.scope(group.id) or "host")
        return self._groups[group.id]

    @functools.cached_property
    def soft_members(self) -> list[str]:
        """The UUIDs of the instances whose server group has a soft policy. No request is read."""
        nodes = self._cache.fleet.nodes
        groups = {uuid: self.group(uuid, node) for node in nodes for uuid in node.instances}
        return [uuid for uuid, group in groups.items() if group and group.policy.is_soft]

    def _request(self, uuid: str, node: HostState) -> Request:
        """Returns the request that would place the instance again, in its present Nova cell."""
        # Without their names, many instances are equal, and only one of them has to be read.
        listed = node.listed.get(uuid, Instance())
        request: Request = self._read(replace(listed, name=None, moved_at=None))
        request = with_rule_hints(request, self._stored_groups(uuid))
        request = guarding_hardware(request, self._cache)
        return replace(
            keeping_links(request, self._cache.records_of(uuid), self._cache),
            instance_uuids=(uuid,),
            group=self.group(uuid, node),
            destination=Destination(cell_uuid=node.cell_uuid),
            ignore_hosts=self._failed_targets.get(uuid, request.ignore_hosts),
            force_hosts=frozenset(),
            force_nodes=frozenset(),
        )

    def _stored_groups(self, uuid: str) -> list[Group]:
        if not (records := self._cache.records_of(uuid)):
            return []
        ids = {id: None for record in records for id in record.group_ids}
        return self._cache.groups.among(ids)

    def is_slot(self, guest: Guest) -> bool:
        """Tells whether the guest is only a free slot of a hold, which a worker moves by itself."""
        return self._cache.slots.get(guest.uuid) is not None

    def _is_in_transit(self, uuid: str) -> bool:
        cache = self._cache
        return bool(cache.claims.unconfirmed([uuid])) or len(cache.fleet.locate(uuid)) > 1

    def _why_in_transit(self, uuid: str) -> str:
        """Says what is happening to an instance that is in transit, as far as that is known."""
        nodes = self._cache.fleet.locate(uuid)
        if not (claims := self._cache.claims.unconfirmed([uuid])):
            hosts = " and ".join(sorted(node.host for node in nodes))
            return f"it is on {hosts} at once, as during a move or an unconfirmed resize"
        claim = max(claims, key=lambda each: each.created_at)
        listing = [node for node in nodes if uuid in node.listed]
        if sources := sorted(node.host for node in listing if node.key != claim.node_key):
            doing = f"being moved from {' and '.join(sources)} to {claim.host}"
        elif listing and claim.in_place:
            doing = f"being resized on {claim.host}"
        elif claim.origins:
            doing = f"on its way to {claim.host}"
        else:
            doing = f"being built on {claim.host}"
        return f"it is {doing}: wait for that to end"

    def _why_stuck(self, uuid: str, node: HostState) -> str:
        if (slot := self._cache.slots.get(uuid)) and (names := self._cache.holds.names_of([slot])):
            return f"it is a free slot of hold {names[0]}"
        if self._is_in_transit(uuid):
            return self._why_in_transit(uuid)
        if node.is_bare_metal:
            return "it runs on bare metal"
        if (group := self.group(uuid, node)) and not group.policy:
            return f"the policy of its group {group.id} is not known"
        instance = node.listed.get(uuid, Instance())
        movable = instance.movable
        if movable is True and instance.mobility.tied_to_host:
            return "its host reports that it uses something which no other host is known to have"
        return "" if movable is True else movable or "its host says that it cannot move"


def server_group_of(
    listed: Instance | None, node: HostState, stored: Iterable[Group]
) -> ServerGroup | None:
    """Returns an instance's server group, from its node's report or else from its stored groups."""
    # The bridge has the last word, as the ledger never hears that Nova has deleted a group.
    if listed and (listed.group or (listed.shape and node.report.facts.nova_service_version)):
        return listed.group
    return next((each.as_server_group() for each in stored if each.kind == "server_group"), None)


def with_rule_hints(request: Request, stored: Iterable[Group]) -> Request:
    """Returns the request with the hints of its placement rules, and none of a server group.

    Hosts seldom report the hints that name placement rules, so the stored groups supply them.
    """
    hints = {name: each for name, each in request.hints.items() if name not in _GROUP_HINTS}
    for group in stored:
        for name, value in group.hints.items():
            hints[name] = tuple(dict.fromkeys((*hints.get(name, ()), value)))
    return replace(request, hints=hints)


def unlisted(node: HostState) -> int:
    """Returns a lower bound on the number of instances that the node runs but does not list."""
    return max(node.num_instances - len(node.instances), 1) if why_unlisted(node) else 0


def why_unlisted(node: HostState) -> str:
    """Returns the evidence that the node runs instances which it does not list, or ""."""
    facts = node.report.facts
    # A report from the bridge lists every instance that Nova has on the node. Its other figures
    # prove nothing: Placement also counts what is not an instance, and a dead host's count is old.
    if facts.nova_service_version is not None or facts.placement_aggregates is not None:
        return ""
    if (missing := node.num_instances - len(node.instances)) > 0:
        return f"{node.host} does not list {missing} of its {node.num_instances} instances"
    if unexplained := " and ".join(_unexplained_use(node)):
        rest = " besides the instances that it lists" if node.listed else ", but lists no instances"
        return f"{node.host} has {unexplained} in use{rest}"
    has_said = node.report.instances is not None or node.report.workload.num_instances is not None
    if has_said or node.listed or node.spare:
        return ""
    return f"{node.host} does not say which instances it runs, or that it runs none"


def _unexplained_use(node: HostState) -> Iterator[str]:
    """Yields the amounts in use that neither listed instances nor a plausible reserve explain."""
    shapes = [each.shape for each in node.listed.values()]
    requests = [shape.spec for shape in shapes if shape and shape.spec]
    # An instance of unknown size may explain anything, and so may one that has a whole machine.
    if len(requests) < len(shapes) or (shapes and node.is_bare_metal):
        return
    usage, inventories = node.report.usage, node.report.inventories

    def left_over(flat_used: float, *resources: str) -> float:
        """Prefers inventories to a figure such as `vcpus_used`, which includes the reserve."""
        in_inventory = sum(inventories[name].used for name in resources if name in inventories)
        asked = sum(each.demand.resources.get(name, 0) for each in requests for name in resources)
        return (in_inventory if resources[0] in inventories else flat_used) - asked

    if (cpus := left_over(usage.vcpus_used, VCPU, PCPU)) > node.vcpus_total * _RESERVED_SHARE:
        yield f"{cpus:g} vCPUs"
    ram_mb = left_over(usage.memory_mb_used, MEMORY_MB)
    if ram_mb > max(node.total_usable_ram_mb * _RESERVED_SHARE, _NOVAS_RESERVED_MB):
        yield f"{round(ram_mb / 1024, 1):g} GiB of RAM"
    disk_gb = left_over(usage.local_gb_used, DISK_GB)
    if disk_gb > node.total_usable_disk_gb * _RESERVED_DISK_SHARE:
        yield f"{disk_gb:.0f} GiB of disk"
