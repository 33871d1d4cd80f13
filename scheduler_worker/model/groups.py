"""Groups of instances under a policy. These are stored, so add fields only with defaults."""

from typing import Literal

from scheduler_worker.model.policies import Policy
from scheduler_worker.model.spec import ServerGroup
from scheduler_worker.model.value import NodeKey, Value

# A group is a caller's server group, a rule between a stack's members, or an operator's rule.
GroupKind = Literal["server_group", "stack_rule", "placement_rule"]


class Group(Value, frozen=True, omit_defaults=True):
    """A group's policy. It is stored for as long as a claim, a membership or a hold names it.

    The members name the group, and not the other way round, so that a boot writes as little for a
    group of ten thousand as for a group of two.
    """

    id: str
    policy: Policy
    # The metadata key whose values are the group's domains, such as "rack". Empty for hosts.
    scope: str = ""
    # How many members one domain may hold, under anti-affinity.
    limit: int = 1
    kind: GroupKind = "server_group"
    # For a placement rule, the scheduler hints with which a request joins this group.
    hints: dict[str, str] = {}

    def as_server_group(self) -> ServerGroup:
        """Returns the group as a `ServerGroup`, the form that `engine/filters/rules.py` takes."""
        return ServerGroup(self.id, self.policy, max_server_per_host=self.limit, scope=self.scope)


class Membership(Value, frozen=True, omit_defaults=True):
    """The groups and the hold that a running instance belongs to, once its claim has ended.

    It ends when the node says that the instance has gone. A node's silence never ends it.
    """

    # The UUID of the instance.
    id: str
    # Where the instance was last known to run.
    host: str
    node: str
    group_ids: tuple[str, ...] = ()
    # These three fields have the same meaning as in a `Claim`.
    labels: dict[str, str] = {}
    hold_id: str | None = None
    slot_id: str | None = None

    @property
    def instance_uuid(self) -> str:
        return self.id

    @property
    def node_key(self) -> NodeKey:
        return self.host, self.node
