"""A claim belongs to its attempts: the calls that were given that node for that instance.

A worker cannot tell a late call from a retry, so no attempt may take away what another one has
answered. They share the claim, and it fails only when the last of them has withdrawn.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from scheduler_worker.model.records import Claim, OwnedAllocation
from scheduler_worker.state.charges import is_report_older
from scheduler_worker.state.fleet.state import HostState

# A claim that lists no attempts is treated as having this one, which was answered and never fails.
_UNKNOWN = ("",)


class Allocated(NamedTuple):
    """What an attempt has allocated for one instance, in Placement's form."""

    allocation: dict[str, Any] | None
    # This is false if the caller named no instance, so that nothing was written to Placement.
    is_written: bool = True
    owned_allocation: OwnedAllocation | None = None


def is_same_claim(one: Claim, other: Claim) -> bool:
    """Whether two claims take the same room on the same node, with the same groups and slot."""
    return all(
        getattr(one, name) == getattr(other, name)
        for name in ("node_key", "usage", "group_ids", "slot_id")
    )


def ids_of(claim: Claim) -> tuple[str, ...]:
    """Returns ids for the claim's attempts. Any call that is given the claim later adds another."""
    return claim.attempts or (claim.id,)


def joined(claim: Claim, attempt_id: str, expires_at: float) -> Claim:
    """Returns the claim with one more attempt, and lasting at least until `expires_at`."""
    attempts = dict.fromkeys((*(claim.attempts or _UNKNOWN), attempt_id))
    return replace(claim, attempts=tuple(attempts), expires_at=max(claim.expires_at, expires_at))


def noted(claim: Claim, attempt_id: str, got: Allocated) -> Claim:
    """Returns one of an instance's claims as it is once the attempt has allocated in Placement.

    That write replaced all that the instance held, so no older claim owns an allocation any more.
    """
    if attempt_id not in claim.attempts:
        return replace(claim, owned_allocation=None)
    writers = {*claim.allocated_by, attempt_id} if got.is_written else ()
    allocated_by = tuple(each for each in claim.attempts if each in writers)
    return replace(
        claim,
        allocation=got.allocation,
        allocated_by=allocated_by,
        owned_allocation=got.owned_allocation,
    )


def is_undecided(claim: Claim) -> bool:
    """Whether an open claim may still fail in Placement, and so give its room back."""
    return bool(claim.attempts) and claim.allocation is None and claim.resources_seen_at is None


def without(claim: Claim, attempt_id: str) -> Claim | None:
    """Returns the claim once the attempt has withdrawn, or None if it had no other attempt."""
    if attempt_id not in claim.attempts or claim.is_confirmed:
        return claim
    others = tuple(each for each in claim.attempts if each != attempt_id)
    return replace(claim, attempts=others) if others else None


def report_predates_claim(claim: Claim, node: HostState) -> bool:
    """Whether our report of the node is older than the one on which the claim was decided."""
    return is_report_older(node, claim.report_timestamp, claim.created_at)
