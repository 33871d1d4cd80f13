"""Whether a group keeps its hard rule as things stand. Repairs, listings and holds all ask here.

`rules.py` says where one more member may go. This file says which present members may not stay.
"""

import dataclasses

from scheduler_worker.model.spec import ServerGroup
from scheduler_worker.state.topology.domains import Domains, Names
from scheduler_worker.state.topology.occupancy import MemberNodes

# Members whose node is in no domain are listed under this name.
NOWHERE = ""


@dataclasses.dataclass(frozen=True)
class Standing:
    """Where the members of a group are, by the domains that its policy goes by."""

    group: ServerGroup
    domains: Domains
    members: dict[str, MemberNodes]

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
        domains_by_member = {
            uuid: list(map(self.domains.of, nodes)) for uuid, nodes in self.members.items()
        }

        def outside(chosen: set[str]) -> list[str]:
            return [
                uuid
                for uuid in domains_by_member
                if not any(x and chosen >= {*x} for x in domains_by_member[uuid])
            ]

        choices = sorted({names for each in domains_by_member.values() for names in each if names})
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
    def suspects(self) -> list[str]:
        """The members of which some would have to move. Empty if the group is not broken."""
        if not self.is_broken:
            return []
        if not self.is_apart:
            return sorted(self.members)
        by_domain = self.by_domain
        return [uuid for name in self.surplus for uuid in by_domain[name]]

    @property
    def is_broken(self) -> bool:
        return self.breaches > 0
