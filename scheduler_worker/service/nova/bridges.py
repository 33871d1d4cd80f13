"""What a worker knows of the Nova bridges, and how it has them bring its cache up to date."""

import dataclasses
import math
import secrets
import threading
import time
from collections.abc import Callable

import cachetools

from scheduler_worker.model.bridge import CastNumber, Heartbeat
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.service.owner import Owner
from scheduler_worker.state.cache import HostCache

# nova-api tells the workers of a change to an aggregate, and only then Placement.
_MIRRORING_SECONDS = 5.0
# A bridge that has just started has not heard the earlier questions.
_ASK_AGAIN_SECONDS = 1.0
_MAX_BRIDGES = 1_000

# Sends every bridge the name of a worker and a time, both of which the bridge's answer repeats.
AskBridges = Callable[[str, float], None]


@dataclasses.dataclass
class _Stream:
    """How much of one bridge's casts has arrived."""

    next_number: int = 0
    # Something was lost, and no whole round has come since. Its heartbeats vouch for nothing.
    has_gap: bool = False
    # Nobody has asked yet for the round that would close the gap.
    needs_asking: bool = False
    # Nothing has been missed since its last heartbeat.
    is_followed: bool = False

    def open_gap(self) -> None:
        self.has_gap, self.is_followed = True, False


class Bridges:
    """Any thread may use it. Times are this process's `time.monotonic`."""

    def __init__(self, owner: Owner, ask: AskBridges) -> None:
        # When a bridge was last heard, if ever.
        self.heard_at: float | None = None
        # The cache reflects every change that Nova's API had finished by this time.
        self.fresh_as_of = -math.inf
        # The enabled cells whose database does not answer the bridge that was heard last.
        self.silent_cells: frozenset[str] = frozenset()
        # When the cache last took in a round, in which a bridge publishes the whole cloud.
        self.round_heard_at: float | None = None
        self._streams = cachetools.LRUCache[str, _Stream](_MAX_BRIDGES)
        # This has the last heartbeat of each running bridge.
        self._last_beats = cachetools.TLRUCache[str, Heartbeat](
            _MAX_BRIDGES, lambda sender, beat, now: now + beat.longest_silence
        )
        self._owner = owner
        self._ask = ask
        self._name = secrets.token_hex(8)
        self._changed = threading.Condition()
        self._asked_at = self._outdated_until = -math.inf
        self._silent_at = time.monotonic() + Heartbeat(interval=0).longest_silence

    @property
    def are_expected(self) -> bool:
        """Whether this worker stands behind Nova, which it knows once it has heard a bridge.

        After a start it believes the ledger, but only until some host has reported.
        """
        summary = self._owner.summary
        return self.heard_at is not None or (summary.has_bridge and not len(summary.alive_at))

    @property
    def are_silent(self) -> bool:
        return self.are_expected and time.monotonic() > self._silent_at

    @property
    def are_behind(self) -> bool:
        """Whether the cache may be wrong about aggregates, even to a request that it can place."""
        return self.fresh_as_of < self._outdated_until

    @property
    def load_faults(self) -> list[str] | None:
        """What is wrong with the load from Prometheus, or None if no bridge reads it."""
        with self._changed:
            faults = {x.load_fault for x in self._last_beats.values() if x.load_fault is not None}
        return sorted(faults - {""}) if faults else None

    def note_aggregate_change(self) -> None:
        self._outdated_until = time.monotonic() + _MIRRORING_SECONDS

    def note_cast(self, cast: CastNumber) -> None:
        """Call this for each cast, before acting on it. A skipped number is a lost cast."""
        if cast.bridge:
            with self._changed:
                stream = self._stream_of(cast.bridge)
                if cast.cast_number > stream.next_number:
                    stream.open_gap()
                    stream.needs_asking = True
                stream.next_number = max(stream.next_number, cast.cast_number + 1)

    def note_unknown_report(self, cast: CastNumber) -> None:
        """The cast has changes to a report that we lack. Asking for that brings a round too."""
        if cast.bridge:
            with self._changed:
                self._stream_of(cast.bridge).open_gap()

    def take_need_of_round(self) -> bool:
        """Whether the bridges should be asked to publish everything. It says so once per loss."""
        with self._changed:
            lacking = [x for x in self._streams.values() if x.has_gap and x.needs_asking]
            for stream in lacking:
                stream.needs_asking = False
        return bool(lacking)

    def hear(self, beat: Heartbeat) -> None:
        """Note a bridge's heartbeat. The reports before it must have been posted to the owner."""
        with self._changed:
            self.heard_at = now = time.monotonic()
            self._silent_at = now + beat.longest_silence
            self.silent_cells = beat.silent_cells
            self._last_beats[beat.sender] = beat
            stream = self._stream_of(beat.sender)
            # Of a round that began before this worker was listening, it has only a part.
            has_whole_round = beat.ends_round and stream.is_followed
            stream.is_followed = True
            stream.has_gap &= not has_whole_round
            if not stream.has_gap:
                self.fresh_as_of = max(self.fresh_as_of, beat.answers.get(self._name, -math.inf))
            self._changed.notify_all()
        if has_whole_round:
            self._owner.post(self._note_round)
        if not self._owner.summary.has_bridge:
            self._owner.post(_note_bridge)

    def refresh(self, since: float, timeout: float = 30.0) -> None:
        """Wait for a refresh that began after `since`. Raises SchedulerUnavailable."""
        deadline = time.monotonic() + timeout
        while True:
            with self._changed:
                now = time.monotonic()
                if self.fresh_as_of >= since:
                    return
                if now > min(deadline, self._silent_at):
                    raise SchedulerUnavailable("The scheduler has no fresh news of Nova's hosts.")
                if self._asked_at >= max(since, now - _ASK_AGAIN_SECONDS):
                    self._changed.wait(self._asked_at + _ASK_AGAIN_SECONDS - now)
                    continue
                self._asked_at = now
            self._ask(self._name, now)

    def _stream_of(self, sender: str) -> _Stream:
        return self._streams.setdefault(sender, _Stream())

    def _note_round(self, cache: HostCache, now: float) -> None:
        """The owner runs this, so the round's reports are in the cache by then."""
        self.round_heard_at = time.monotonic()


def _note_bridge(cache: HostCache, now: float) -> None:
    cache.fleet_sizes.note_bridge()
