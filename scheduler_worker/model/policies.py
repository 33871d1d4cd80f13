"""The policies that a group of instances can have."""

import enum
from typing import Self


class Policy(enum.StrEnum):
    """A group's policy. Each is also a string, which is how callers and plug-ins know it."""

    AFFINITY = "affinity"
    ANTI_AFFINITY = "anti-affinity"
    SOFT_AFFINITY = "soft-affinity"
    SOFT_ANTI_AFFINITY = "soft-anti-affinity"
    # The same four, with host aggregates in place of hosts.
    AGGREGATE_AFFINITY = "aggregate-affinity"
    AGGREGATE_ANTI_AFFINITY = "aggregate-anti-affinity"
    AGGREGATE_SOFT_AFFINITY = "aggregate-soft-affinity"
    AGGREGATE_SOFT_ANTI_AFFINITY = "aggregate-soft-anti-affinity"
    # A group from before Nova had policies. The filter that is enabled decides what it means.
    LEGACY = "legacy"
    # Besides affinity, these are the types that an operator's placement rule can have.
    DIVERSITY = "diversity"
    QUORUM_DIVERSITY = "quorum-diversity"
    EXCLUSIVITY = "exclusivity"
    # The group's members are known, but nothing has said what its policy is.
    UNKNOWN = ""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        """A site's own plug-in may enforce a policy of any name, so every name is a policy."""
        if not isinstance(value, str):
            return None
        policy = str.__new__(cls, value)
        policy._name_ = policy._value_ = value
        return policy

    @property
    def is_hard(self) -> bool:
        """Whether this is a server group policy that refuses a request sooner than be broken."""
        return self in _HARD

    @property
    def is_soft(self) -> bool:
        """Whether this is a server group policy that is only a preference, which weighers apply."""
        return self in _SOFT

    @property
    def keeps_apart(self) -> bool:
        return self in _APART

    @property
    def is_by_aggregate(self) -> bool:
        return self in _BY_AGGREGATE


# The hard and soft policies that an unmodified Nova has. Only these take a scope, such as `rack`.
NOVAS_HARD_POLICIES = (Policy.AFFINITY, Policy.ANTI_AFFINITY)
NOVAS_SOFT_POLICIES = (Policy.SOFT_AFFINITY, Policy.SOFT_ANTI_AFFINITY)

_HARD = {*NOVAS_HARD_POLICIES, Policy.AGGREGATE_AFFINITY, Policy.AGGREGATE_ANTI_AFFINITY}
_SOFT = {*NOVAS_SOFT_POLICIES, Policy.AGGREGATE_SOFT_AFFINITY, Policy.AGGREGATE_SOFT_ANTI_AFFINITY}
_APART = {
    Policy.ANTI_AFFINITY,
    Policy.SOFT_ANTI_AFFINITY,
    Policy.AGGREGATE_ANTI_AFFINITY,
    Policy.AGGREGATE_SOFT_ANTI_AFFINITY,
    Policy.DIVERSITY,
    Policy.QUORUM_DIVERSITY,
}
_BY_AGGREGATE = {
    Policy.AGGREGATE_AFFINITY,
    Policy.AGGREGATE_ANTI_AFFINITY,
    Policy.AGGREGATE_SOFT_AFFINITY,
    Policy.AGGREGATE_SOFT_ANTI_AFFINITY,
}
