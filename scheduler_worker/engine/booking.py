"""One try at placing a request. Its picks are claims in a draft, which it keeps or undoes."""

import functools
import hashlib
import os
from collections.abc import Iterable
from typing import Self

import msgspec
from msgspec.structs import replace

from scheduler_worker.model.groups import Group
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Request
from scheduler_worker.model.usage import Usage
from scheduler_worker.plugin import Search
from scheduler_worker.state.claims import attempts
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.holds.settling import taken

# A move or a retry names a few hosts that the instance is leaving. A longer list only says where it
# may not go, and each claim would store a copy of it in the ledger.
_MOST_ORIGINS = 32


def new_attempt_id() -> str:
    return os.urandom(6).hex()


def start_search(draft: Draft, request: Request, counts_free_slots: bool = True) -> Search:
    """Starts a search in which every node is still a candidate."""
    cache = draft.cache
    return Search(
        request,
        cache.fleet,
        cache,
        draft.now,
        cache.fleet.everywhere(),
        [],
        {},
        {},
        counts_free_slots,
    )


def set_slots_aside(draft: Draft, request: Request) -> None:
    """Let the room of the slots that the request is offered count as free."""
    if request.hold_terms:
        draft.remove(filter(None, map(draft.cache.slots.get, request.hold_terms.set_aside)))


class Booking:
    """A context manager that rolls the draft back at its end, unless `accept` has been called.

    Within it, the open claims of the request's own instances are out of the draft, so that a retry
    does not compete with itself. So are the slots that the request is offered. `id` is that of the
    attempt, the call that the new claims will belong to.
    """

    def __init__(self, draft: Draft, request: Request, attempt_id: str = "") -> None:
        self.draft = draft
        self.request = request
        self.attempt_id = attempt_id
        self.claims: list[Claim] = []
        self._groups: list[Group] = []
        # This has, by instance, the open claims that earlier calls made, oldest first.
        self._earlier: dict[str, list[Claim]] = {}
        self._is_accepted = False
        # The request keeps its instances from these hosts, so they may be there now.
        avoided = {*request.ignore_hosts, *(host for host, _ in request.tried)}
        self._hosts_left_behind = avoided if len(avoided) <= _MOST_ORIGINS else set()

    def __enter__(self) -> Self:
        draft, request = self.draft, self.request
        self._outside = draft.savepoint()
        if not request.is_rebuild and (
            own := draft.cache.claims.unconfirmed(request.instance_uuids)
        ):
            draft.remove(own)
            for claim in sorted(own, key=lambda claim: claim.created_at):
                self._earlier.setdefault(claim.instance_uuid, []).append(claim)
        self._with_slots = draft.savepoint()
        set_slots_aside(draft, request)
        self._start = draft.savepoint()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self._is_accepted:
            self.draft.roll_back(self._outside)

    def search(self) -> Search:
        """Starts a search, which knows where the last call placed each instance of the request."""
        search = start_search(self.draft, self.request)
        for uuid, claims in self._earlier.items():
            if node := search.fleet.get(claims[-1].node_key):
                search.earlier[uuid] = node
        return search

    def claim_for(self, instance_uuid: str, node: HostState) -> Claim:
        """Returns the claim that the instance would make on the node.

        It is not added to the draft.
        """
        request, now, cache = self.request, self.draft.now, self.draft.cache
        fleet = cache.fleet
        current_nodes = fleet.locate(instance_uuid)
        origins = {*self._hosts_left_behind, *(each.host for each in current_nodes)}
        origins.update(record.host for record in cache.records_of(instance_uuid))
        return Claim(
            id=os.urandom(16).hex(),
            instance_uuid=instance_uuid,
            host=node.host,
            node=node.nodename,
            created_at=now,
            expires_at=now + fleet.settings.claim_ttl,
            usage=Usage.of(request, node.has_pcpu, node.host_type),
            fitting_turn=cache.charges.next_fitting_turn(node.key) if request.hardware else 0,
            measured_cpus=cache.loads.measured_cpus(instance_uuid) if current_nodes else None,
            origins=frozenset(map(str.lower, origins)),
            in_place=node in current_nodes,
            attempts=(self.attempt_id,),
            request_digest=self.digest,
            report_timestamp=node.report.timestamp,
        )

    def place(self, claims: list[Claim], groups: Iterable[Group] = ()) -> None:
        """Adds the claims to the draft, with the records of any new `groups` that they join."""
        self._groups = list(groups) or self._groups
        self.draft.add([*claims, *self.draft.cache.groups.news_in(self._groups)])
        self.claims += claims

    def start_over(self) -> None:
        """Undoes the picks so far, so that the driver can try another way."""
        self.draft.roll_back(self._start)
        self.claims = []

    def accept(self) -> None:
        """Leaves the picks in the draft, and puts back the slots and claims that were taken out.

        The slots that the picks use are marked as taken.
        """
        self._is_accepted = True
        has_taken_out = self._earlier or self._start > self._with_slots
        if has_taken_out or any(pick.slot_id for pick in self.claims):
            picks, self.claims = self.claims, []
            self.draft.roll_back(self._with_slots)
            slots = ((self.draft.cache.slots.get(pick.slot_id or ""), pick) for pick in picks)
            self.draft.add([taken(slot, pick) for slot, pick in slots if slot])
            self.place([claim for pick in picks for claim in self._with_earlier(pick)])

    def _with_earlier(self, pick: Claim) -> list[Claim]:
        """Returns the pick, and those of its instance's earlier claims that must stay beside it.

        An earlier claim for the same room is merged into the pick. Any other stays for as long as
        it has another attempt, since that attempt's caller may be building there.
        """
        kept = []
        for earlier in self._earlier.get(pick.instance_uuid, ()):
            if attempts.is_same_claim(earlier, pick):
                pick = replace(
                    pick,
                    id=earlier.id,
                    attempts=attempts.joined(earlier, self.attempt_id, pick.expires_at).attempts,
                    origins=pick.origins | earlier.origins,
                    resources_seen_at=earlier.resources_seen_at,
                    allocation=earlier.allocation,
                    allocated_by=earlier.allocated_by,
                    owned_allocation=earlier.owned_allocation,
                )
            elif rest := attempts.without(earlier, self.attempt_id):
                kept.append(rest)
        return [*kept, pick]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of what the request asks for, by which any worker recognises a repeated call."""
        request, group = self.request, self.request.group
        terms = (
            (request.flavor, request.image, request.demand.resources, request.hardware),
            (request.project_id, request.availability_zone, request.hints, request.destination),
            (request.ignore_hosts, request.force_hosts, request.force_nodes),
            (group and (group.id, group.policy), sorted(map(ascii, request.tried))),
        )
        text = msgspec.json.encode(terms, order="deterministic")
        return hashlib.blake2b(text, digest_size=8).hexdigest()
