"""Turns a request and its result into an entry of the history."""

import time
from typing import Any

from scheduler_worker.bus.wire.objects import fields
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import NoValidHost, SchedulerError
from scheduler_worker.model.history import DecisionOutcome, HistoryEntry
from scheduler_worker.model.refusal import Refusal
from scheduler_worker.model.request import Request
from scheduler_worker.service.redaction import Redactor
from scheduler_worker.service.scheduler import RefusedDecision

# Parts of a RequestSpec that are kept as they came, as a null one is not the same as none.
_VERBATIM = ("numa_topology", "pci_requests", "network_metadata", "requested_resources")


def entry_of(
    request: Request, result: Decision | Exception, is_shadow: bool, redactor: Redactor
) -> HistoryEntry:
    outcome: DecisionOutcome
    match result:
        case Decision():
            outcome, decision = "placed", result
        case RefusedDecision():
            outcome, decision = "refused", result.decision
        case NoValidHost():
            outcome, decision = "refused", Decision(refusal=result.refusal)
        case _:  # Only our own errors have a text that is known to hold no secret.
            text = (
                str(result) if isinstance(result, SchedulerError) else "the worker's log says why"
            )
            outcome, decision = (
                "failed",
                Decision(refusal=Refusal(remark=f"{type(result).__name__}: {text}")),
            )
    return HistoryEntry(
        decision.decided_at or time.time(),
        outcome,
        request.request_id,
        request.project_id,
        request.instance_uuids,
        tuple(first.host for first, *_ in decision.selections),
        None if decision.refusal is None else str(decision.refusal),
        decision.steps,
        decision.ranking,
        redactor.spec(_spec_of(request)),
        request.filter_names,
        is_shadow,
        decision.open_claims,
        decision.holds,
    )


def _spec_of(request: Request) -> dict[str, Any]:
    """A RequestSpec that reads back as the same request, in whichever form that one came."""
    sent, image, target = fields(request.nova_spec or {}), request.image, request.destination
    group, wanted = request.group, fields(sent.get("requested_destination")) or {}
    spec = {
        "flavor": request.flavor,
        "image": {"id": image.id, "disk_format": image.disk_format, "properties": image.properties},
        "project_id": request.project_id,
        "user_id": request.user_id,
        "availability_zone": request.availability_zone,
        "is_bfv": request.is_bfv,
        "scheduler_hints": request.hints,
        "metadata": request.metadata,
        "system_metadata": request.system_metadata,
        "ignore_hosts": request.ignore_hosts,
        "force_hosts": request.force_hosts,
        "force_nodes": request.force_nodes,
        "requested_networks": request.networks,
        "request_level_params": fields(sent.get("request_level_params")),
        "retry": (request.tried or request.num_attempts != 1)
        and {"num_attempts": request.num_attempts, "hosts": request.tried},
        "instance_group": group
        and {
            "uuid": group.id,
            "policy": group.policy,
            "members": group.members,
            "hosts": group.hosts,
            "nodes": group.nodes,
            "rules": {"max_server_per_host": group.max_server_per_host},
        },
        "requested_destination": wanted
        and {
            "host": target.host,
            "node": target.node,
            "cell": {"uuid": target.cell_uuid or ""},
            "allow_cross_cell_move": target.allow_cross_cell_move,
            "aggregates": wanted.get("aggregates"),
            "forbidden_aggregates": wanted.get("forbidden_aggregates"),
        },
    }
    verbatim = {name: fields(sent[name]) for name in _VERBATIM if name in sent}
    return {name: value for name, value in spec.items() if value} | verbatim
