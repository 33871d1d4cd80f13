"""The placement rules that an operator defines."""

from typing import Annotated, Literal

import msgspec

from scheduler_worker.model.value import Value

# Starts the id of every group that a rule makes, and of no server group.
RULE_PREFIX = "rule:"

# Requests list rules with commas between them.
_RuleName = Annotated[str, msgspec.Meta(max_length=255, pattern=r"^[^,\s]([^,]*[^,\s])?$")]


class NamedRule(Value, frozen=True, forbid_unknown_fields=True):
    name: _RuleName
    type: Literal["affinity", "diversity", "quorum-diversity", "exclusivity"]
    level: Literal["host", "rack"]
    # What instances must share, besides the rule, to be one group.
    app_scope: Literal["lcp", "service", "vnf"] = "lcp"
    status: str = "enabled"
    # The projects that may use it. Empty for all.
    members: frozenset[str] = frozenset()
    description: str = ""
