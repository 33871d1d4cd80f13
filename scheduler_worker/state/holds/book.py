"""The holds in force. A free slot is a claim that lasts as long as its hold.

Nothing records that a slot is taken: it is, for as long as an instance's claim has a place in it.
"""

import os
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from scheduler_worker.model.holds import NEVER, SLOT_PREFIX, Hold, Slot
from scheduler_worker.model.records import Claim, RecordKey
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.claims.book import ClaimBook, moved
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.fleet.fleet import Fleet


class HoldBook:
    def __init__(self, fleet: Fleet, claims: ClaimBook, unsaved: set[RecordKey]) -> None:
        self._fleet = fleet
        self._claims = claims
        self._unsaved = unsaved
        self._by_id: dict[str, Hold] = {}
        self._by_name: Index[str, str] = Index()
        self._by_open_project: Index[str | None, str] = Index()
        self._first_end = NEVER
        self._slot_count = 0
        # The rest is this worker's own view, as of the last time that it mended the holds.
        # Free slots that their node cannot honour, and for which no other node has room.
        self.short: set[Slot] = set()
        # The ids of the holds that it knew too little to judge, and of those changed since.
        self.in_doubt: set[str] = set()
        self.changed: set[str] = set()
        # The fleet's clock of changes.
        self.mended_at = -1

    def __iter__(self) -> Iterator[Hold]:
        return iter(self._by_id.values())

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, id: str) -> Hold | None:
        return self._by_id.get(id)

    def named(self, name: str) -> Hold | None:
        return next(map(self.get, self._by_name[name]), None)

    def open_to(self, project_id: str | None) -> list[Hold]:
        return [self._by_id[id] for id in self._by_open_project[project_id]]

    def names(self, slots: list[Claim]) -> tuple[str, ...]:
        """Of the holds that these free slots belong to."""
        ids = {Slot.parse(claim.slot).hold_id for claim in slots if claim.slot}
        return tuple(sorted(hold.name for hold in map(self.get, ids) if hold))

    def kept_on(self, key: NodeKey) -> dict[str, dict[str, int]]:
        """By hold, what its free slots take from the node."""
        kept: dict[str, Counter[str]] = defaultdict(Counter)
        for claim in self._claims.on_node(key):
            for name in self.names([claim]):
                kept[name].update(claim.resources)
        return {name: dict(amounts) for name, amounts in kept.items()}

    def counts(self) -> tuple[int, int, int]:
        """How many slots are free, taken and short."""
        unused = max(self._claims.free_slot_count, len(self.short))
        return unused - len(self.short), self._slot_count - unused, len(self.short)

    def put(self, id: str, hold: Hold | None) -> None:
        """Begin or end a hold. Its free slots go with it, and its instances stay."""
        self._file(id, hold)
        self._unsaved.add((Hold, id))

    def absorb(self, id: str, hold: Hold | None) -> None:
        if (Hold, id) not in self._unsaved and hold != self.get(id):
            self._file(id, hold)

    def expire(self, now: float) -> None:
        if now >= self._first_end:
            for hold in [each for each in self if each.until <= now]:
                self.put(hold.id, None)
            self._first_end = min((each.until for each in self), default=NEVER)

    def settle(self, now: float) -> None:
        """Leave each slot whose claims have changed with an instance, or else with one free claim.

        It must follow whatever ends a claim, before the next decision can give the room away.
        """
        claims = self._claims
        if not claims.changed_slots:
            return
        surplus, fresh = [], []
        for id, last in claims.changed_slots.items():
            held, hold = claims.of_group(id), self.get(Slot.parse(id).hold_id)
            free = [claim for claim in held if claim.slot]
            if hold:
                self.changed.add(hold.id)
            if len(free) < len(held) or not hold:
                surplus += free
            elif not held:
                fresh += self._followed(last, now) or self.freed(last, now)
            else:  # two workers have freed it, and the ledger's claim is the one that others know
                free.sort(key=lambda claim: ((Claim, claim.id) in self._unsaved, claim.id))
                surplus += free[1:]
        claims.end(surplus)
        claims.add(fresh)
        claims.save(fresh)
        claims.confirm((claim for claim in fresh if not claim.slot), now)
        claims.changed_slots.clear()

    def freed(self, ended: Claim, now: float) -> list[Claim]:
        """The claim of the slot that this one had, if that is now free: it stays on the node."""
        id = next((id for id in ended.groups if id.startswith(SLOT_PREFIX)), "")
        if not id or self._claims.of_group(id) or not (hold := self.get(Slot.parse(id).hold_id)):
            return []
        slot, node = Slot.parse(id), self._fleet.get(ended.node_key)
        member = hold.members[slot.member]
        request, flavor = member.request, member.request.flavor
        claim = replace(
            ended,
            created_at=now,
            resources=request.demand.on_node(node.has_pcpu if node else True),
            vcpus=flavor.vcpus,
            memory_mb=flavor.memory_mb,
            disk_gb=flavor.local_gb(request.is_bfv),
            hardware=request.hardware,
            project_id=request.project_id,
            flavor_id=flavor.id,
            groups=member.groups,
            report_timestamp=node.report.timestamp if node else None,
        )
        return [as_slot(claim, hold, slot)]

    def _followed(self, ended: Claim, now: float) -> list[Claim]:
        """Its instance may have been moved with no word to the scheduler."""
        if not ended.is_confirmed or self._claims.of_instance(ended.instance_uuid):
            return []
        ttl = self._fleet.settings.claim_ttl
        ended = replace(ended, created_at=now, expires_at=now + ttl, instance_seen_at=None)
        return [
            moved(ended, node)
            for node in self._fleet.locate(ended.instance_uuid)
            if node.key != ended.node_key and node.host.lower() not in ended.origins
        ][:1]

    def _file(self, id: str, hold: Hold | None) -> None:
        if old := self._by_id.pop(id, None):
            self._by_name.remove(old.name, id)
            self._by_open_project.remove(old.project_id, id)
            self._slot_count -= old.size
            self.short = {slot for slot in self.short if slot.hold_id != id}
            for member in range(len(old.members)):
                for claim in self._claims.free_slots(id, member):
                    self._claims.changed_slots[claim.slot] = claim
        if hold:
            self._by_id[id] = hold
            self._by_name.add(hold.name, id)
            if hold.is_open:
                self._by_open_project.add(hold.project_id, id)
            self._slot_count += hold.size
            self._first_end = min(self._first_end, hold.until)
            self.changed.add(id)


def stand_in(slot: Slot) -> str:
    """The UUID of the instance that a free slot counts as."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, slot.id))


def as_slot(claim: Claim, hold: Hold, slot: Slot) -> Claim:
    """A free slot that takes what the claim does, where it does. No attempt owns it."""
    return Claim(
        os.urandom(16).hex(),
        stand_in(slot),
        *claim.node_key,
        claim.created_at,
        hold.until,
        **{name: getattr(claim, name) for name in _KEPT},
        groups=claim.groups | hold.places(slot.member) | {slot.id: ""},
        slot=slot.id,
    )


_KEPT = (
    *("resources", "vcpus", "memory_mb", "disk_gb", "hardware", "project_id", "flavor_id"),
    *("labels", "host_type", "report_timestamp", "policy", "max_server_per_host"),
)
