"""Changes to the turn and to maintenance runs. Each is a job for the committer.

The worker only keeps these records. It is `scheduler-manage` that moves servers. A job may be run
again after a conflict, or sent again after a lost reply, so each is safe to repeat.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from scheduler_worker.model import limits
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.maintenance import (
    TURN_SECONDS,
    HostProgress,
    MaintenanceRun,
    StartedMove,
    Turn,
)
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft


def take_turn(draft: Draft, wanted: Turn) -> Turn:
    """Gives the turn to the holder of `wanted` if it is free. Returns the turn as it then is."""
    turn = draft.cache.maintenance.turn
    if turn.holder == wanted.holder or not turn.is_taken(draft.now):
        turn = replace(
            wanted, since=draft.now, expires_at=draft.now + TURN_SECONDS, moves=turn.moves
        )
        draft.add([turn])
    elif turn.gives_way and not (wanted.gives_way or turn.is_wanted):
        draft.add([turn := replace(turn, is_wanted=True)])
    return turn


def renew_turn(draft: Draft, holder: str, moves: tuple[StartedMove, ...] | None = None) -> Turn:
    """Extends the turn, or raises InvalidRequest if another command has had it meanwhile.

    A turn that has run out may be renewed, as long as nobody else has taken it.
    """
    turn = draft.cache.maintenance.turn
    if turn.holder != holder:
        other = f": {turn.description}" if turn.description else ""
        raise InvalidRequest(f"This command has lost its turn to move servers to another{other}.")
    moves = turn.moves if moves is None else moves
    draft.add([turn := replace(turn, expires_at=draft.now + TURN_SECONDS, moves=moves)])
    return turn


def end_turn(draft: Draft, holder: str) -> None:
    if (turn := draft.cache.maintenance.turn).holder == holder:
        draft.add([replace(turn, holder="", expires_at=0.0)])


def create_run(
    draft: Draft, holder: str, name: str, hosts: Sequence[str], where: Sequence[str]
) -> None:
    """Stores a new run. A run that has the name already is left as it is."""
    renew_turn(draft, holder)
    runs = draft.cache.maintenance.runs
    if runs.get(name):
        return
    if len(runs) >= limits.MAX_MAINTENANCE_RUNS:
        raise InvalidRequest(f"There are {len(runs)} runs already. Delete one that is over.")
    draft.add([MaintenanceRun(name, tuple(sorted(set(hosts))), draft.now, tuple(where))])


def note_progress(draft: Draft, holder: str, name: str, news: Sequence[HostProgress]) -> None:
    renew_turn(draft, holder)
    if strangers := {each.host for each in news}.difference(run_named(name, draft.cache).hosts):
        raise InvalidRequest(f"{min(strangers)!r} is not a host of the run {name!r}.")
    draft.add(news)


def delete_run(draft: Draft, name: str, deleted: list[MaintenanceRun]) -> None:
    """`deleted` outlasts a retry of the transaction, which would not find the run again."""
    maintenance = draft.cache.maintenance
    (run,) = deleted[:] = deleted or [run_named(name, draft.cache)]
    if (turn := maintenance.turn).run == name and turn.is_taken(draft.now):
        raise InvalidRequest(f"The run is being carried out. First stop {turn.description}.")
    draft.remove([run, *(maintenance.progress(run, host) for host in run.hosts)])


def run_named(name: str, cache: HostCache) -> MaintenanceRun:
    if (run := cache.maintenance.runs.get(name)) is None:
        raise InvalidRequest(f"No maintenance run is named {name!r}.")
    return run
