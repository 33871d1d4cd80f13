"""What running instances belong to, for as long as they run."""

from collections.abc import Iterable

from scheduler_worker.model.groups import Membership
from scheduler_worker.model.records import Claim, RecordKey
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.book import Book
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.groups.members import MemberIndex


class MembershipBook(Book[Membership]):
    """The memberships, by instance and by node.

    A membership begins only when every live report is later than the instance's arrival. So any
    report that leaves the instance out ends it, and no timestamps have to be compared.
    """

    kind = Membership

    def __init__(self, unsaved: set[RecordKey], members: MemberIndex) -> None:
        super().__init__(unsaved)
        self._members = members
        self._ids_by_node: Index[NodeKey, str] = Index()

    def on_node(self, key: NodeKey) -> list[Membership]:
        return [self._by_id[id] for id in self._ids_by_node[key]]

    def take_over(self, claim: Claim) -> None:
        """Records the groups and the hold of a claim that is ending, while its instance runs on."""
        earlier = self.get(claim.instance_uuid)
        group_ids = dict.fromkeys((*claim.group_ids, *(earlier.group_ids if earlier else ())))
        holder = earlier if earlier and claim.hold_id is None else claim
        membership = Membership(
            claim.instance_uuid,
            claim.host,
            claim.node,
            tuple(group_ids),
            claim.labels,
            holder.hold_id,
            holder.slot_id,
        )
        self.write({membership.id: membership})

    def review(self, report: HostReport) -> list[Membership]:
        """Ends and returns the memberships whose instances a new report leaves out."""
        if report.instances is None and report.workload.num_instances != 0:
            return []  # The node does not say which instances it runs.
        listed = report.instances or ()
        left = [self._by_id[id] for id in self._ids_by_node[report.key] if id not in listed]
        self.end(left)
        return left

    def end(self, memberships: Iterable[Membership]) -> None:
        self.write(dict.fromkeys(each.id for each in memberships))

    def _reindex(self, changes: list[tuple[Membership | None, Membership | None]]) -> None:
        for old, new in changes:
            self._members.replace(old, new)
            if old:
                self._ids_by_node.remove(old.node_key, old.id)
            if new:
                self._ids_by_node.add(new.node_key, new.id)
