"""The scope of a server group: hosts, or the values of a metadata key such as `rack`."""

from scheduler_worker.engine.filters.base import Check
from scheduler_worker.engine.filters.steering import JoinsGroups
from scheduler_worker.model.groups import Group
from scheduler_worker.model.policies import NOVAS_HARD_POLICIES, NOVAS_SOFT_POLICIES
from scheduler_worker.model.rules import RULE_PREFIX
from scheduler_worker.plugin import Mask, NoValidHost, Request, Search
from scheduler_worker.state.topology.occupancy import Locator


class GroupScopeCheck(Check, JoinsGroups):
    """Refuses a bad scope whatever the policy, and makes each pick a member of the group."""

    name = "group scope"
    looks_across_nodes = True

    def applies(self, request: Request) -> bool:
        return request.group is not None

    def mask(self, search: Search) -> Mask:
        assert search.request.group
        if search.request.group.id.startswith(RULE_PREFIX):
            raise NoValidHost(f"The name of a server group may not start with {RULE_PREFIX!r}.")
        scope_of(search)
        return search.candidates

    def groups(self, search: Search) -> list[Group]:
        group = search.request.group
        assert group
        return [Group(group.id, group.policy, scope_of(search), group.max_server_per_host)]


def scope_of(search: Search) -> str:
    """Returns the metadata key that the request's server group goes by, or "" for hosts.

    Raises NoValidHost if the request gives a scope that no host has, or that its group does not
    have.
    """
    return search.prepared(_resolve)


def _resolve(search: Search) -> str:
    group = search.request.group
    if group is None or group.policy not in NOVAS_HARD_POLICIES + NOVAS_SOFT_POLICIES:
        return ""
    in_force = Locator(search.cache).scope(group.id)
    if group.scope is None:
        return in_force or ""

    asked = "" if group.scope == "host" else group.scope
    if in_force is not None and asked != in_force:
        raise NoValidHost(
            f"Server group {group.id} has group_scope {in_force or 'host'!r}, not {group.scope!r}."
        )
    if asked and not search.fleet.has_scope(asked):
        raise NoValidHost(f"Unknown group_scope {asked!r}: no host has that metadata key.")
    return asked
