"""`select_many`: independent requests in one call."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace
from oslo_messaging import Target

from scheduler_worker.bus.rpc import failures
from scheduler_worker.bus.wire import reply
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model import limits
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import InvalidRequest, NoValidHost, outcome_of
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.priority import in_slices
from scheduler_worker.model.request import Request
from scheduler_worker.model.value import Value
from scheduler_worker.service.api.nova_api import Context, read_request
from scheduler_worker.service.select import Selector


class _Arguments(Value, frozen=True, forbid_unknown_fields=True):
    """The arguments of `select_destinations`, and an id to log in place of the call's."""

    spec_obj: Any = None
    instance_uuids: Any = None
    request_spec: Any = None
    filter_properties: Any = None
    return_objects: bool = False
    return_alternates: bool = False
    request_id: str | None = None


class _Entry(NamedTuple):
    request: Request
    # Puts a decision into the form that the request asks for.
    write: Callable[[Decision], Any]


class BatchApi:
    target = Target(namespace="worker", version="1.1")

    def __init__(self, selector: Selector, reader: RequestReader) -> None:
        self._selector = selector
        self._reader = reader

    def select_many(
        self, context: Context, requests: Any, brief: Any = False
    ) -> list[dict[str, Any]]:
        is_brief = parse(brief, bool, "brief")
        entries = parse(requests, list[Any], "requests")
        if len(entries) > limits.MAX_REQUESTS_PER_CALL:
            raise InvalidRequest(f"requests: more than {limits.MAX_REQUESTS_PER_CALL} in one call")
        reading = (outcome_of(self._read, entry, context, is_brief) for entry in entries)
        read = [each for taken in in_slices(reading) for each in taken]
        valid = {at: each for at, each in enumerate(read) if isinstance(each, _Entry)}
        total = sum(len(each.request.instance_uuids) for each in valid.values())
        if total > limits.MAX_INSTANCES_PER_REQUEST:
            raise InvalidRequest(
                f"requests: more than {limits.MAX_INSTANCES_PER_REQUEST} instances in one call"
            )

        sharing = [
            replace(each.request, share_of_reply=len(each.request.instance_uuids) / total)
            for each in valid.values()
        ]
        outcomes = dict(zip(valid, self._selector.select_many(sharing), strict=True))
        errors = {
            at: x for at, x in (*enumerate(read), *outcomes.items()) if isinstance(x, Exception)
        }
        placed = {at: x for at, x in outcomes.items() if isinstance(x, Decision)}

        results = {at: _failure(error) for at, error in errors.items()}
        room_left = 1 - reply.size_in_message(list(results.values())) / limits.MAX_REPLY_BYTES
        results |= {at: {"selections": valid[at].write(x)} for at, x in placed.items()}
        if not reply.fits_a_message(list(results.values())):
            # Alternates must go. The requests that were placed share all the room that is left,
            # which is never less than their first choices were promised.
            instances = sum(len(decision.selections) for decision in placed.values())
            for at, decision in placed.items():
                share = len(decision.selections) * max(room_left / instances, 1 / total)
                trimmed = reply.within_message_limit(decision, share)
                results[at] = {"selections": valid[at].write(trimmed)}
        return [results[at] for at in range(len(entries))]

    def _read(self, entry: Any, context: Context, is_brief: bool) -> _Entry:
        given = parse(entry, _Arguments, "request")
        request = read_request(
            self._reader,
            context | {"request_id": given.request_id} if given.request_id else context,
            given.spec_obj,
            given.instance_uuids,
            given.request_spec,
            given.filter_properties,
            wants_alternates=given.return_objects and given.return_alternates,
        )
        if not given.return_objects:
            return _Entry(request, reply.destinations)
        return _Entry(request, reply.brief_selections if is_brief else reply.selection_objects)


def _failure(error: Exception) -> dict[str, Any]:
    failures.log("select_many", error)
    kind, public, _ = failures.for_the_wire(error)
    reason = error.reason if isinstance(error, NoValidHost) else str(public)
    return {"error": kind.__name__, "reason": reason}
