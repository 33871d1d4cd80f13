"""One call's request: a `Spec`, and all that belongs to that call alone. It is never stored."""

import dataclasses
from typing import Any, Self

from scheduler_worker.model.groups import Group
from scheduler_worker.model.spec import Spec
from scheduler_worker.model.value import NodeKey, Value


@dataclasses.dataclass(init=False, unsafe_hash=True)
class Context:
    """A call's context as it was sent. It holds a token, so it prints and serialises as empty."""

    def __init__(self, sent: dict[str, Any]) -> None:
        self._sent = sent

    def reveal(self) -> dict[str, Any]:
        return getattr(self, "_sent", {})  # A copy that was decoded from JSON has no `_sent`.


class HoldLink(Value, frozen=True):
    """What ties an instance to a hold. It lasts as long as the instance, even if the hold ends."""

    hold_id: str
    # This is None for an instance that was unshelved while no slot was free.
    slot_id: str | None
    # These are the groups of the stack's rules that the instance is in.
    groups: tuple[Group, ...]


class Offer(Value, frozen=True):
    """A slot that a request may take."""

    node: NodeKey
    link: HoldLink
    # Offers of a lower rank are preferred, as less of the slot would go unused.
    rank: int


class HoldTerms(Value, frozen=True):
    """What holds mean for a request, for the length of one decision."""

    # This has the link of each instance that belongs to a hold already, by its UUID.
    links: dict[str, HoldLink] = {}
    offers: tuple[Offer, ...] = ()
    # The ids of the slots whose room counts as free for this request.
    set_aside: tuple[str, ...] = ()
    # If this is true, the request's instances may also go to nodes where no slot is offered.
    is_optional: bool = False
    # If this is true, free slots may need the NUMA cells or devices that a host
    # would give the instance.
    guards_hardware: bool = False


class SlotMove(Value, frozen=True):
    """What is known of a free slot that must move. The slot itself is out of the draft."""

    source: NodeKey
    # The reserve for failures had kept room for it here.
    fallback: NodeKey | None = None


class Request(Spec, frozen=True, kw_only=True):
    """One or more identical instances, to be placed all or not at all."""

    instance_uuids: tuple[str, ...]
    is_rebuild: bool = False
    # The hosts and nodes on which earlier builds failed. A node of None means the whole host.
    tried: frozenset[tuple[str, str | None]] = frozenset()
    # Nova's count of the builds that it has tried, this one included.
    num_attempts: int = 1

    # These fields say who asks, and for what kind of answer.

    wants_alternates: bool = False
    wants_ranking: bool = False
    # The answer may take this share of a message's size limit. It is less than 1 if other requests'
    # answers go into the same message.
    share_of_reply: float = 1.0
    # The caller named no instances, so `instance_uuids` were made up.
    is_anonymous: bool = False
    # The caller is our own client, which unlike a conductor never deletes an allocation.
    is_from_client: bool = False
    request_id: str | None = None
    # Only plug-ins that were written for Nova may read this.
    context: Context | None = None

    # The worker adds these fields on the way to a decision.

    is_prefiltered: bool = False
    # A maintenance run is under way, so the hosts that it has yet to empty are a last choice.
    is_during_maintenance: bool = False
    # Placement has refused a claim on these nodes. If `offered_nodes` is set, it has the UUIDs of
    # the only nodes that Placement offers.
    refused_nodes: frozenset[NodeKey] = frozenset()
    offered_nodes: frozenset[str] | None = None
    # If this is true, providers other than the node's own may serve the request, so `demand` leaves
    # out the traits of its request groups.
    spans_providers: bool = False
    # Some nodes take these of its resource classes from a shared pool, whose room must be checked.
    pooled_classes: tuple[str, ...] = ()
    hold_terms: HoldTerms | None = None
    slot_move: SlotMove | None = None

    @classmethod
    def of(cls, spec: Spec, *instance_uuids: str) -> Self:
        """A request for these instances, each as the spec describes."""
        return cls(instance_uuids=instance_uuids, **_fields_of(spec))

    @property
    def spec(self) -> Spec:
        """The part of the request that may be stored."""
        return Spec(**_fields_of(self))


def _fields_of(spec: Spec) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in Spec.__struct_fields__}
