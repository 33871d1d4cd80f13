"""The holds in force."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from scheduler_worker.model.holds import NEVER, Hold, Slot
from scheduler_worker.model.records import RecordKey
from scheduler_worker.state.book import Book
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.groups.book import GroupBook


class HoldBook(Book[Hold]):
    kind = Hold

    def __init__(self, unsaved: set[RecordKey], groups: GroupBook) -> None:
        super().__init__(unsaved)
        self._groups = groups
        self._ids_by_name: Index[str, str] = Index()
        self._open_ids_by_project: Index[str | None, str] = Index()
        self._open_counts: Counter[str | None] = Counter()
        self._first_end = NEVER
        # This rises with every change, so that results which depend on the holds can be cached.
        self.version = 0
        # These holds have been made, changed or ended,
        # and `Settler` has yet to make their slots match.
        self.changed: set[str] = set()

    def named(self, name: str) -> Hold | None:
        return next(map(self.get, self._ids_by_name[name]), None)

    def any_open_to(self, project_id: str | None) -> bool:
        return project_id in self._open_counts

    def open_to(self, project_id: str | None) -> list[Hold]:
        """Returns the project's open holds, whose slots its requests take without a hint."""
        return [self._by_id[id] for id in self._open_ids_by_project[project_id]]

    def names_of(self, slots: Iterable[Slot]) -> tuple[str, ...]:
        """Returns the names of the holds that these slots belong to, sorted."""
        holds = map(self.get, {slot.hold_id for slot in slots})
        return tuple(sorted(hold.name for hold in holds if hold))

    def amounts_of(self, slots: Iterable[Slot]) -> dict[str, dict[str, int]]:
        """Returns the resources that these slots take in all, by the name of their hold."""
        amounts: dict[str, Counter[str]] = defaultdict(Counter)
        for slot in slots:
            if hold := self.get(slot.hold_id):
                amounts[hold.name].update(slot.usage.resources)
        return {name: dict(each) for name, each in amounts.items()}

    def expire(self, now: float) -> None:
        """End the holds whose time is over. Their slots go with them, and their instances stay."""
        if now >= self._first_end:
            self.write(dict.fromkeys(hold.id for hold in self if hold.until <= now))
            self._first_end = min((hold.until for hold in self), default=NEVER)

    def _prefers_own(self, id: str, theirs: Hold | None) -> bool:
        """What an operator has done on another worker wins, even if that was to delete the hold."""
        if id in self._replaced:
            return self._has_replaced(id, theirs)
        return theirs is None and self.is_unsaved(id)  # the ledger was restored without it

    def _reindex(self, changes: list[tuple[Hold | None, Hold | None]]) -> None:
        self.version += 1
        for old, new in changes:
            if old:
                self._ids_by_name.remove(old.name, old.id)
                if old.is_open:
                    self._open_ids_by_project.remove(old.project_id, old.id)
                    self._open_counts -= Counter([old.project_id])
                self._groups.unpin(_group_ids(old))
                self.changed.add(old.id)
            if new:
                self._ids_by_name.add(new.name, new.id)
                if new.is_open:
                    self._open_ids_by_project.add(new.project_id, new.id)
                    self._open_counts[new.project_id] += 1
                self._groups.pin(_group_ids(new))
                self._first_end = min(self._first_end, new.until)
                self.changed.add(new.id)


def _group_ids(hold: Hold) -> set[str]:
    return {id for member in hold.members for id in member.group_ids}
