"""Where the members of each server group are, and whether its policy holds."""

import dataclasses
from collections.abc import Iterator

from scheduler_worker.filters.rules import Division, division
from scheduler_worker.model.holds import STACK_PREFIX, policy_and_limit
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import ServerGroup
from scheduler_worker.planning.moving import Mover
from scheduler_worker.topology.domains import Domains
from scheduler_worker.topology.occupancy import Locator, Place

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
        return "anti" in self.group.policy

    @property
    def limit(self) -> int:
        return self.group.max_server_per_host

    @property
    def crowded(self) -> dict[str, list[str]]:
        """The domains that hold more members than anti-affinity allows."""
        by_domain = self.by_domain.items()
        return {name: each for name, each in by_domain if name and len(each) > self.limit}

    @property
    def is_broken(self) -> bool:
        if not self.group.is_hard:
            return False
        if self.is_apart:
            return bool(self.crowded)
        return all(len(each) < len(self.members) for each in self.by_domain.values())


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
        self.by_id = dict(sorted({each.id: each for each in (*found, *rules)}.items()))

    def __iter__(self) -> Iterator[Standing]:
        return map(self.standing, self.by_id)

    def standing(self, group_id: str) -> Standing:
        group = self.by_id[group_id]
        divide = division("" if group.scope == "host" else group.scope or "")
        if group.policy.startswith("aggregate-"):
            divide = self._by_aggregate
        slots = {claim.instance_uuid for claim in self._claims.of_group(group_id) if claim.slot}
        members = {
            uuid: at for uuid, at in self._locator.members(group).items() if uuid not in slots
        }
        return Standing(group, divide(self._fleet), members)


def _stack_rules(claim: Claim) -> Iterator[ServerGroup]:
    for id, scope in claim.groups.items():
        if id.startswith(STACK_PREFIX):
            policy, limit = policy_and_limit(id)
            yield ServerGroup(id, policy, max_server_per_host=limit, scope=scope)
