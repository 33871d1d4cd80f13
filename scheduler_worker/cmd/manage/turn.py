"""The turn to move servers. It is a lease in the ledger, which one command has at a time."""

import contextlib
import functools
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.model.errors import InvalidRequest, SchedulerError
from scheduler_worker.model.maintenance import TURN_SECONDS, StartedMove
from scheduler_worker.model.parsing import parse

# Several renewals in a row may be lost before the turn runs out.
RENEW_SECONDS = TURN_SECONDS / 5
_POLL_SECONDS = 0.5


class Turn:
    """A turn that this command has. With no `workers` there is no ledger, and it stores nothing."""

    def __init__(
        self, workers: Workers | None, holder: str = "", inherited: Sequence[StartedMove] = ()
    ) -> None:
        self._workers = workers
        self.holder = holder
        self.inherited = inherited

    def record(self, moves: Sequence[StartedMove]) -> None:
        if self._workers:
            self._workers.renew_turn(self.holder, plain(moves))

    def is_wanted(self) -> bool:
        """Whether another command is waiting for this turn, which was taken with `gives_way`."""
        return self._workers is not None and self._workers.renew_turn(self.holder)


@contextlib.contextmanager
def taking_turn(
    workers: Workers,
    command: str,
    say: Callable[[str], None],
    run: str | None = None,
    gives_way: bool = False,
) -> Iterator[Turn]:
    """Has the turn until the block ends. Raises InvalidRequest if another command is using it.

    `command` is shown to other operators, so it must have no flags, which may hold secrets. If
    it `gives_way`, other commands wait for it, and it must end soon once the turn `is_wanted`.
    """
    holder = secrets.token_hex(8)
    # In a container, the user may have no name.
    user = os.environ.get("USER", f"user {os.getuid()}")
    description = f"`{command}` (process {os.getpid()} of {user} on {socket.gethostname()})"
    take = functools.partial(workers.take_turn, holder, description, run, gives_way)
    taken = _wait_for_turn(take, holder, say, gives_way)
    is_over = threading.Event()
    threading.Thread(target=_keep_renewing, args=(workers, holder, is_over), daemon=True).start()
    try:
        yield Turn(workers, holder, parse(taken.get("moves", []), list[StartedMove], "moves"))
    finally:
        is_over.set()
        # If this fails, the turn runs out by itself.
        with contextlib.suppress(SchedulerError):
            workers.end_turn(holder)


def _wait_for_turn(
    take: Callable[[], dict[str, Any]], holder: str, say: Callable[[str], None], gives_way: bool
) -> dict[str, Any]:
    """Takes the turn. If another command has it, waits for that one to give way or to lapse."""

    def will_be_given(turn: dict[str, Any]) -> bool:
        return bool(turn.get("is_wanted")) and not gives_way

    first = turn = take()
    if turn["holder"] != holder:
        say(f"The turn to move servers is taken by {turn['description']}.")
        if will_be_given(turn):
            say("That command will give way as soon as the moves that it has begun are done.")
        else:
            say(f"If that command has been killed, its turn ends within {TURN_SECONDS} s.")
    while turn["holder"] != holder:
        if turn["expires_at"] != first["expires_at"] and not will_be_given(turn):
            since = f"{datetime.fromtimestamp(turn['since'], UTC):%Y-%m-%d %H:%M} UTC"
            raise InvalidRequest(
                f"Only one command moves servers at a time. Wait for {turn['description']}, "
                f"which has had the turn since {since}, or stop it."
            )
        time.sleep(_POLL_SECONDS)
        turn = take()
    return turn


def _keep_renewing(workers: Workers, holder: str, is_over: threading.Event) -> None:
    def renew() -> None:
        # The command finds out for itself if it has lost the turn, before its next step.
        with contextlib.suppress(SchedulerError):
            workers.renew_turn(holder)

    # Each call has a thread, as one that a frozen worker has taken would hold up the next.
    while not is_over.wait(RENEW_SECONDS):
        threading.Thread(target=renew, daemon=True).start()
