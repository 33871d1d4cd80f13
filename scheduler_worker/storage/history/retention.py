"""Which decisions to drop, so that the history stays within its age, its count and its size.

A history that is too large or too long loses the oldest decisions of the projects that have the
most. So a project that floods it pushes out its own decisions, and not everybody else's.
"""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from scheduler_worker.storage.history.archive import PORTION_BYTES, Archive, Span, Stored

# Looking for old and surplus decisions walks the tables, so it gets only this share of the time.
_TIME_SHARE = 0.01
_SHORTEST_PAUSE = 2.0
_LONGEST_PAUSE = 600.0
# New decisions may add this share to the budget. Then they wait until room has been made.
_OVERDRAFT = 1 / 8


class _Overtaken(Exception):
    """Another worker is dropping decisions too, so the counts are out of date."""


class _Quota:
    """A limit on bytes or on decisions, and how much of it each project uses."""

    def __init__(self, held: Counter[int], most: float) -> None:
        self._held = held
        self._share = fair_share(held.values(), most)
        self.excess = held.total() - most

    def is_over(self, project: int) -> bool:
        return self.excess > 0 and self._held[project] > self._share

    def free(self, project: int, amount: int) -> None:
        self._held[project] -= amount
        self.excess -= amount


def fair_share(amounts: Collection[int], most: float) -> float:
    """The level to which the largest amounts must be cut, for all of them to add up to `most`."""
    for position, amount in enumerate(sorted(amounts)):
        if amount > (share := most / (len(amounts) - position)):
            return share
        most -= amount
    return math.inf


class _Census:
    """What each project has in the history."""

    def __init__(self) -> None:
        self.bytes: Counter[int] = Counter()
        self.decisions: Counter[int] = Counter()
        self.spans: list[Span] = []
        # This gives, for each project, the index in `spans` of its oldest decision.
        self.first_span: dict[int, int] = {}

    def take(self, archive: Archive) -> Iterator[None]:
        for span, usage in archive.usage():
            for project, decisions, size in usage:
                self.bytes[project] += size
                self.decisions[project] += decisions
                self.first_span.setdefault(project, len(self.spans))
            self.spans.append(span)
            yield


class Retention:
    """Enforces the limits in short steps, between which new decisions can be stored."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._budget_at_census = math.inf
        # These count the bytes that this worker has added: in all, and before the last census.
        self._added = self._added_before_census = 0
        self._dropped_since_vacuum = 0
        self._next_check_at = self._retry_at = 0.0

    @property
    def admits_more(self) -> bool:
        return self._added - self._added_before_census < self._budget() * _OVERDRAFT

    def note_added(self, size: int) -> None:
        self._added += size

    def free_a_full_disk(self) -> None:
        """Shrink the history at start-up if the disk is too full for the ledger to be opened."""
        if (file := self._archive.file) and file.size and file.is_disk_full:
            for _ in self._rebuild_if_needed():
                pass

    def steps(self) -> Iterator[None]:
        """Do the upkeep that is due, yielding after each step. Raises LedgerUnavailable."""
        began = time.monotonic()
        if began < self._retry_at or not (began >= self._next_check_at or self._may_be_too_large()):
            return
        has_ended = False
        try:
            with contextlib.suppress(_Overtaken):
                yield from self._enforce()
                has_ended = True
        finally:
            now = time.monotonic()
            pause = min(max((now - began) / _TIME_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._next_check_at = now + pause
            self._retry_at = now if has_ended else now + _SHORTEST_PAUSE

    def _budget(self) -> int:
        """Decisions get half of the room.

        The other half is for the overdraft, the write-ahead log, pages that are partly filled, and
        rows that a server has yet to clear away.
        """
        return self._archive.allowance() // 2

    def _may_be_too_large(self) -> bool:
        """The budget shrinks when the option is lowered, or when the disk fills."""
        budget, added = self._budget(), self._added - self._added_before_census
        return added + max(self._budget_at_census - budget, 0) > budget * _OVERDRAFT / 2

    def _enforce(self) -> Iterator[None]:
        archive = self._archive
        yield from self._rebuild_if_needed()
        yield from self._drop_expired()
        if self._may_be_too_large() or archive.count() > archive.limits.max_decisions:
            budget, added, census = self._budget(), self._added, _Census()
            yield from census.take(archive)
            for surplus in self._surplus(census, budget):
                yield from self._drop(surplus)
                yield
            self._budget_at_census, self._added_before_census = budget, added
        if self._dropped_since_vacuum > self._budget() * _OVERDRAFT / 4:
            self._dropped_since_vacuum = 0
            archive.vacuum()

    def _drop_expired(self) -> Iterator[None]:
        archive = self._archive
        expired_before = max(archive.certain_time() - archive.limits.keep_seconds, 0)
        while expired := archive.older_than(expired_before):
            # A decision with a date in the future goes with the ones that were stored after it.
            while misdated := archive.dated_ahead(max(row.id for row in expired)):
                yield from self._drop(misdated)
            yield from self._drop(expired)

    def _surplus(self, census: _Census, budget: int) -> Iterator[list[Stored]]:
        """The decisions that have to go, oldest first, span by span."""
        counted = census.bytes.total()
        # SQLite tells what the rows really take, which may be more than they are counted as.
        taken = pages.used_bytes if (pages := self._archive.pages()) else 0
        size = _Quota(census.bytes, budget * counted / max(counted, taken, 1))
        count = _Quota(census.decisions, self._archive.limits.max_decisions)

        def is_over(project: int) -> bool:
            return size.is_over(project) or count.is_over(project)

        starts = (start for project, start in census.first_span.items() if is_over(project))
        for span in census.spans[min(starts, default=len(census.spans)) :]:
            rows, surplus = self._archive.within(span), []
            if len(rows) != span.decisions:
                raise _Overtaken
            for row in rows:
                if is_over(row.project):
                    size.free(row.project, row.size)
                    count.free(row.project, 1)
                    surplus.append(row)
            yield surplus
            if size.excess <= 0 and count.excess <= 0:
                return

    def _drop(self, rows: Iterable[Stored]) -> Iterator[None]:
        for portion in _portions(rows):
            self._archive.delete(portion)
            self._dropped_since_vacuum += sum(row.size for row in portion)
            yield

    def _rebuild_if_needed(self) -> Iterator[None]:
        """Write a SQLite file anew if it is too large, and deleting rows would not shrink it."""
        archive, budget = self._archive, self._budget()
        if not (archive.file and (pages := archive.pages())):
            return
        is_too_large = pages.used_bytes + pages.free_bytes > budget * (1 + 2 * _OVERDRAFT)
        is_mostly_empty = pages.free_bytes > max(pages.used_bytes, PORTION_BYTES)
        cannot_shrink = not pages.shrinks_at_commit or archive.file.is_disk_full
        if cannot_shrink and (is_too_large or is_mostly_empty):
            kept_bytes, census = min(budget, archive.file.room_for_a_copy()), _Census()
            yield from census.take(archive)
            dropped = [row.id for rows in self._surplus(census, kept_bytes) for row in rows]
            archive.rebuild(dropped, min(kept_bytes, pages.used_bytes))


def _portions(rows: Iterable[Stored]) -> Iterator[list[Stored]]:
    portion: list[Stored] = []
    room = PORTION_BYTES
    for row in rows:
        if portion and row.size > room:
            yield portion
            portion, room = [], PORTION_BYTES
        portion.append(row)
        room -= row.size
    if portion:
        yield portion
