"""The calls that operators and their tools make."""

import heapq
import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

import msgspec
from oslo_messaging import Target

from scheduler_worker.hosts.cache import HostCache
from scheduler_worker.hosts.state import HostState
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Request
from scheduler_worker.rpc.endpoints.nova_api import Context, read_request
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.wire.listing import plain, write_aggregate, write_report
from scheduler_worker.wire.objects import parse
from scheduler_worker.wire.request import RequestReader

T = TypeVar("T")

# A page is built under the cache's lock and sent as one message, so a larger limit is cut.
PAGE_SIZE = 1000
DETAILED_PAGE_SIZE = 200

_Limit = Annotated[int, msgspec.Meta(ge=1)]
_REQUEST_ARGUMENTS = ("spec_obj", "instance_uuids", "request_spec", "filter_properties")


class OperationsApi:
    """`describe` says what the process knows of itself; `recall` finds a refused request."""

    target = Target(namespace="worker", version="1.0")

    def __init__(
        self,
        scheduler: Scheduler,
        reader: RequestReader,
        inspector: Inspector,
        recall: Callable[[str], Request | None],
        describe: Callable[[], dict[str, Any]],
    ) -> None:
        self._scheduler = scheduler
        self._reader = reader
        self._inspector = inspector
        self._recall = recall
        self._describe = describe

    def status(self, context: Context) -> dict[str, Any]:
        self._inspector.catch_up()
        return self._describe() | self._scheduler.status()

    def release_claims(self, context: Context, instance_uuids: Any) -> int:
        return self._scheduler.release(parse(instance_uuids, list[str], "instance_uuids"))

    def explain(self, context: Context, host: Any = None, **arguments: Any) -> Any:
        return self._explain(self._request(context, arguments), host)

    def explain_refusal(self, context: Context, name: Any, host: Any = None) -> Any:
        """Explain anew a request that this worker refused lately. None if it knows of none."""
        request = self._recall(parse(name, str, "name"))
        return request and self._explain(request, host)

    def capacity(self, context: Context, **arguments: Any) -> Any:
        return plain(self._inspector.capacity(self._request(context, arguments)))

    def list_hosts(
        self, context: Context, marker: Any = None, limit: Any = None, detail: bool = False
    ) -> list[dict[str, Any]]:
        view, most = (_detail, DETAILED_PAGE_SIZE) if detail else (_summary, PAGE_SIZE)
        with self._inspector.current() as cache:
            now = self._scheduler.clock()
            page = _page(cache.fleet.nodes, _node_marker, marker, limit, most)
            return [view(node, cache, now) | {"marker": key} for key, node in page]

    def show_host(self, context: Context, host: Any) -> list[dict[str, Any]]:
        """One entry for each node of the host."""
        name = parse(host, str, "host")
        with self._inspector.current() as cache:
            nodes = sorted(cache.fleet.named(name), key=_node_marker)
            if not nodes:
                raise InvalidRequest(f"host: {name!r} has not reported to the scheduler")
            return [_detail(node, cache, self._scheduler.clock()) for node in nodes]

    def list_claims(
        self, context: Context, marker: Any = None, limit: Any = None
    ) -> list[dict[str, Any]]:
        """The claims that no report has confirmed."""
        with self._inspector.current() as cache:
            claims = [claim for claim in cache.claims if not claim.is_confirmed]
        page = _page(claims, _claim_marker, marker, limit, PAGE_SIZE)
        return [plain(claim) | {"marker": key} for key, claim in page]

    def list_aggregates(self, context: Context) -> list[dict[str, Any]]:
        with self._inspector.current() as cache:
            aggregates = sorted(cache.aggregates, key=lambda each: (each.name, each.id))
        return [write_aggregate(aggregate) for aggregate in aggregates]

    def _request(self, context: Context, arguments: dict[str, Any]) -> Request:
        """The arguments of `select_destinations`, less those that only shape its reply."""
        given = {name: arguments[name] for name in _REQUEST_ARGUMENTS if name in arguments}
        return read_request(self._reader, context, **given)

    def _explain(self, request: Request, host: Any) -> Any:
        return plain(self._inspector.explain(request, parse(host or "", str, "host")))


def _page(
    items: Iterable[T], marker_of: Callable[[T], str], marker: Any, limit: Any, most: int
) -> list[tuple[str, T]]:
    """Markers are sort keys, so paging goes on even if the marked item has gone."""
    after = parse(marker or "", str, "marker")
    size = most if limit is None else min(parse(limit, _Limit, "limit"), most)
    later = ((key, item) for item in items if (key := marker_of(item)) > after)
    return heapq.nsmallest(size, later, key=lambda pair: pair[0])


def _node_marker(node: HostState) -> str:
    return f"{node.host}\t{node.nodename}"


def _claim_marker(claim: Claim) -> str:
    return f"{claim.instance_uuid}\t{claim.id}"


def _summary(node: HostState, cache: HostCache, now: float) -> dict[str, Any]:
    """Used figures include claims, and limits include overcommit. A null limit is none."""
    state = "stale" if cache.is_stale(node, now) else "up" if node.report.enabled else "disabled"
    return {
        "host": node.host,
        "nodename": node.nodename,
        "state": state,
        "zones": sorted(node.zones),
        "report_age": round(now - node.reported_at, 1),
        "instances": node.num_instances,
        "resources": {
            name: {
                "used": stock.used,
                "limit": None if math.isinf(stock.usable) else stock.usable * stock.ratio,
            }
            for name, stock in node.stocks().items()
        },
    }


def _detail(node: HostState, cache: HostCache, now: float) -> dict[str, Any]:
    return _summary(node, cache, now) | {
        "aggregates": sorted(aggregate.name for aggregate in node.aggregates),
        "host_type": node.host_type,
        "host_type_record": plain(cache.pool.record_of(node.key)),
        "report": write_report(node.own_report),
        "claims": plain(cache.claims.on_node(node.key)),
    }
