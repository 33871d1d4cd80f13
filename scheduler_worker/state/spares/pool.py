"""The spare pool: which nodes are in it, and the types that the ledger records for them."""

import hashlib

import numpy as np

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.host_types import Profiles, read_profiles
from scheduler_worker.model.records import Aggregate, HostType, RecordKey
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.book import Book
from scheduler_worker.state.charges import Charges
from scheduler_worker.state.columns.table import Mask
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import ZONE_KEY, HostState
from scheduler_worker.state.spares.spare import Spare, spare_of
from scheduler_worker.state.topology.aggregates import AggregateBook
from scheduler_worker.state.topology.domains import RACK_KEY

_LOCATION_KEYS = (ZONE_KEY, RACK_KEY)


def untyped(fleet: Fleet) -> Mask:
    """The spares that are free to take a type."""
    return fleet.derive(untyped, _is_untyped, dtype=np.bool_)


def _is_untyped(node: HostState) -> bool:
    return (spare := spare_of(node)) is not None and spare.is_untyped


class Pool(Book[HostType]):
    """The spares and their types.

    A spare's type is recorded when its report shows an instance, and may be released when it shows
    none.
    """

    kind = HostType

    def __init__(
        self, unsaved: set[RecordKey], fleet: Fleet, charges: Charges, aggregates: AggregateBook
    ) -> None:
        super().__init__(unsaved)
        self._fleet = fleet
        self._charges = charges
        self._aggregates = aggregates
        # These nodes have a recorded type, though their last report showed no instance.
        self._emptied: set[NodeKey] = set()
        # This has the metadata of each type's aggregates. Every `Spare` shares this one dict.
        self._metadata: dict[str, dict[str, str]] = {}
        # `_metadata` was read from these aggregates. This is None until there is a spare.
        self._aggregates_seen: list[Aggregate] | None = None

    def record_of(self, key: NodeKey) -> HostType | None:
        return self.get(_record_id(key))

    def profiles_for(self, report: HostReport, node: HostState | None) -> Profiles | None:
        """Returns the types that the host can take, or None if it is not a spare.

        Raises InvalidRequest if the report's `candidate_host_types` is malformed.
        """
        given = report.facts.candidate_host_types
        if not given:
            return self._fleet.settings.host_types.get(report.host)
        if (spare := spare_of(node)) and spare.report.facts.candidate_host_types == given:
            return spare.profiles
        try:
            return read_profiles(given)
        except ValueError as error:
            raise InvalidRequest(f"candidate_host_types: {error}") from None

    def set_report(self, node: HostState, report: HostReport, profiles: Profiles | None) -> None:
        """Gives a node its report, and makes it a spare if it has profiles.

        Recount the node next.
        """
        if not profiles:
            node.spare, node.report = None, report
        elif spare := spare_of(node):
            spare.report, spare.profiles = report, profiles
        else:
            if self._aggregates_seen is None:
                self._read_aggregates()
            record = self.record_of(node.key)
            node.spare = Spare(report, profiles, self._metadata, record.type if record else None)

    def review(self, node: HostState) -> None:
        """Records a spare's type, or notes that it is empty, when its report has just arrived."""
        if not (spare := spare_of(node)):
            return
        if spare.is_empty:
            if spare.recorded_type:
                self._emptied.add(node.key)
        elif spare.type != spare.recorded_type:
            self._record(node, spare.type)

    def release_empty(self, now: float) -> None:
        """Takes the type from each spare that has no instance and no charge any more.

        Call it only right after catching up with the ledger, which may hold a claim on such a node.
        """
        settings = self._fleet.settings
        for key in list(self._emptied):
            node = self._fleet.get(key)
            if (
                node
                and (spare := spare_of(node))
                and spare.is_empty
                and settings.release_when_empty
                and now - node.reported_at <= settings.stale_after
            ):
                # An empty report may predate an instance. If so,
                # its claim is still charged to the node.
                if self._charges.on_node(key):
                    continue
                self._record(node, None)
            self._emptied.discard(key)

    def _prefers_own(self, id: str, theirs: HostType | None) -> bool:
        """The ledger always wins, as the node's next report puts right whatever is outdated."""
        return False

    def _reindex(self, changes: list[tuple[HostType | None, HostType | None]]) -> None:
        for old, new in changes:
            known = new or old
            node = self._fleet.get((known.host, known.node)) if known else None
            if node and (spare := spare_of(node)):
                spare.recorded_type = new.type if new else None
                self._charges.recount(node)

    def _record(self, node: HostState, host_type: str | None) -> None:
        id = _record_id(node.key)
        self.write({id: HostType(id, *node.key, host_type) if host_type else None})

    def follow_aggregates(self) -> None:
        """Pass on to the spares any change in the aggregates that they join."""
        seen = self._aggregates_seen
        if seen is not None and seen != list(self._aggregates) and self._read_aggregates():
            for node in self._fleet.nodes:
                if node.spare:
                    self._charges.recount(node, Change.FACTS)

    def _read_aggregates(self) -> bool:
        """Reads each type's metadata again, and returns whether it has changed.

        A type has the metadata that all of its aggregates agree on, other than their zone and rack.
        """
        self._aggregates_seen = list(self._aggregates)
        shared: dict[str, set[tuple[str, str]]] = {}
        for aggregate in self._aggregates_seen:
            items = {item for item in aggregate.metadata.items() if item[0] not in _LOCATION_KEYS}
            for host_type in (key.lower() for key, value in items if value == "true"):
                shared[host_type] = shared.get(host_type, items) & items
        metadata = {host_type: dict(items) for host_type, items in shared.items()}
        if metadata == self._metadata:
            return False
        self._metadata.clear()
        self._metadata.update(metadata)
        return True


def _record_id(key: NodeKey) -> str:
    """Hashes a host's and a node's name, which together may be too long for an id."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()
