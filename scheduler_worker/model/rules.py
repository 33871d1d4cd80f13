"""The placement rules that an operator defines."""

from typing import Literal

from scheduler_worker.model.value import Name, Value

# The id of each placement rule's group starts with this, so no server group may be named so.
RULE_PREFIX = "rule:"


class NamedRule(Value, frozen=True, forbid_unknown_fields=True):
    """One entry of `[dynamic_aggregates] rules_file`."""

    name: Name
    type: Literal["affinity", "diversity", "quorum-diversity", "exclusivity"]
    level: Literal["host", "rack"]
    # This says what instances must share, besides the rule, to be one group.
    app_scope: Literal["lcp", "service", "vnf"] = "lcp"
    status: str = "enabled"
    # Only these projects may use the rule. If it is empty, all may.
    members: frozenset[str] = frozenset()
    description: str = ""

    def __post_init__(self) -> None:
        if "," in self.name or self.name != self.name.strip():
            raise ValueError("`name` has a comma or an outer space, so no request could name it")
