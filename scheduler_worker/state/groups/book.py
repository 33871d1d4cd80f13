"""The policy and the scope of each group that has members."""

from collections import Counter
from collections.abc import Iterable

from scheduler_worker.model.groups import Group
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.records import RecordKey
from scheduler_worker.state.book import Book
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.groups.members import MemberIndex


class GroupBook(Book[Group]):
    kind = Group

    def __init__(self, unsaved: set[RecordKey], members: MemberIndex) -> None:
        super().__init__(unsaved)
        self._members = members
        self._ids_by_policy: Index[Policy, str] = Index()
        # This counts the holds that name each group.
        # Such a group is kept even while it has no member.
        self._pins: Counter[str] = Counter()

    def among(self, ids: Iterable[str]) -> list[Group]:
        return [group for group in map(self.get, ids) if group]

    def with_policy(self, policy: Policy) -> list[Group]:
        return self.among(self._ids_by_policy[policy])

    def news_in(self, groups: Iterable[Group]) -> list[Group]:
        """Of the groups as a new member describes them, returns those that must be stored."""
        return [group for group in groups if self._should_store(group)]

    def pin(self, group_ids: Iterable[str]) -> None:
        """Keeps these groups for a hold that names them, until `unpin` is called."""
        self._pins.update(group_ids)

    def unpin(self, group_ids: Iterable[str]) -> None:
        for id in group_ids:
            self._pins[id] -= 1
            if not self._pins[id]:
                del self._pins[id]
                self._members.emptied_groups.add(id)

    def delete_unused(self) -> None:
        """Deletes the groups that no claim, membership or hold names any more.

        Call it only with the ledger locked and read, as another worker may have added a member.
        """
        if emptied := self._members.emptied_groups:
            self.write(
                dict.fromkeys(id for id in emptied if self.get(id) and not self._is_used(id))
            )
            emptied.clear()

    def _is_used(self, id: str) -> bool:
        return id in self._pins or self._members.has_group(id)

    def _should_store(self, group: Group) -> bool:
        """Whether the group is new, or has changed in a way that should be stored.

        A member that gives a soft policy must not release the other members from a hard one.
        """
        known = self.get(group.id)
        if known is None or known == group:
            return known is None
        return group.policy.is_hard or not (known.policy.is_hard and self._is_used(group.id))

    def _prefers_own(self, id: str, theirs: Group | None) -> bool:
        """Keeps a group that another worker deleted without knowing of a member that we have."""
        return theirs is None and self._is_used(id)

    def _note_final(self, id: str) -> None:
        if self.get(id) and not self._is_used(id):
            self._members.emptied_groups.add(id)

    def _reindex(self, changes: list[tuple[Group | None, Group | None]]) -> None:
        for old, new in changes:
            if old:
                self._ids_by_policy.remove(old.policy, old.id)
            if new:
                self._ids_by_policy.add(new.policy, new.id)
