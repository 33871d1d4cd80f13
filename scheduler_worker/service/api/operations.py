"""The calls that operators and their tools make."""

import base64
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace
from oslo_messaging import Target

from scheduler_worker.bus.wire.fanouts import read_aggregate
from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.limits import MAX_QUERY_TERMS
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.request import Request
from scheduler_worker.service.api.nova_api import Context, request_in
from scheduler_worker.service.api.paging import read_page, within_message_limit
from scheduler_worker.service.export import Exports
from scheduler_worker.service.history.recorder import History
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.listings import Listings
from scheduler_worker.service.monitoring.journal import Journal
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.storage.history.archive import Query

Json = dict[str, Any]

# Decisions wait while a page is encoded as one message, so a larger limit is cut.
PAGE_SIZE = 200
DETAILED_PAGE_SIZE = 25

_Offset = Annotated[int, msgspec.Meta(ge=0)]
_Conditions = Annotated[list[tuple[str, str]], msgspec.Meta(max_length=MAX_QUERY_TERMS)]


class StatusApi:
    """`describe` returns what the worker's process knows of itself and of its peers."""

    target = Target(namespace="worker", version="1.2")

    def __init__(self, scheduler: Scheduler, describe: Callable[[], Json]) -> None:
        self._scheduler = scheduler
        self._describe = describe

    def status(self, context: Context) -> Json:
        behind_nova = {"has_bridge": self._scheduler.bridges.are_expected}
        measured = {"load": load} if (load := self._scheduler.load_status()) else {}
        return self._describe() | self._scheduler.status() | behind_nova | measured


class ExplainApi:
    """What a request would get, and what earlier ones got."""

    target = Target(namespace="worker", version="1.2")

    def __init__(
        self, inspector: Inspector, journal: Journal, history: History, reader: RequestReader
    ) -> None:
        self._inspector = inspector
        self._journal = journal
        self._history = history
        self._reader = reader

    def explain(self, context: Context, host: Any = None, **arguments: Any) -> Any:
        return self._explain(request_in(arguments, self._reader, context), host)

    def explain_refusal(self, context: Context, name: Any, host: Any = None) -> Any:
        """Explain anew the refused request with this id or instance. None if none is known."""
        name = parse(name, str, "name")
        request = self._journal.refused_request(name)
        request = request or self._history.refused_request(name, self._reader)
        return request and self._explain(request, host)

    def capacity(self, context: Context, **arguments: Any) -> Any:
        return plain(self._inspector.capacity(request_in(arguments, self._reader, context)))

    def why(self, context: Context, id: Any) -> Json:
        """The decisions on an instance or a request, oldest first."""
        newest_first = self._history.about(parse(id, str, "id"))
        return {"decisions": within_message_limit(newest_first)[::-1]}

    def list_decisions(self, context: Context, **query: Any) -> list[Json]:
        asked = parse(query, Query, "")
        limit = min(asked.limit, DETAILED_PAGE_SIZE if asked.detail else PAGE_SIZE)
        return within_message_limit(self._history.page(replace(asked, limit=limit)))

    def _explain(self, request: Request, host: Any) -> Any:
        return plain(self._inspector.explain(request, parse(host or "", str, "host")))


class ListingApi:
    """What the cache holds."""

    target = Target(namespace="worker", version="1.7")

    def __init__(self, listings: Listings, exports: Exports) -> None:
        self._listings = listings
        self._exports = exports

    def list_hosts(
        self,
        context: Context,
        marker: Any = None,
        limit: Any = None,
        detail: bool = False,
        where: Any = (),
    ) -> list[Json]:
        page = read_page(marker, limit, DETAILED_PAGE_SIZE if detail else PAGE_SIZE)
        conditions = parse(where, _Conditions, "where")
        return within_message_limit(self._listings.nodes(*page, detail, conditions))

    def show_host(self, context: Context, host: Any) -> list[Json]:
        """One entry for each node of the host."""
        return self._listings.host(parse(host, str, "host"))

    def list_claims(self, context: Context, marker: Any = None, limit: Any = None) -> list[Json]:
        """The claims that no report has confirmed."""
        page = read_page(marker, limit, PAGE_SIZE)
        return within_message_limit(self._listings.open_claims(*page))

    def list_aggregates(self, context: Context) -> list[Json]:
        return self._listings.aggregates()

    def export(
        self,
        context: Context,
        id: Any = None,
        offset: Any = 0,
        fresh: Any = False,
        packed: Any = False,
    ) -> Json | None:
        """With no `id`, the first page of a new export. None if this worker does not have `id`."""
        page: Json | None
        if id is None:
            page = self._exports.begin(parse(fresh, bool, "fresh"))
        elif not (
            page := self._exports.resume(parse(id, str, "id"), parse(offset, _Offset, "offset"))
        ):
            return None
        # The library would encode the part twice more, and far more slowly than it does Base64.
        if parse(packed, bool, "packed"):
            return page | {"part": base64.b64encode(page["part"]).decode()}
        return page | {"part": msgspec.json.decode(page["part"])}


class AggregatesApi:
    """Unlike Nova's casts, these calls answer once the change is stored."""

    target = Target(namespace="worker", version="1.2")

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def store_aggregate(self, context: Context, aggregate: Any) -> None:
        self._scheduler.store_aggregate(read_aggregate(aggregate))

    def remove_aggregate(self, context: Context, id: Any) -> None:
        self._scheduler.remove_aggregate(parse(id, str, "id"))
