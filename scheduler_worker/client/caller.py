"""The calls of a conductor and of an operator."""

import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Unpack

from oslo_config import cfg

from scheduler_worker.bus.wire.keywords import as_list
from scheduler_worker.bus.wire.objects import DATA, seconds
from scheduler_worker.bus.wire.plain_json import size_as_json
from scheduler_worker.client.bus import BusUser
from scheduler_worker.client.request import Request, to_arguments
from scheduler_worker.model.errors import InvalidRequest, outcome_of
from scheduler_worker.model.parsing import parse

_TOPIC = cfg.StrOpt("topic", default="scheduler")
_PAGE_SIZE = 1000
_WITH_ALTERNATES = {"return_objects": True, "return_alternates": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    """Where one instance should go."""

    instance_uuid: str
    host: str
    node: str
    availability_zone: str | None = None
    node_uuid: str | None = None
    cell_uuid: str | None = None
    # Where to try next if the host fails, best first. Nothing is claimed there.
    alternates: tuple["Selection", ...] = ()


class Client(BusUser):
    """Calls the workers of one topic. Threads may share it.

    `transport` is a transport URL, or a ConfigOpts that has one. A call that has no answer
    after `timeout` seconds (by default `rpc_response_timeout`) raises SchedulerUnavailable.
    """

    def __init__(
        self,
        transport: str | cfg.ConfigOpts,
        *,
        topic: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(transport)
        self._topic = topic or self._bus.setting("scheduler", _TOPIC)
        self._timeout = timeout

    def select(self, **request: Unpack[Request]) -> list[Selection]:
        """Choose and claim a node for each instance, or raise NoValidHost and claim nothing."""
        arguments = to_arguments(request) | _WITH_ALTERNATES
        reply = self._call(
            "select_destinations",
            arguments,
            request.get("request_id"),
            namespace=None,
            version="4.5",
        )
        return _selections(arguments, [list(map(_brief, choices)) for choices in reply])

    def select_many(self, requests: Iterable[Request]) -> list[dict[str, Any]]:
        """Decide independent requests in order, in one call. Each has the keywords of `select`.

        For each, "selections" has what `select` would return, or "error" and "reason" the name
        and text of what it would raise.
        """
        if isinstance(requests, Mapping):
            raise TypeError("requests must be a list of dicts, not one dict")
        prepared = [outcome_of(_one_of_many, request) for request in requests]
        sound = [each for each in prepared if not isinstance(each, Exception)]
        answers = iter(self._call("select_many", {"requests": sound, "brief": True}, version="1.1"))

        def result(sent: dict[str, Any] | Exception) -> dict[str, Any]:
            if isinstance(sent, Exception):
                return {"error": InvalidRequest.__name__, "reason": str(sent)}
            if "error" in (answer := next(answers)):
                return dict(answer)
            return {"selections": _selections(sent, answer["selections"])}

        return list(map(result, prepared))

    def release(self, instance_uuids: str | Iterable[str]) -> int:
        """Give up the claims of instances that will not be built. Returns how many there were."""
        arguments = {"instance_uuids": as_list(instance_uuids)}
        # A release that times out may still arrive, after the caller has selected again. So it
        # names the calls whose claims it means, and cannot end a later one's.
        if not (attempts := self._call("list_attempts", arguments, version="1.8")):
            return 0
        return int(self._call("release_claims", arguments | {"attempts": attempts}, version="1.8"))

    def forget(self, instance_uuids: str | Iterable[str]) -> dict[str, str]:
        """Say that these instances no longer exist, where their hosts never will.

        Returns, for each: "forgotten", "unknown", or "running" if a host still reports it.
        """
        arguments = {"instance_uuids": as_list(instance_uuids)}
        return dict(self._call("forget_instances", arguments, version="1.3"))

    def renew(self, instance_uuids: str | Iterable[str]) -> list[str]:
        """Keep the claims of slow builds for another `[ledger] claim_ttl`.

        Returns the instances that still have their room. Select again for any other.
        """
        arguments = {"instance_uuids": as_list(instance_uuids)}
        return list(self._call("renew_claims", arguments, version="1.2"))

    def explain(self, *, host: str | None = None, **request: Unpack[Request]) -> dict[str, Any]:
        """What `select` would do and why, with the fate of `host` if named. Claims nothing."""
        arguments = to_arguments(request) | ({"host": host} if host else {})
        return dict(self._call("explain", arguments, request.get("request_id")))

    def capacity(self, **request: Unpack[Request]) -> dict[str, Any]:
        """How many more such instances fit, under the key "instances". Claims nothing."""
        return dict(self._call("capacity", to_arguments(request), request.get("request_id")))

    def why(self, id: str) -> dict[str, Any]:
        """Under "decisions", those on an instance UUID or a request id, oldest first."""
        return dict(self._call("why", {"id": id}, version="1.1"))

    def create_hold(
        self,
        name: str,
        *,
        stack: Mapping[str, Any] | None = None,
        until: datetime | None = None,
        open: bool = False,
        dry_run: bool = False,
        **request: Unpack[Request],
    ) -> dict[str, Any]:
        """Keep room for `count` instances of the request, or raise NoValidHost and keep none.

        In place of a request, a `stack` has "members", each a request with a "name", and "rules".
        With `project_id` only that project may use the hold, and with `open` it needs no hint to.
        A naive `until` is in UTC.
        """
        if until and not isinstance(until, datetime):
            raise TypeError("until must be a datetime")
        if stack is None:
            stack = {"members": [{"name": name, **request}]}
        elif request.keys() - {"project_id", "request_id"} or stack.keys() - {"members", "rules"}:
            raise InvalidRequest("A stack has only members and rules, and stands for the request.")
        arguments = {
            "name": name,
            "members": list(map(_member, stack.get("members", ()))),
            "rules": stack.get("rules"),
            "project_id": request.get("project_id"),
            "until": until and seconds(until),
            "open": open,
            "dry_run": dry_run,
        }
        return dict(self._call("create_hold", arguments, request.get("request_id"), version="1.1"))

    def set_hold(
        self, name: str, *, until: datetime | None = None, count: int | None = None
    ) -> dict[str, Any]:
        """Change a hold's end, or a plain hold's number of slots: wholly or not at all.

        Raises NoValidHost if the new slots do not fit. A naive `until` is in UTC.
        """
        if until and not isinstance(until, datetime):
            raise TypeError("until must be a datetime")
        arguments = {"name": name, "until": until and seconds(until), "count": count}
        return dict(self._call("set_hold", arguments, version="1.3"))

    def list_holds(self) -> list[dict[str, Any]]:
        return list(self._paged("list_holds", {}, "1.1"))

    def show_hold(self, name: str) -> dict[str, Any]:
        return dict(self._call("show_hold", {"name": name}, version="1.1"))

    def delete_hold(self, name: str) -> None:
        """Its instances stay."""
        self._call("delete_hold", {"name": name}, version="1.1")

    def status(self) -> dict[str, Any]:
        return dict(self._call("status", {}))

    def list_hosts(self) -> list[dict[str, Any]]:
        return self._all_pages("list_hosts")

    def show_host(self, host: str) -> list[dict[str, Any]]:
        """One entry for each of the host's nodes."""
        return list(self._call("show_host", {"host": host}))

    def list_claims(self) -> list[dict[str, Any]]:
        return self._all_pages("list_claims")

    def list_aggregates(self) -> list[dict[str, Any]]:
        return list(self._call("list_aggregates", {}))

    def set_aggregate(
        self,
        name: str,
        *,
        hosts: Iterable[str] = (),
        metadata: Mapping[str, str] | None = None,
        id: str | int | None = None,
        uuid: str | None = None,
    ) -> None:
        """Create or replace an aggregate, known by its `id`, else its `uuid`, else its name."""
        aggregate = _identity(name, id, uuid)
        aggregate |= {"hosts": as_list(hosts), "metadata": dict(metadata or {})}
        self._fanout("update_aggregates", {"aggregates": [aggregate]})

    def delete_aggregate(
        self, name: str, *, id: str | int | None = None, uuid: str | None = None
    ) -> None:
        self._fanout("delete_aggregate", {"aggregate": _identity(name, id, uuid)})

    def _call(
        self,
        method: str,
        arguments: dict[str, Any],
        request_id: str | None = None,
        namespace: str | None = "worker",
        version: str = "1.0",
    ) -> Any:
        return self._bus.call(
            method,
            arguments,
            {"request_id": request_id or f"req-{uuid.uuid4()}", "scheduler_worker_client": True},
            topic=self._topic,
            namespace=namespace,
            version=version,
            timeout=self._timeout,
        )

    def _fanout(self, method: str, arguments: dict[str, Any]) -> None:
        self._bus.fanout(method, arguments, topic=self._topic, version="4.1")

    def _all_pages(self, method: str, **arguments: Any) -> list[dict[str, Any]]:
        return list(self._paged(method, arguments))

    def _paged(
        self, method: str, arguments: dict[str, Any], version: str = "1.0"
    ) -> Iterator[dict[str, Any]]:
        arguments = {"marker": None, "limit": _PAGE_SIZE} | arguments
        while page := self._call(method, arguments, version=version):
            for item in page:
                arguments["marker"] = item.pop("marker")
                yield item


def _member(given: object) -> dict[str, Any]:
    request: Any = parse(given, dict[str, Any], "members")
    name = request.pop("name", None)
    try:
        spec, uuids = to_arguments(request).values()
    except TypeError as fault:
        raise InvalidRequest(f"member {name!r}: {fault}") from None
    return {"name": name, "count": len(uuids), "spec_obj": spec}


def _one_of_many(request: Request) -> dict[str, Any]:
    arguments = to_arguments(request) | _WITH_ALTERNATES | {"request_id": request.get("request_id")}
    size_as_json(arguments, "request")  # or the library would fail on the whole call
    return arguments


def _selections(arguments: dict[str, Any], reply: list[Any]) -> list[Selection]:
    by_instance = zip(arguments["instance_uuids"], reply, strict=True)
    return [_selection(instance_uuid, *choices) for instance_uuid, choices in by_instance]


def _identity(name: str, id: str | int | None, uuid: str | None) -> dict[str, Any]:
    keys = {"name": name, "id": id, "uuid": uuid}
    return {key: value for key, value in keys.items() if value is not None}


def _brief(selection_object: dict[str, Any]) -> list[Any]:
    names = "service_host", "nodename", "availability_zone", "compute_node_uuid", "cell_uuid"
    return list(map(selection_object[DATA].get, names))


def _selection(instance_uuid: str, best: list[Any], *others: list[Any]) -> Selection:
    host, node, zone, node_uuid, cell_uuid = best
    return Selection(
        instance_uuid=instance_uuid,
        host=host,
        node=node,
        availability_zone=zone,
        node_uuid=node_uuid,
        cell_uuid=cell_uuid,
        alternates=tuple([_selection(instance_uuid, other) for other in others]),
    )
