"""What the ledger keeps for commands that move servers: only what Nova cannot tell them.

This is a stored format, so add fields only with defaults.
"""

from typing import Literal

from scheduler_worker.model.report import MoveKind
from scheduler_worker.model.value import Name, Value

# A turn lasts this long unless its holder renews it, so a killed command's turn soon ends.
TURN_SECONDS = 20

HostStage = Literal["waiting", "emptying", "running", "done", "skipped", "failed"]
# A run is under way for as long as one of its hosts is at one of these stages.
OPEN_STAGES = ("waiting", "emptying", "running")


class StartedMove(Value, frozen=True):
    """A move that a command has asked Nova for, and has not seen to its end."""

    instance: Name
    source: Name
    target: Name
    kind: MoveKind | None = None


class Turn(Value, frozen=True, omit_defaults=True):
    """The right to move servers, which one command has at a time."""

    # The command made this id up. It is empty once the command has given the turn back.
    holder: str = ""
    # This tells an operator which command that is, and where it runs.
    description: str = ""
    # The command is carrying out the maintenance run of this name, if any.
    run: str | None = None
    since: float = 0.0
    expires_at: float = 0.0
    # If the command is killed, the next one finishes these. Nova cannot say whose they are, and a
    # cold migration that is somebody else's must not be confirmed.
    moves: tuple[StartedMove, ...] = ()
    # A command that gives way starts no more moves once another is waiting for the turn.
    gives_way: bool = False
    is_wanted: bool = False
    id: str = "turn"

    def is_taken(self, now: float) -> bool:
        return now < self.expires_at


class MaintenanceRun(Value, frozen=True, omit_defaults=True):
    """The hosts that are each to be emptied and given to a command. Its id is its name."""

    id: str
    hosts: tuple[str, ...]
    created_at: float
    # The hosts were chosen by these conditions, each in the form KEY=VALUE.
    where: tuple[str, ...] = ()


class HostProgress(Value, frozen=True, omit_defaults=True):
    """How far a run has come with one of its hosts. A host with no such record is waiting."""

    id: str
    run: str
    host: str
    state: HostStage = "waiting"
    reason: str = ""
    # The command has succeeded, so it is not run again while the host is awaited.
    has_run: bool = False

    @staticmethod
    def id_for(run: str, host: str) -> str:
        # Either name may contain the separator, so the length says where the first one ends.
        return f"{len(run)}:{run}:{host}"
