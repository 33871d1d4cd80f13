"""Where the members of each server group are, and whether its policy holds."""

import dataclasses
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from scheduler_worker.engine.filters.rules import Division, division
from scheduler_worker.engine.filters.server_groups import ServerGroupAntiAffinityFilter
from scheduler_worker.model.holds import STACK_PREFIX, policy_and_limit
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.records import Claim
from scheduler_worker.model.spec import ServerGroup
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.state.topology.domains import Domains, Names
from scheduler_worker.state.topology.occupancy import Locator, Place

NOWHERE = ""


@dataclasses.dataclass(frozen=True)
class Standing:
    group: ServerGroup
    domains: Domains
    members: dict[str, Place]

    def domains_of(self, uuid: str) -> list[str]:
        return sorted({name for node in self.members[uuid] for name in self.domains.of(node)})

    @property
    def by_domain(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for uuid in sorted(self.members):
            for name in self.domains_of(uuid) or [NOWHERE]:
                found.setdefault(name, []).append(uuid)
        return dict(sorted(found.items()))

    @property
    def is_apart(self) -> bool:
        return self.group.policy.keeps_apart

    @property
    def limit(self) -> int:
        """How many members a domain may hold under anti-affinity."""
        return 1 if self._is_by_aggregate else self.group.max_server_per_host

    @property
    def _is_by_aggregate(self) -> bool:
        return self.group.policy.is_by_aggregate

    @property
    def surplus(self) -> dict[str, int]:
        """By domain, how many members it holds beyond what anti-affinity allows.

        The filter refuses a host that is in no domain, unless the domains are aggregates.
        """
        limits = {NOWHERE: len(self.members) if self._is_by_aggregate else 0}
        counts = {name: len(x) - limits.get(name, self.limit) for name, x in self.by_domain.items()}
        return {name: count for name, count in counts.items() if count > 0}

    @property
    def outsiders(self) -> dict[Names, list[str]]:
        """For the domains of each member's node, the members that affinity would not let stay.

        The filter passes a node that is in a domain, and in none but those of the first member.
        """
        homes = {uuid: list(map(self.domains.of, place)) for uuid, place in self.members.items()}

        def outside(chosen: set[str]) -> list[str]:
            return [uuid for uuid in homes if not any(x and chosen >= {*x} for x in homes[uuid])]

        choices = sorted({names for each in homes.values() for names in each if names})
        return {names: outside(set(names)) for names in choices or [()]}

    @property
    def breaches(self) -> int:
        """How many members are where the group's hard policy does not allow them."""
        if not self.group.policy.is_hard:
            return 0
        if self.is_apart:
            return sum(self.surplus.values())
        return min(map(len, self.outsiders.values()))

    @property
    def is_broken(self) -> bool:
        return self.breaches > 0


class Groups:
    """Those that reports name, those that a worker has placed members of, and stacks' rules."""

    def __init__(self, mover: Mover, by_aggregate: Division) -> None:
        self._fleet, self._by_aggregate = mover.fleet, by_aggregate
        self._claims = claims = mover.draft.cache.claims
        self._locator = Locator(mover.fleet, claims)
        placed = [(c.instance_uuid, self._locator.node_of(c)) for c in claims if c.groups]
        listed = [(u, n) for n in mover.fleet.nodes for u, each in n.listed.items() if each.group]
        found = filter(None, (mover.guests.group(*each) for each in (*placed, *listed)))
        rules = (rule for claim in claims if not claim.slot for rule in _stack_rules(claim))
        by_id = {each.id: _as_enforced(each, mover) for each in (*found, *rules)}
        self.by_id = dict(sorted(by_id.items()))

    def __iter__(self) -> Iterator[Standing]:
        return map(self.standing, self.by_id)

    def unknown_policies(self, ids: Iterable[str]) -> list[str]:
        """A sentence for each of these groups of which it cannot be said whether it is kept."""
        return [
            f"The policy of group {id} is not known." for id in ids if not self.by_id[id].policy
        ]

    def standing(self, group_id: str) -> Standing:
        group = self.by_id[group_id]
        divide = division("" if group.scope == "host" else group.scope or "")
        if group.policy.is_by_aggregate:
            divide = self._by_aggregate
        slots = {claim.instance_uuid for claim in self._claims.of_group(group_id) if claim.slot}
        members = {
            uuid: at for uuid, at in self._locator.members(group).items() if uuid not in slots
        }
        return Standing(group, divide(self._fleet), members)


def _as_enforced(group: ServerGroup, mover: Mover) -> ServerGroup:
    """A group from before there were policies has that of the filter which is enabled for it."""
    for step in mover.engine.filters if group.policy == Policy.LEGACY else ():
        if Policy.LEGACY in step.policies:
            is_apart = isinstance(step, ServerGroupAntiAffinityFilter)
            return replace(
                group, policy=Policy.ANTI_AFFINITY if is_apart else Policy.AFFINITY, scope="host"
            )
    return group


def _stack_rules(claim: Claim) -> Iterator[ServerGroup]:
    for id, scope in claim.groups.items():
        if id.startswith(STACK_PREFIX):
            policy, limit = policy_and_limit(id)
            yield ServerGroup(id, Policy(policy), max_server_per_host=limit, scope=scope)
