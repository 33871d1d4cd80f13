"""What a move requires of its target, beyond what the scheduler checks for a new instance.

What keeps an instance from moving at all is in `obstacles.py`.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np
from oslo_config import cfg

from scheduler_worker.model.policies import Policy
from scheduler_worker.planning.moves import cpus, obstacles
from scheduler_worker.planning.moves.features import Machine, Server, machine_of, machines
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.pages import keeps_page_size
from scheduler_worker.plugin import Mask, Search
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.reasons import describe_page_size
from scheduler_worker.state.topology.occupancy import Locator

# A requirement is the nodes that meet it, and its description in words that follow "it needs".
Requirement = tuple[Mask, str]


class MigrationRules(NamedTuple):
    """Nova's checks that compare a source with a target, as the cloud has configured them."""

    checks_version: bool = True
    checks_cpu: bool = True
    # Every host is configured to give its guests one of these CPU models. They are in lower case.
    common_cpu_models: tuple[str, ...] = ()

    @classmethod
    def from_conf(cls, conf: cfg.ConfigOpts) -> "MigrationRules":
        models = conf.libvirt.cpu_models if conf.libvirt.cpu_mode == "custom" else ()
        return cls(
            checks_version=not conf.workarounds.skip_hypervisor_version_check_on_lm,
            checks_cpu=not conf.workarounds.skip_cpu_compare_on_dest,
            common_cpu_models=tuple(model.lower() for model in models),
        )

    def requirements(
        self, search: Search, guest: Guest, source: HostState | None
    ) -> Iterator[Requirement]:
        """Yields what the guest's target must meet. `source` is None if it is yet to be built."""
        fleet, request, group = search.fleet, search.request, search.request.group
        # Nova keeps a member of an affinity group to the hosts of all members, itself included. A
        # request has a cell only if the guest's host belongs to Nova.
        is_bound = group and (group.policy, group.scope) == (Policy.AFFINITY, "host")
        if group and is_bound and request.destination.cell_uuid:
            members = Locator(search.cache).members(group)
            advice = obstacles.how_to_leave_affinity(
                guest.move_kind, group.id, {*members, guest.uuid}
            )
            need = f"a host of affinity group {group.id}, as Nova insists. {advice}"
            yield fleet.beside(members), need
        if (server := guest.server) is None:
            return
        ours = machine_of(fleet, source) if source else server.home
        # Nova checks this only for a live migration, but no other kind of host could run the guest.
        yield nodes_like(search, ours), "a host with the same hypervisor and architecture"
        for feature in server.features:
            since = obstacles.verdict(feature, guest.move_kind)
            if isinstance(since, obstacles.Since):
                need = f"a host with {since} or later, as it has {obstacles.TABLE[feature].what}"
                yield _nodes_where(search, since, since.is_met_by), need
        if guest.move_kind == "live":
            for mask, need in self._live_requirements(search, server, ours):
                yield mask, f"{need}, to move while it runs. A stopped server does not need that"

    def _live_requirements(
        self, search: Search, server: Server, ours: Machine
    ) -> Iterator[Requirement]:
        def is_no_older(theirs: Machine) -> bool:
            return not 0 < theirs.hypervisor_version < ours.hypervisor_version

        def has_the_cpu(theirs: Machine) -> bool:
            return cpus.can_take_over(
                ours.cpu, theirs.cpu, server.cpu_model, server.cpu_flags, self.common_cpu_models
            )

        if self.checks_version:
            cache_key = "version", ours.hypervisor_version
            yield (
                _nodes_where(search, cache_key, is_no_older),
                "a hypervisor no older than its host's",
            )
        if self.checks_cpu:
            need = "a CPU with all the features of its host's"
            if model := cpus.named_model(server.cpu_model):
                need = f"a CPU that is known to run the model {model}"
            cpu = self, ours.cpu, server.cpu_model, server.cpu_flags
            yield _nodes_where(search, cpu, has_the_cpu), need
        if server.page_sizes:
            yield _same_page_size(search, server.page_sizes)


def _nodes_where(search: Search, cache_key: Hashable, passes: Callable[[Machine], bool]) -> Mask:
    """Returns the nodes that pass. Answers are cached, so the key must cover all that matters."""
    return machines(search.fleet).judge(cache_key, passes)


def nodes_like(search: Search, ours: Machine) -> Mask:
    """Returns the nodes with the same hypervisor and architecture, as far as those are known."""
    return _nodes_where(search, ("kind", ours), lambda theirs: _is_alike(ours, theirs))


def _is_alike(ours: Machine, theirs: Machine) -> bool:
    pairs = (ours.hypervisor, theirs.hypervisor), (ours.cpu.arch, theirs.cpu.arch)
    return not any(cpus.differ(*pair) for pair in pairs)


def _same_page_size(search: Search, sizes_kb: tuple[int, ...]) -> Requirement:
    fleet, demand = search.fleet, search.request.hardware
    assert demand
    if len(sizes_kb) > 1:
        return fleet.mask_of(()), "its host to report its `page_size_kb`"
    nodes = (fleet.nodes[row] for row in np.flatnonzero(search.candidates).tolist())
    alike = (
        node for node in nodes if keeps_page_size(node.hardware, demand, node.fit_rules, *sizes_kb)
    )
    size = describe_page_size(sizes_kb[0])
    return fleet.mask_of(alike), f"a host that would give it pages of {size} again"
