"""The calls of a conductor and of an operator."""

import dataclasses
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from oslo_config import cfg

from scheduler_worker.client.bus import BusUser
from scheduler_worker.client.request import Request, as_list, to_arguments
from scheduler_worker.wire.objects import DATA

_TOPIC = cfg.StrOpt("topic", default="scheduler")
_PAGE_SIZE = 1000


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
        arguments = to_arguments(request)
        reply = self._call(
            "select_destinations",
            arguments | {"return_objects": True, "return_alternates": True},
            request.get("request_id"),
            namespace=None,
            version="4.5",
        )
        return [
            _selection(instance_uuid, *choices)
            for instance_uuid, choices in zip(arguments["instance_uuids"], reply, strict=True)
        ]

    def release(self, instance_uuids: str | Iterable[str]) -> int:
        """Give up the claims of instances that will not be built. Returns how many there were."""
        return int(self._call("release_claims", {"instance_uuids": as_list(instance_uuids)}))

    def explain(self, *, host: str | None = None, **request: Unpack[Request]) -> dict[str, Any]:
        """What `select` would do and why, with the fate of `host` if named. Claims nothing."""
        arguments = to_arguments(request) | ({"host": host} if host else {})
        return dict(self._call("explain", arguments, request.get("request_id")))

    def capacity(self, **request: Unpack[Request]) -> dict[str, Any]:
        """How many more such instances fit, under the key "instances". Claims nothing."""
        return dict(self._call("capacity", to_arguments(request), request.get("request_id")))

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
            {"request_id": request_id or f"req-{uuid.uuid4()}"},
            topic=self._topic,
            namespace=namespace,
            version=version,
            timeout=self._timeout,
        )

    def _fanout(self, method: str, arguments: dict[str, Any]) -> None:
        self._bus.fanout(method, arguments, topic=self._topic, version="4.1")

    def _all_pages(self, method: str, **arguments: Any) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        marker = None
        while page := self._call(method, {"marker": marker, "limit": _PAGE_SIZE, **arguments}):
            for item in page:
                marker = item.pop("marker")
                items.append(item)
        return items


def _identity(name: str, id: str | int | None, uuid: str | None) -> dict[str, Any]:
    keys = {"name": name, "id": id, "uuid": uuid}
    return {key: value for key, value in keys.items() if value is not None}


def _selection(instance_uuid: str, best: dict[str, Any], *others: dict[str, Any]) -> Selection:
    fields = best[DATA]
    return Selection(
        instance_uuid=instance_uuid,
        host=fields["service_host"],
        node=fields["nodename"],
        availability_zone=fields.get("availability_zone"),
        node_uuid=fields.get("compute_node_uuid"),
        cell_uuid=fields.get("cell_uuid"),
        alternates=tuple(_selection(instance_uuid, other) for other in others),
    )
