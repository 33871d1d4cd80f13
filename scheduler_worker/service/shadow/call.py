"""One call of Nova's, from its copy to its verdict."""

import dataclasses
import os
from concurrent.futures import Future

from scheduler_worker.model.bridge import ChosenNodes, NovaCall
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.request import Request


@dataclasses.dataclass(eq=False)
class Call:
    request: Request
    # When Nova began to handle the user's request, and when our copy of the call arrived.
    began_at: float
    copied_at: float
    id: str = dataclasses.field(default_factory=lambda: os.urandom(16).hex())
    # What we would have answered, if we were in a state to. A failure is given as a refusal.
    ours: Decision | None = None
    has_failed: bool = False
    seconds: float | None = None
    # Nova's answer, or None if we never learned it.
    theirs: Future[ChosenNodes | None] = dataclasses.field(default_factory=Future)
    # When to look for Nova's answer next, by `time.monotonic`.
    ask_at: float = 0.0

    @property
    def question(self) -> NovaCall:
        request = self.request
        # Nova keeps only a move within a cell.
        is_move = request.destination.cell_uuid is not None
        times = self.began_at, self.copied_at
        return NovaCall(request.instance_uuids, is_move, request.ignore_hosts, *times)
