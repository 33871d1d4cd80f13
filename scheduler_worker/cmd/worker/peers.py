"""The workers of one topic tell each other who they are and which ledger they use."""

import time
from typing import Any

import msgspec
from oslo_messaging import Target

from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import Name, Value

ANNOUNCE_SECONDS = 1.0
WARMING_UP = "Warming up: taking no calls yet."
_MISSED_ANNOUNCEMENTS = 3
_FORGET_SECONDS = 20.0
_MAX_PEERS = 1_000


class Peer(Value, frozen=True):
    """A worker, as it announces itself to the others and as `status` shows it."""

    name: Name
    # Its RPC server name, which the workers of one machine may share.
    server: str = ""
    # None until the worker has reached its ledger.
    ledger_id: Name | None = None
    # What its `status` method would answer.
    status: dict[str, Any] = {}
    problems: tuple[str, ...] = ()
    # Seconds since the epoch, by the clock of the worker that heard it.
    last_heard: float = 0.0
    # Seconds until it will announce itself again.
    interval: float = 5.0
    takes_calls: bool = True
    is_warm: bool = True
    # Whether its ledger is the one that has the calls, and if so, the tickets that it read there.
    is_admitted: bool = False
    tickets: tuple[str, ...] = ()

    @property
    def hosts_up(self) -> int:
        count = self.status.get("hosts_up")
        return count if isinstance(count, int) else 0


class PeerApi:
    target = Target(namespace="peers", version="1.0")

    def __init__(self, peers: "Peers") -> None:
        self._peers = peers

    def announce(self, context: Any, worker: Any) -> None:
        self._peers.hear(parse(worker, Peer, "worker"))

    def leave(self, context: Any, name: Any) -> None:
        self._peers.forget(parse(name, str, "name"))


class Peers:
    """Written by the listener's thread alone, which swaps in a new dict; any thread may read."""

    def __init__(self, own_name: str, scheduler_topic: str) -> None:
        # A topic of its own, which a nova-scheduler beside these workers never sees.
        self.topic = f"{scheduler_topic}-workers"
        self._own_name = own_name
        self._heard: dict[str, Peer] = {}

    def current(self) -> list[Peer]:
        now = time.time()
        peers = (peer for peer in self._heard.values() if now - peer.last_heard <= _FORGET_SECONDS)
        return [_judged(peer, now - peer.last_heard) for peer in peers]

    def hear(self, peer: Peer) -> None:
        heard = {known.name: self._heard[known.name] for known in self.current()}
        if peer.name == self._own_name or (peer.name not in heard and len(heard) >= _MAX_PEERS):
            return
        heard[peer.name] = msgspec.structs.replace(peer, last_heard=time.time())
        self._heard = heard

    def forget(self, name: str) -> None:
        self._heard = {known: peer for known, peer in self._heard.items() if known != name}


def _judged(peer: Peer, silence: float) -> Peer:
    if silence <= _MISSED_ANNOUNCEMENTS * peer.interval:
        return peer
    problem = f"It has been silent for {silence:.0f} s."
    return msgspec.structs.replace(peer, problems=(problem,), takes_calls=False, is_admitted=False)
