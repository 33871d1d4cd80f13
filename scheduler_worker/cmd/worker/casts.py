"""The casts that a worker sends: to the hosts, to the Nova bridges and to its peers."""

import contextlib
import time
from typing import Any

import msgspec
from msgspec.structs import asdict

from scheduler_worker.bus.rpc.transport import fanout
from scheduler_worker.bus.wire.changes import Address
from scheduler_worker.cmd.worker.peers import ANNOUNCE_SECONDS, Peer, PeerApi
from scheduler_worker.model.throttle import Throttle


class Casts:
    """`client` is oslo.messaging's. Only a probe raises if the broker is down."""

    def __init__(self, client: Any, bridge_topic: str, peer_topic: str) -> None:
        self._client = client
        self._bridge_topic = bridge_topic
        self._peer_topic = peer_topic
        self._announced: Peer | None = None
        self._announce_at = 0.0
        self._throttle = Throttle()

    def probe(self, topic: str, context: dict[str, Any]) -> None:
        """Every Nova service knows this cast too, so it does no harm on a shared topic."""
        target = {"topic": topic, "namespace": "baseapi", "version": "1.1"}
        fanout(self._client, "ping", {"arg": None}, context, **target)

    def ask_for_reports(self, topics: list[str]) -> None:
        for topic in topics:
            self._send("publish_service_capabilities", {}, topic=topic, version="2.0")

    def ask_for_whole_reports(self, publisher: Address, hosts: set[str]) -> None:
        try:
            client = self._client.prepare(**asdict(publisher), version="2.0", retry=2)
            client.cast({}, "send_whole", hosts=sorted(hosts))
        except Exception as error:
            self._throttle.warn("send_whole", "Could not ask for whole reports: %s", error)

    def ask_bridges(self, asker: str, asked_at: float) -> None:
        # The caller asks again each second, and fails its call if no bridge ever answers.
        with contextlib.suppress(Exception):
            arguments = {"asker": asker, "asked_at": asked_at}
            fanout(self._client, "refresh", arguments, topic=self._bridge_topic)

    def announce_if_due(self, worker: Peer) -> None:
        # A worker that waits to be admitted should hear at once that its ticket has been read.
        has_news = self._announced and self._announced.tickets != worker.tickets
        if (now := time.monotonic()) >= self._announce_at or has_news:
            self._announced, self._announce_at = worker, now + ANNOUNCE_SECONDS
            self._tell_peers("announce", worker=msgspec.to_builtins(worker))

    def say_goodbye(self) -> None:
        if self._announced:
            self._tell_peers("leave", name=self._announced.name)

    def _tell_peers(self, method: str, **arguments: Any) -> None:
        namespace, version = PeerApi.target.namespace, PeerApi.target.version
        self._send(method, arguments, topic=self._peer_topic, namespace=namespace, version=version)

    def _send(self, method: str, arguments: dict[str, Any], **target: Any) -> None:
        try:
            # A pooled connection finds out only now that the broker was restarted, so try again.
            fanout(self._client, method, arguments, retry=2, **target)
        except Exception as error:
            self._throttle.warn(method, "Could not send %s: %s", method, error)
