"""Remembers what has become of each move, so that the next plan can learn from it."""

from collections import Counter
from collections.abc import Iterable

from scheduler_worker.openstack.compute.transfer import State, Transfer
from scheduler_worker.planning.moves.plan import PlannedMove
from scheduler_worker.planning.moves.restrictions import Setbacks

# A server is tried, or moved, at most this many times for one goal. That is why every goal ends.
MOST_TRIES = 3


class Attempts:
    def __init__(self) -> None:
        self.done: list[PlannedMove] = []
        self.given_up: dict[str, str] = {}
        self._tries: Counter[str] = Counter()
        self._failed_targets: dict[str, frozenset[str]] = {}

    @property
    def setbacks(self) -> Setbacks:
        return Setbacks(self._failed_targets, self.given_up)

    def note(self, wave: Iterable[Transfer]) -> None:
        for transfer in wave:
            uuid, target = transfer.move.instance, transfer.move.target
            if transfer.state is State.DONE:
                self.done.append(transfer.move)
                reason = f"it has been moved {MOST_TRIES} times already"
            elif transfer.state is State.FAILED:
                self._failed_targets[uuid] = self._failed_targets.get(uuid, frozenset()) | {target}
                reason = f"its last move failed: {transfer.detail}"
            else:
                continue
            self._tries[uuid] += 1
            if transfer.is_final or self._tries[uuid] >= MOST_TRIES:
                self.given_up[uuid] = reason

    def forgive_targets(self) -> bool:
        """Lets servers be sent again to where they have failed to go. Tells if that is a change."""
        could_help = bool(self._failed_targets.keys() - self.given_up.keys())
        self._failed_targets = {}
        return could_help
