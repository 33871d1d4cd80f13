"""The maintenance runs, and the turn to move servers."""

from scheduler_worker.model.maintenance import OPEN_STAGES, HostProgress, MaintenanceRun, Turn
from scheduler_worker.model.records import RecordKey
from scheduler_worker.state.book import Book, R
from scheduler_worker.state.columns.table import Mask
from scheduler_worker.state.fleet.fleet import Fleet

_NEVER_TAKEN = Turn()


class _CountingBook(Book[R]):
    """A book with no index. Its `version` rises with every change."""

    version = 0

    def _reindex(self, changes: list[tuple[R | None, R | None]]) -> None:
        self.version += 1


class _TurnBook(_CountingBook[Turn]):
    kind = Turn


class _RunBook(_CountingBook[MaintenanceRun]):
    kind = MaintenanceRun


class _ProgressBook(_CountingBook[HostProgress]):
    kind = HostProgress


class Maintenance:
    def __init__(self, unsaved: set[RecordKey], fleet: Fleet) -> None:
        self._fleet = fleet
        self._turns = _TurnBook(unsaved)
        self.runs = _RunBook(unsaved)
        self._progress = _ProgressBook(unsaved)
        self.books = self._turns, self.runs, self._progress
        self._unfinished: Mask | None = None
        self._unfinished_as_of: tuple[int, ...] = ()

    @property
    def turn(self) -> Turn:
        return self._turns.get(_NEVER_TAKEN.id) or _NEVER_TAKEN

    def progress(self, run: MaintenanceRun, host: str) -> HostProgress:
        id = HostProgress.id_for(run.id, host)
        return self._progress.get(id) or HostProgress(id, run.id, host)

    def unfinished_nodes(self) -> Mask | None:
        """Returns the nodes that a run under way has not finished, or None if there is no such run.

        The result is cached, as every decision asks.
        """
        if not self.runs:
            return None
        versions = self.runs.version, self._progress.version, self._fleet.row_order
        if versions != self._unfinished_as_of:
            hosts = {host for run in self.runs for host in self._unfinished_hosts(run)}
            nodes = (node for node in self._fleet.nodes if node.host in hosts)
            self._unfinished = self._fleet.mask_of(nodes) if hosts else None
            self._unfinished_as_of = versions
        return self._unfinished

    def _unfinished_hosts(self, run: MaintenanceRun) -> list[str]:
        states = {host: self.progress(run, host).state for host in run.hosts}
        if not any(state in OPEN_STAGES for state in states.values()):
            return []
        return [host for host, state in states.items() if state != "done"]
