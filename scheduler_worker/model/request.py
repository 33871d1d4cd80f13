"""One call's request: a `Spec`, and all that belongs to that call alone. It is never stored."""

import dataclasses
from typing import Any, Self

from scheduler_worker.model.spec import Spec
from scheduler_worker.model.value import NodeKey, Value


@dataclasses.dataclass(init=False, unsafe_hash=True)
class Context:
    """A call's context as it was sent. It holds a token, so it prints and serialises as empty."""

    def __init__(self, sent: dict[str, Any]) -> None:
        self._sent = sent

    def reveal(self) -> dict[str, Any]:
        return getattr(self, "_sent", {})  # a decoded copy has none


class Offer(Value, frozen=True):
    """A slot that a request may take."""

    node: NodeKey
    # The groups that come with it, as in `Claim.groups`.
    places: dict[str, str]
    # Lower is a closer fit.
    rank: int
    # Of the free slot. None if an earlier call for the same instance has it.
    claim_id: str | None = None


class Held(Value, frozen=True):
    """What holds mean for a request, for the length of one decision."""

    # By instance, the places that it has had from a slot.
    places: dict[str, dict[str, str]] = {}
    offers: tuple[Offer, ...] = ()
    # The ids of the free slots' claims that do not count against the request.
    set_aside: tuple[str, ...] = ()
    # Instances may also go where there is no offer.
    is_optional: bool = False
    # Some free slots may need cells or devices that the host would give the instance.
    guards_hardware: bool = False


class Request(Spec, frozen=True, kw_only=True):
    """One or more identical instances, to be placed all or not at all."""

    instance_uuids: tuple[str, ...]
    is_rebuild: bool = False
    # The hosts and nodes on which earlier builds failed. A node of None means the whole host.
    tried: frozenset[tuple[str, str | None]] = frozenset()
    # Nova's count of the builds that it has tried, this one included.
    num_attempts: int = 1

    # Who asks, and for what kind of answer

    wants_alternates: bool = False
    wants_ranking: bool = False
    # This is less than 1 where other requests' answers go into the same message.
    share_of_reply: float = 1.0
    # The caller named no instances, so `instance_uuids` were made up.
    is_anonymous: bool = False
    # The caller is our own client, which unlike a conductor never deletes an allocation.
    is_from_client: bool = False
    request_id: str | None = None
    # Only plug-ins that were written for Nova may read this.
    context: Context | None = None

    # What the worker adds on the way to a decision

    is_prefiltered: bool = False
    # The nodes on which Placement has refused a claim, and the only node UUIDs that it offers.
    refused_nodes: frozenset[NodeKey] = frozenset()
    offered_nodes: frozenset[str] | None = None
    # Other providers than the node's own may serve it, so `demand` lacks the groups' traits.
    spans_providers: bool = False
    held: Held | None = None

    @classmethod
    def of(cls, spec: Spec, *instance_uuids: str) -> Self:
        """A request for these instances, each as the spec describes."""
        return cls(instance_uuids=instance_uuids, **_fields_of(spec))

    @property
    def spec(self) -> Spec:
        """The part that may be stored."""
        return Spec(**_fields_of(self))


def _fields_of(spec: Spec) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in Spec.__struct_fields__}
