"""Lets only the workers of one ledger take a topic's calls.

The broker keeps a roll of the workers that are admitted. A worker that joins it and finds itself
alone is admitted. Any other must prove that it shares the ledger of those before it: it writes a
random ticket there, and waits until one of them announces that it has read it. Comparing the
ledgers' ids would not do, since a restored copy has the id of the original.

No clocks are compared, and two workers that join together cannot both find themselves alone.
"""

import contextlib
import functools
import math
import random
import secrets
import threading
import time

from oslo_config import cfg

from scheduler_worker.bus.rpc.roll import HEARTBEAT_SECONDS, Roll
from scheduler_worker.cmd.worker.peers import Peer, Peers
from scheduler_worker.conf.history import own_topic
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.service.scheduler import Scheduler

# How long the roll must be empty before another ledger takes over. The workers that were on it may
# only be restarting, or reconnecting to the broker.
GRACE_SECONDS = 10.0
# How long a worker waits for its ticket to be announced, which usually takes a second or two.
PROOF_SECONDS = 10.0
# A worker that was frozen for longer may have been struck off, and must ask before it serves.
TRUST_SECONDS = HEARTBEAT_SECONDS / 2
_CONFIRM_SECONDS = 1.0
_STEP_SECONDS = 0.1
_RETRY_SECONDS = 0.5

_OTHER_LEDGER = (
    "Standing by: worker {name!r} takes the calls, on another ledger. "
    "Give all workers the same [ledger] connection."
)
_NO_PROOF = (
    "Standing by: worker {name!r} takes the calls, and has not seen what this one wrote to the "
    "ledger. One of the two has a copy of the other's ledger, or cannot reach its own."
)
_NOT_HEARD = "Standing by: another worker has the calls, and does not say which ledger it uses."
_IN_GRACE = "Standing by for some seconds more, in case the worker that took the calls comes back."


class Admission:
    """Runs on a thread of its own. Any thread may read `is_admitted`, `standby` and `tickets`."""

    def __init__(self, conf: cfg.ConfigOpts, scheduler: Scheduler, peers: Peers) -> None:
        # Why this worker must leave the calls to others, in words for operators.
        self.standby: str | None = None
        self._open_roll = functools.partial(Roll.open, conf, f"{own_topic(conf)}-admitted")
        self._scheduler = scheduler
        self._peers = peers
        self._trusted_until = self._grace_ends_at = -math.inf
        self._unheard_since = math.inf
        # Whether the calls were last this worker's, so that it is the one that others wait for.
        self._is_incumbent = False
        # How often the ledger had been replaced or set back when the worker last applied.
        self._rewinds = 0
        self._throttle = Throttle()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="admission", daemon=True)

    @property
    def is_admitted(self) -> bool:
        return time.monotonic() < self._trusted_until and self._has_same_ledger

    @property
    def tickets(self) -> tuple[str, ...]:
        """The tickets that this worker has read in the ledger. Only an admitted worker has any."""
        tickets = self._scheduler.summary.tickets
        return tickets if self.is_admitted else ()

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    @property
    def _has_same_ledger(self) -> bool:
        return self._scheduler.summary.rewinds == self._rewinds

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                with self._open_roll() as roll:
                    while not self._stopping.is_set():
                        self._apply(roll)
                        # Two workers that joined together both leave. This keeps them apart.
                        self._stopping.wait(random.uniform(0.5, 1.5) * _STEP_SECONDS)
            except Exception as error:
                self._throttle.warn(
                    str(error), "Cannot ask the broker who takes the calls: %s", error
                )
                self._stopping.wait(_RETRY_SECONDS)
                if not self._is_incumbent:
                    self._begin_grace()

    def _apply(self, roll: Roll) -> None:
        """Try once to be admitted, and stay for as long as that lasts."""
        self._rewinds = self._scheduler.summary.rewinds
        is_empty, admitted = not roll.count(), self._admitted_peer()
        if is_empty or admitted:
            self._unheard_since = math.inf
        if is_empty:
            self._apply_as_first(roll)
        elif not admitted:
            self._unheard_since = min(self._unheard_since, time.monotonic())
            if time.monotonic() - self._unheard_since > PROOF_SECONDS:
                self.standby = _NOT_HEARD
        elif self._has_other_ledger(admitted):
            self._stand_by(_OTHER_LEDGER, admitted)
            roll.watch(_RETRY_SECONDS)
        else:
            self._apply_beside(admitted, roll)

    def _apply_as_first(self, roll: Roll) -> None:
        if time.monotonic() < self._grace_ends_at:
            self.standby = self.standby and _IN_GRACE
            return
        with roll.joined():
            if roll.count() <= 1:
                self._stay(roll)

    def _apply_beside(self, admitted: Peer, roll: Roll) -> None:
        """Join the roll before writing the ticket, so no other ledger can take over in between."""
        ticket, deadline = secrets.token_hex(6), time.monotonic() + PROOF_SECONDS
        with roll.joined():
            # If the ledger is down, the ticket will not be announced, and that is the answer.
            with contextlib.suppress(SchedulerUnavailable):
                self._scheduler.record_ticket(ticket)
            while (peer := self._admitted_peer()) and not self._has_other_ledger(peer):
                if self._stopping.is_set() or roll.count() <= 1:
                    return
                if any(ticket in each.tickets for each in self._peers.current()):
                    self._stay(roll)
                    return
                if time.monotonic() > deadline:
                    self._stand_by(_NO_PROOF, admitted)
                    return
                if self.standby:
                    self._begin_grace()
                roll.watch(_STEP_SECONDS)

    def _stay(self, roll: Roll) -> None:
        """Stay admitted until the worker stops, or its ledger is replaced or set back."""
        self._is_incumbent, self._grace_ends_at = True, -math.inf
        confirm_at = 0.0
        try:
            while not self._stopping.is_set() and self._has_same_ledger:
                if (now := time.monotonic()) >= confirm_at:
                    roll.count()
                    self._trusted_until, confirm_at = now + TRUST_SECONDS, now + _CONFIRM_SECONDS
                    self.standby = None
                roll.watch(_STEP_SECONDS)
        finally:
            self._trusted_until = -math.inf

    def _stand_by(self, reason: str, admitted: Peer) -> None:
        self.standby = reason.format(name=admitted.name)
        self._is_incumbent = False
        self._begin_grace()

    def _begin_grace(self) -> None:
        self._grace_ends_at = time.monotonic() + GRACE_SECONDS

    def _admitted_peer(self) -> Peer | None:
        admitted = (peer for peer in self._peers.current() if peer.is_admitted)
        return min(admitted, key=lambda peer: peer.name, default=None)

    def _has_other_ledger(self, peer: Peer) -> bool:
        """Different ids prove that the ledgers differ, which spares the wait for a ticket."""
        ids = {self._scheduler.ledger.id, peer.ledger_id}
        return len(ids - {None}) == 2
