"""The placement rules that an operator defines."""

from typing import Literal

from scheduler_worker.model.value import Name, Value

# The id of each placement rule's group starts with this, so no server group may be named so.
RULE_PREFIX = "rule:"


class NamedRule(Value, frozen=True, forbid_unknown_fields=True):
    name: Name
    type: Literal["affinity", "diversity", "quorum-diversity", "exclusivity"]
    level: Literal["host", "rack"]
    # What instances must share, besides the rule, to be one group.
    app_scope: Literal["lcp", "service", "vnf"] = "lcp"
    status: str = "enabled"
    # The projects that may use it. Empty for all.
    members: frozenset[str] = frozenset()
    description: str = ""

    def __post_init__(self) -> None:
        if "," in self.name or self.name != self.name.strip():
            raise ValueError("`name` has a comma or an outer space, so no request could name it")
