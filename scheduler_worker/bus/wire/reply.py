"""Converts a decision to the reply that each kind of caller expects."""

import json
import uuid
from typing import Any

import msgspec

from scheduler_worker.bus.wire.hardware import numa_limits_primitive
from scheduler_worker.bus.wire.objects import versioned
from scheduler_worker.model.decision import Decision, Limits, Selection
from scheduler_worker.model.errors import InvalidRequest, NoValidHost
from scheduler_worker.model.limits import MAX_REPLY_BYTES
from scheduler_worker.model.refusal import Refusal

PLACEMENT_VERSION = "1.36"
# Nova stores only this much of the message of an instance's fault.
_FAULT_BYTES = 255

# Nova's Selection must have both UUIDs, so hosts that report none get stable, made-up ones.
_NAMESPACE = uuid.UUID("6f1c3b0e-52a4-4d0b-9a57-3f6f2f1f8c11")
_ONLY_CELL = str(uuid.uuid5(_NAMESPACE, "cell"))


def size_in_message(value: Any) -> int:
    """Returns the bytes that the value takes on the bus, where oslo.messaging encodes it twice."""
    return len(json.dumps(json.dumps(value)))


def _size_at_most(value: Any) -> int:
    """Returns an upper bound of `size_in_message`, far more quickly."""
    compact = msgspec.json.encode(value)
    # On the bus, spaces and backslashes are added. What is not printable ASCII grows the most, as
    # it is spelt out like \\u007f.
    is_printable = compact.isascii() and b"\x7f" not in compact
    return (3 if is_printable else 8) * len(compact)


def fits_a_message(reply: Any) -> bool:
    is_small = _size_at_most(reply) <= MAX_REPLY_BYTES
    return is_small or size_in_message(reply) <= MAX_REPLY_BYTES


def within_message_limit(decision: Decision, share: float = 1.0) -> Decision:
    """Drops the last alternates of each instance until the reply fits in a message.

    `share` is the fraction of the message that this reply may take. Raises InvalidRequest if the
    reply is too large even with no alternates.
    """
    count, room = sum(map(len, decision.selections)), share * MAX_REPLY_BYTES
    # Nova's wrapping adds far less than 2,000 bytes to a selection,
    # so most replies need no exact count.
    if 2000 * count + 8 * len(msgspec.json.encode(decision.selections)) <= room:
        return decision
    objects = selection_objects(decision)
    distinct = {id(each): each for choices in objects for each in choices}
    size_of = {key: size_in_message(each) + len("[], ") for key, each in distinct.items()}
    for rank in range(max(map(len, objects))):
        room -= sum(size_of[id(choices[rank])] for choices in objects if rank < len(choices))
        if room < 0 and rank:
            kept = tuple(choices[:rank] for choices in decision.selections)
            return msgspec.structs.replace(decision, selections=kept)
        if room < 0:
            raise InvalidRequest(
                f"The reply would be over the limit of {MAX_REPLY_BYTES} bytes: ask for fewer "
                "instances at a time."
            )
    return decision


def within_novas_fault(refusal: Refusal) -> str:
    """Words a refusal briefly enough for an instance's fault, which Nova would cut in mid-word.

    The counts are dropped first, then the preamble. The cause is shortened only as a last resort.
    """
    room = _FAULT_BYTES - len(NoValidHost.PREFIX)
    cause = refusal.in_words(with_preamble=False, with_counts=False)
    for text in str(refusal), refusal.in_words(with_counts=False), cause:
        if len(text.encode(errors="replace")) <= room:
            return text
    start = cause.encode(errors="replace")[: room - len(" ...")].decode(errors="ignore")
    return f"{start.rsplit(' ', 1)[0]} ..."


def selection_objects(decision: Decision) -> list[list[dict[str, Any]]]:
    """Returns the reply of RPC version 4.5: a list of Selection objects for each instance."""
    # The instances of a request share their alternates, so each is converted only once.
    built: dict[int, dict[str, Any]] = {}
    for selections in decision.selections:
        for selection in selections:
            if id(selection) not in built:
                built[id(selection)] = _selection_object(selection)
    return [[built[id(each)] for each in selections] for selections in decision.selections]


def destinations(decision: Decision) -> list[dict[str, Any]]:
    """Returns the reply of RPC versions before 4.5: one plain dict for each instance."""
    return [
        {
            "host": first.host,
            "nodename": first.node,
            "limits": {
                name: limit for name, limit in _limits(first.limits).items() if limit is not None
            },
        }
        for first, *_ in decision.selections
    ]


def brief_selections(decision: Decision) -> list[list[tuple[str, ...]]]:
    """Returns only what our own client reads of Selection objects, in a sixth of their size."""
    return [
        [
            (x.host, x.node, x.availability_zone, _node_uuid(x), x.cell_uuid or _ONLY_CELL)
            for x in selections
        ]
        for selections in decision.selections
    ]


def allocation_request(selection: Selection) -> dict[str, Any] | None:
    """Returns the selection as Placement's allocation request, or None if it claims nothing."""
    if selection.allocation_request is not None or selection.resources is None:
        return selection.allocation_request
    provider = _node_uuid(selection)
    return {
        "allocations": {provider: {"resources": selection.resources}},
        "mappings": {"": [provider]},
    }


def _selection_object(selection: Selection) -> dict[str, Any]:
    candidate = allocation_request(selection)
    limits = {
        name: int(limit) if isinstance(limit, float) else limit
        for name, limit in _limits(selection.limits).items()
    }
    return versioned(
        "Selection",
        "1.1",
        compute_node_uuid=_node_uuid(selection),
        service_host=selection.host,
        nodename=selection.node,
        cell_uuid=selection.cell_uuid or _ONLY_CELL,
        limits=versioned("SchedulerLimits", "1.0", **limits),
        allocation_request=msgspec.json.encode(candidate).decode(),
        allocation_request_version=PLACEMENT_VERSION if candidate else None,
        availability_zone=selection.availability_zone,
    )


def _node_uuid(selection: Selection) -> str:
    return selection.node_uuid or str(uuid.uuid5(_NAMESPACE, repr(selection.node_key)))


def _limits(limits: Limits) -> dict[str, Any]:
    numa = limits.numa_topology
    return {
        "numa_topology": numa_limits_primitive(numa) if numa else None,
        "vcpu": limits.vcpu,
        "disk_gb": limits.disk_gb,
        "memory_mb": limits.memory_mb,
    }
