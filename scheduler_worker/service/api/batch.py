"""`select_many`: independent requests in one call."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from oslo_messaging import Target

from scheduler_worker.bus.rpc import failures
from scheduler_worker.bus.wire import reply
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model import limits
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import InvalidRequest, NoValidHost, outcome_of
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.request import Request
from scheduler_worker.model.value import Value
from scheduler_worker.service.api.nova_api import Context, read_request

SelectMany = Callable[[list[Request]], list[Decision | Exception]]


class _Arguments(Value, frozen=True, forbid_unknown_fields=True):
    """Those of `select_destinations`, and the id to log in place of the call's."""

    spec_obj: Any = None
    instance_uuids: Any = None
    request_spec: Any = None
    filter_properties: Any = None
    return_objects: bool = False
    return_alternates: bool = False
    request_id: str | None = None


class BatchApi:
    target = Target(namespace="worker", version="1.1")

    def __init__(self, select_many: SelectMany, reader: RequestReader) -> None:
        self._select_many = select_many
        self._reader = reader

    def select_many(
        self, context: Context, requests: Any, brief: Any = False
    ) -> list[dict[str, Any]]:
        as_objects = (
            reply.brief_selections if parse(brief, bool, "brief") else reply.selection_objects
        )
        entries = parse(requests, list[Any], "requests")
        if len(entries) > limits.MAX_REQUESTS_PER_CALL:
            raise InvalidRequest(f"requests: more than {limits.MAX_REQUESTS_PER_CALL} in one call")
        read = [outcome_of(self._read, entry, context) for entry in entries]
        sound = [each[0] for each in read if not isinstance(each, Exception)]
        total = sum(len(request.instance_uuids) for request in sound)
        if total > limits.MAX_INSTANCES_PER_REQUEST:
            raise InvalidRequest(
                f"requests: more than {limits.MAX_INSTANCES_PER_REQUEST} instances in one call"
            )
        shared = [replace(x, share_of_reply=len(x.instance_uuids) / total) for x in sound]
        outcomes = iter(self._select_many(shared))
        return [
            _failure(each)
            if isinstance(each, Exception)
            else _result(next(outcomes), as_objects if each[1] else reply.destinations)
            for each in read
        ]

    def _read(self, entry: Any, context: Context) -> tuple[Request, bool]:
        """The request, and whether it asks for objects."""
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
        return request, given.return_objects


def _result(outcome: Decision | Exception, form: Callable[[Decision], Any]) -> dict[str, Any]:
    return {"selections": form(outcome)} if isinstance(outcome, Decision) else _failure(outcome)


def _failure(outcome: Exception) -> dict[str, Any]:
    failures.log("select_many", outcome)
    kind, public, _ = failures.for_the_wire(outcome)
    return {"error": kind.__name__, "reason": str(public).removeprefix(NoValidHost.PREFIX)}
