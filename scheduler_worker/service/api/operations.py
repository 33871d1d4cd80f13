"""The calls that operators and their tools make."""

import heapq
import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

import msgspec
from oslo_messaging import Target

from scheduler_worker.bus.wire.fanouts import read_aggregate
from scheduler_worker.bus.wire.listing import plain, write_aggregate, write_report
from scheduler_worker.bus.wire.reply import fits_a_message
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Request
from scheduler_worker.service.api.nova_api import Context, request_in
from scheduler_worker.service.history.recorder import History
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.redactor import redactor_of
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.storage.history.archive import Query

T = TypeVar("T")

# Decisions wait while a page is built, and it is sent as one message, so a larger limit is cut.
PAGE_SIZE = 1000
DETAILED_PAGE_SIZE = 200

_Limit = Annotated[int, msgspec.Meta(ge=1)]


class OperationsApi:
    """`describe` says what the process knows of itself; `recall` finds a refused request."""

    target = Target(namespace="worker", version="1.2")

    def __init__(
        self,
        scheduler: Scheduler,
        reader: RequestReader,
        inspector: Inspector,
        recall: Callable[[str], Request | None],
        describe: Callable[[], dict[str, Any]],
        history: History,
    ) -> None:
        self._scheduler = scheduler
        self._reader = reader
        self._inspector = inspector
        self._recall = recall
        self._describe = describe
        self._history = history

    def status(self, context: Context) -> dict[str, Any]:
        behind_nova = {"has_bridge": self._scheduler.bridges.are_expected}
        return self._describe() | self._scheduler.status() | behind_nova

    def release_claims(self, context: Context, instance_uuids: Any) -> int:
        released = self._scheduler.release(parse(instance_uuids, list[str], "instance_uuids"))
        if released:
            self._scheduler.ledger.flush()
        return len(released)

    def explain(self, context: Context, host: Any = None, **arguments: Any) -> Any:
        return self._explain(self._request(context, arguments), host)

    def explain_refusal(self, context: Context, name: Any, host: Any = None) -> Any:
        """Explain anew a request that was refused. None if none is known."""
        name = parse(name, str, "name")
        request = self._recall(name) or self._history.refused_request(name, self._reader)
        return request and self._explain(request, host)

    def why(self, context: Context, id: Any) -> dict[str, Any]:
        """The decisions on an instance or a request, oldest first."""
        newest_first = self._history.about(parse(id, str, "id"))
        return {"decisions": within_message_limit(newest_first)[::-1]}

    def list_decisions(self, context: Context, **query: Any) -> list[dict[str, Any]]:
        return within_message_limit(self._history.page(parse(query, Query, "")))

    def capacity(self, context: Context, **arguments: Any) -> Any:
        return plain(self._inspector.capacity(self._request(context, arguments)))

    def list_hosts(
        self, context: Context, marker: Any = None, limit: Any = None, detail: bool = False
    ) -> list[dict[str, Any]]:
        view, most = (_detail, DETAILED_PAGE_SIZE) if detail else (_summary, PAGE_SIZE)

        def list_page(cache: HostCache, now: float) -> list[dict[str, Any]]:
            page = page_of(cache.fleet.nodes, _node_marker, marker, limit, most)
            return [view(node, cache, now) | {"marker": key} for key, node in page]

        nodes = self._inspector.look(list_page)
        return within_message_limit(self._redacted(nodes) if detail else nodes)

    def show_host(self, context: Context, host: Any) -> list[dict[str, Any]]:
        """One entry for each node of the host."""
        name = parse(host, str, "host")
        nodes = self._inspector.look(
            lambda cache, now: [
                _detail(node, cache, now)
                for node in sorted(cache.fleet.named(name), key=_node_marker)
            ]
        )
        if not nodes:
            raise InvalidRequest(f"host: {name!r} has not reported to the scheduler")
        return self._redacted(nodes)

    def list_claims(
        self, context: Context, marker: Any = None, limit: Any = None
    ) -> list[dict[str, Any]]:
        """The claims that no report has confirmed."""
        claims = self._inspector.look(lambda cache, now: cache.claims.open())
        page = page_of(claims, _claim_marker, marker, limit, PAGE_SIZE)
        return within_message_limit([plain(claim) | {"marker": key} for key, claim in page])

    def list_aggregates(self, context: Context) -> list[dict[str, Any]]:
        aggregates = self._inspector.look(lambda cache, now: list(cache.aggregates))
        aggregates.sort(key=lambda each: (each.name, each.id))
        return [write_aggregate(aggregate) for aggregate in aggregates]

    def store_aggregate(self, context: Context, aggregate: Any) -> None:
        """Unlike the cast `update_aggregates`, it tells the caller that the change is stored."""
        new = read_aggregate(aggregate)
        self._scheduler.transactions.run_durably(
            lambda draft: draft.cache.aggregates.update(new, draft.now)
        )

    def remove_aggregate(self, context: Context, id: Any) -> None:
        """The same, for the cast `delete_aggregate`."""
        gone = parse(id, str, "id")
        self._scheduler.transactions.run_durably(
            lambda draft: draft.cache.aggregates.delete(gone, draft.now)
        )

    def _redacted(self, nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        redactor = redactor_of(self._scheduler)
        return [node | {"report": redactor.report(node["report"])} for node in nodes]

    def _request(self, context: Context, arguments: dict[str, Any]) -> Request:
        return request_in(arguments, self._reader, context)

    def _explain(self, request: Request, host: Any) -> Any:
        return plain(self._inspector.explain(request, parse(host or "", str, "host")))


def page_of(
    items: Iterable[T], marker_of: Callable[[T], str], marker: Any, limit: Any, most: int
) -> list[tuple[str, T]]:
    """Markers are sort keys, so paging goes on even if the marked item has gone."""
    after = parse(marker or "", str, "marker")
    size = most if limit is None else min(parse(limit, _Limit, "limit"), most)
    later = ((key, item) for item in items if (key := marker_of(item)) > after)
    return heapq.nsmallest(size, later, key=lambda pair: pair[0])


def within_message_limit(page: list[T]) -> list[T]:
    while len(page) > 1 and not fits_a_message(page):
        page = page[: len(page) // 2]
    return page


def _node_marker(node: HostState) -> str:
    return f"{node.host}\t{node.nodename}"


def _claim_marker(claim: Claim) -> str:
    return f"{claim.instance_uuid}\t{claim.id}"


def _summary(node: HostState, cache: HostCache, now: float) -> dict[str, Any]:
    """Used figures include claims, and limits include overcommit. A null limit is none."""
    return {
        "host": node.host,
        "nodename": node.nodename,
        "state": cache.state_of(node, now),
        "zones": sorted(node.zones),
        "report_age": round(now - node.reported_at, 1),
        # Nova's own count lags behind the list.
        "instances": (node.instance_count if node.report.instances else node.num_instances)
        - node.free_slots,
        "resources": {
            name: {
                "used": amounts.used,
                "limit": None if math.isinf(amounts.usable) else amounts.usable * amounts.ratio,
            }
            for name, amounts in node.resource_usage().items()
        },
    }


def _detail(node: HostState, cache: HostCache, now: float) -> dict[str, Any]:
    return _summary(node, cache, now) | {
        "aggregates": sorted(aggregate.name for aggregate in node.aggregates),
        "host_type": node.host_type,
        "host_type_record": plain(cache.pool.record_of(node.key)),
        "report": write_report(node.own_report),
        "claims": plain(cache.claims.on_node(node.key)),
        "held": cache.holds.kept_on(node.key),
    }
