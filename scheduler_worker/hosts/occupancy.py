"""Where the members of a group are."""

from collections import Counter

from scheduler_worker.hosts.claims import ClaimBook
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.model.request import ServerGroup


def members_by_host(fleet: Fleet, claims: ClaimBook, group: ServerGroup) -> Counter[str]:
    """Counts reported members and claimed places, each instance once on a host."""
    places = {(claim.host, claim.instance_uuid) for claim in claims.of_group(group.id)}
    places.update((node.host, uuid) for uuid in group.members for node in fleet.holding(uuid))
    members = Counter(host for host, _ in places)
    # The caller may know of a host before we know who is on it.
    members.update(group.hosts - members.keys())
    return members
