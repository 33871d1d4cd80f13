"""Where a running instance cannot be moved to, although the scheduler would place it there."""

from collections.abc import Iterator
from typing import NamedTuple

from oslo_config import cfg

from scheduler_worker.fleet.state import HostState
from scheduler_worker.planning.guests import Guest
from scheduler_worker.plugin import Mask, Search
from scheduler_worker.topology.occupancy import Locator


class MigrationRules(NamedTuple):
    checks_version: bool = True
    checks_cpu: bool = True

    @classmethod
    def from_conf(cls, conf: cfg.ConfigOpts) -> "MigrationRules":
        return cls(
            checks_version=not conf.workarounds.skip_hypervisor_version_check_on_lm,
            checks_cpu=not conf.workarounds.skip_cpu_compare_on_dest,
        )

    def limits(
        self, search: Search, guest: Guest, source: HostState | None
    ) -> Iterator[tuple[Mask, str]]:
        """The nodes that each limit leaves, and what it asks for."""
        fleet, request, group = search.fleet, search.request, search.request.group
        # Nova names the hosts of all members, the one that moves too. Only its hosts have cells.
        is_bound = group and (group.policy, group.scope) == ("affinity", "host")
        if group and is_bound and request.destination.cell_uuid:
            members = Locator(fleet, search.claims).members(group)
            yield fleet.beside(members), f"a host of affinity group {group.id}, as Nova insists"
        if source is None:
            return
        ours, machines = _machine(source), fleet.categories(_machine, _machine)
        yield (
            machines.judge((self, ours), lambda theirs: self._allows(ours, theirs)),
            "the same hypervisor, no older, and a CPU with all the features of its own",
        )

    def _allows(self, ours: "_Machine", theirs: "_Machine") -> bool:
        """What a host does not say is not held against it."""
        is_older = 0 < theirs.version < ours.version
        lacks_features = theirs.features and not ours.features <= theirs.features
        return not (
            _differ(ours.hypervisor, theirs.hypervisor)
            or _differ(ours.arch, theirs.arch)
            or (self.checks_version and is_older)
            or (self.checks_cpu and (lacks_features or _differ(ours.vendor, theirs.vendor)))
        )


class _Machine(NamedTuple):
    hypervisor: str
    version: int
    arch: str
    vendor: str
    features: frozenset[str]


def _machine(node: HostState) -> _Machine:
    cpu = node.cpu_info if isinstance(node.cpu_info, dict) else {}
    features = cpu.get("features")
    return _Machine(
        node.hypervisor_type or "",
        node.hypervisor_version or 0,
        str(cpu.get("arch") or ""),
        str(cpu.get("vendor") or ""),
        frozenset(map(str, features if isinstance(features, list) else ())),
    )


def _differ(one: str, other: str) -> bool:
    return bool(one and other and one.lower() != other.lower())
