"""Collects the groups of a snapshot, for `plan repair` and the `group` commands."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from scheduler_worker.engine.filters.breaches import Standing
from scheduler_worker.engine.filters.rules import Division, division
from scheduler_worker.engine.filters.server_groups import ServerGroupAntiAffinityFilter
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.spec import ServerGroup
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.state.topology.occupancy import Locator


class Groups:
    """The server groups that reports or the ledger know members of, and the rules of stacks."""

    def __init__(self, mover: Mover, by_aggregate: Division) -> None:
        self._fleet, self._by_aggregate = mover.fleet, by_aggregate
        cache = mover.draft.cache
        self._locator = Locator(cache)
        stored = [(group, cache.members.of_group(group.id)) for group in cache.groups]
        placed = [
            (x.instance_uuid, self._locator.node_of(x)) for _, members in stored for x in members
        ]
        listed = [(u, n) for n in mover.fleet.nodes for u, each in n.listed.items() if each.group]
        found = filter(None, (mover.guests.group(*each) for each in (*placed, *listed)))
        rules = (x.as_server_group() for x, members in stored if members and x.kind == "stack_rule")
        by_id = {each.id: _as_enforced(each, mover) for each in (*found, *rules)}
        self.by_id = dict(sorted(by_id.items()))

    def __iter__(self) -> Iterator[Standing]:
        return map(self.standing, self.by_id)

    def unknown_policies(self, ids: Iterable[str]) -> list[str]:
        """Returns a sentence for each of these groups whose policy is not known."""
        return [
            f"The policy of group {id} is not known." for id in ids if not self.by_id[id].policy
        ]

    def standing(self, group_id: str) -> Standing:
        """Returns where the group's members are in the draft now, and whether it is broken."""
        group = self.by_id[group_id]
        divide = division("" if group.scope == "host" else group.scope or "")
        if group.policy.is_by_aggregate:
            divide = self._by_aggregate
        return Standing(group, divide(self._fleet), self._locator.members(group))


def _as_enforced(group: ServerGroup, mover: Mover) -> ServerGroup:
    """Gives a legacy group, which has no policy of its own, that of the filter enabled for it."""
    for step in mover.engine.filters if group.policy == Policy.LEGACY else ():
        if Policy.LEGACY in step.policies:
            is_apart = isinstance(step, ServerGroupAntiAffinityFilter)
            return replace(
                group, policy=Policy.ANTI_AFFINITY if is_apart else Policy.AFFINITY, scope="host"
            )
    return group
