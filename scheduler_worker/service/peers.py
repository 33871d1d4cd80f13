"""The workers of one topic tell each other who they are and which ledger they use."""

import time
from typing import Any

import msgspec
from oslo_messaging import Target

from scheduler_worker.model.value import Name, Value
from scheduler_worker.wire.objects import parse

ANNOUNCE_SECONDS = 5.0
_SILENT_SECONDS = 4 * ANNOUNCE_SECONDS
_MAX_PEERS = 1_000


class Peer(Value, frozen=True):
    """These fields travel between workers, maybe of different releases: add only."""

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
        # A newcomer is answered at once, so that it need not wait for the next round.
        self.has_newcomer = False

    def current(self) -> list[Peer]:
        oldest = time.time() - _SILENT_SECONDS
        return [peer for peer in self._heard.values() if peer.last_heard >= oldest]

    def hear(self, peer: Peer) -> None:
        heard = {known.name: known for known in self.current()}
        is_new = peer.name not in heard
        if peer.name == self._own_name or (is_new and len(heard) >= _MAX_PEERS):
            return
        heard[peer.name] = msgspec.structs.replace(peer, last_heard=time.time())
        self._heard = heard
        self.has_newcomer |= is_new

    def forget(self, name: str) -> None:
        self._heard = {peer.name: peer for peer in self.current() if peer.name != name}
