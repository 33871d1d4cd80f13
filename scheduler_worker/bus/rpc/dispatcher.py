"""What happens to a message around oslo.messaging's own dispatcher.

Casts run in order on the listener's thread. Calls wait for a thread in a queue of bounded length,
and their callers get heartbeats meanwhile.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Annotated, Any, Protocol

import cachetools
import msgspec
import oslo_messaging
from oslo_context.context import RequestContext

from scheduler_worker.bus.rpc import after_reply, failures
from scheduler_worker.bus.rpc.arrival import arrived_at
from scheduler_worker.bus.wire.objects import seconds
from scheduler_worker.bus.wire.reply import fits_a_message
from scheduler_worker.model import limits
from scheduler_worker.model.errors import InvalidRequest, SchedulerUnavailable
from scheduler_worker.model.priority import Urgency, give_way, precedence

# These methods wait for nothing, so they have threads of their own, which decisions cannot use up.
_QUICK_METHODS = ("status", "ping", "oslo_rpc_server_ping")
# Somebody is waiting for a server to be built, so other work gives way to these.
_URGENCY = {"select_destinations": Urgency.ONE_REQUEST, "select_many": Urgency.MANY_REQUESTS}
_REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_TICK_SECONDS = 0.25
_CLOSED_POLL_SECONDS = 0.05
# A backlog arrives with no pause as long as this.
_BACKLOG_SECONDS = 3.0
# oslo.messaging's default for `rpc_response_timeout`.
_USUAL_PATIENCE = 60.0
# A sender repeats a message when the broker's confirmation is lost.
_REMEMBERED_IDS = 10_000


class _Header(msgspec.Struct):
    # The library would take an endpoint's `target` for a method.
    method: Annotated[str, msgspec.Meta(pattern=r"^(?!target$)\w{1,100}$")]
    namespace: str | None = None
    version: Annotated[str, msgspec.Meta(pattern=r"^\d{1,9}(\.\d{1,9}){1,2}$")] = "1.0"
    args: dict[str, Any] = {}


class Permit(Protocol):
    """Whether this process may serve the topic. While neither is true, that is being found out."""

    @property
    def is_admitted(self) -> bool: ...

    @property
    def standby(self) -> str | None:
        """Why this process may not serve the topic, if that is settled."""


class _Unconditional:
    is_admitted = True
    standby = None


ALWAYS: Permit = _Unconditional()


@dataclasses.dataclass
class _Call:
    sent_at: float
    # Seconds of silence after which the caller gives up.
    patience: float
    heartbeat_at: float
    is_refused: bool = False


class _Pool(ThreadPoolExecutor):
    """futurist's has a bounded queue too, but takes turns among all its threads, which is slow."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, "call")
        self._places = threading.Semaphore(threads + limits.MAX_WAITING_CALLS)

    def admit(self, job: Callable[[], None]) -> bool:
        """Queue the job and return True, unless too many are waiting."""
        if has_room := self._places.acquire(blocking=False):
            self.submit(job).add_done_callback(lambda _: self._places.release())
        return has_room


class _LibraryDispatcher(oslo_messaging.RPCDispatcher):  # type: ignore[misc]
    """The library's constructor would warn of our endpoints, as one is its own `PingEndpoint`."""

    def __init__(self, endpoints: Sequence[object]) -> None:
        super().__init__([], None)
        self.endpoints = endpoints


class Dispatcher:
    """Only quick calls are served unless `is_open` is set and the `permit` admits this process."""

    def __init__(
        self,
        endpoints: Sequence[object],
        threads: int,
        is_open: threading.Event | None,
        permit: Permit,
    ) -> None:
        self._backlog = 0
        self._backlog_ends_at = 0.0
        self.replace_endpoints(endpoints)
        self._is_open = is_open
        self._permit = permit
        self._pool, self._quick_pool = _Pool(max(threads, 1)), _Pool(max(threads, 1))
        self._recent = cachetools.FIFOCache[object, None](_REMEMBERED_IDS)
        self._calls: dict[Any, _Call] = {}
        self._stopping = threading.Event()
        self._heartbeats = threading.Thread(target=self._send_heartbeats, daemon=True)

    def replace_endpoints(self, endpoints: Sequence[object]) -> None:
        """Calls that are being served finish on the old endpoints."""
        self._library = _LibraryDispatcher(endpoints)

    def expect_backlog(self, calls: int) -> None:
        """Note how many calls waited in the broker for this server. Their callers may be gone."""
        self._backlog, self._backlog_ends_at = calls, time.monotonic() + _BACKLOG_SECONDS

    def accept(self, incoming: Any, serve: Callable[[], None]) -> None:
        """On the listener's thread. `serve` is the library's: it dispatches, and then replies."""
        if isinstance(incoming.unique_id, str):
            if incoming.unique_id in self._recent:
                return
            self._recent[incoming.unique_id] = None
        monitor_timeout, incoming.client_timeout = incoming.client_timeout, None
        if not incoming.reply_q:
            serve()
            return

        call = self._calls[incoming] = self._open(incoming, monitor_timeout)
        is_quick = incoming.message.get("method") in _QUICK_METHODS
        # Sending even a refusal can block, which the listener's thread must not.
        for pool in (self._quick_pool,) if is_quick else (self._pool, self._quick_pool):
            if pool.admit(functools.partial(self._answer, incoming, serve, time.monotonic())):
                return
            call.is_refused = True
        del self._calls[incoming]

    def dispatch(self, incoming: Any) -> Any:
        try:
            if call := self._calls.get(incoming):
                self._admit(incoming, call)
            result = self._run(incoming)
            if call and not fits_a_message(result):
                raise InvalidRequest(
                    f"The reply is over the limit of {limits.MAX_REPLY_BYTES} bytes."
                )
            return result
        except Exception as error:
            failures.log(incoming.message.get("method"), error)
            expected = oslo_messaging.ExpectedException()
            expected.exc_info = failures.for_the_wire(error)
            raise expected from None

    def drain(self, timeout: float) -> bool:
        """Answer the calls that were accepted. Returns False if time ran out."""
        self._stopping.set()
        deadline = time.monotonic() + timeout
        while self._calls and time.monotonic() < deadline:
            time.sleep(0.01)
        for pool in self._pool, self._quick_pool:
            pool.shutdown(wait=False)
        return not self._calls

    def _open(self, incoming: Any, monitor_timeout: object) -> _Call:
        call = _Call(time.monotonic(), _USUAL_PATIENCE, math.inf)
        if call.sent_at > self._backlog_ends_at:  # Other workers took the rest.
            self._backlog = 0
        self._backlog_ends_at = call.sent_at + _BACKLOG_SECONDS
        if isinstance(monitor_timeout, int | float) and 0 < monitor_timeout < math.inf:
            call.patience = monitor_timeout
            # A call that has waited in the broker may have used up most of its patience.
            call.heartbeat_at = 0 if self._backlog else call.sent_at + call.patience / 3
            if self._heartbeats.ident is None:
                self._heartbeats.start()
        if self._backlog:
            self._backlog -= 1
            # A message has no time of sending. Its context's is earlier, and by another clock.
            with contextlib.suppress(KeyError, TypeError, ValueError):
                made_at = seconds(datetime.fromisoformat(incoming.ctxt["timestamp"]))
                call.sent_at -= max(time.time() - made_at, 0)
        return call

    def _answer(self, incoming: Any, serve: Callable[[], None], accepted_at: float) -> None:
        arrived_at.set(accepted_at)
        _tag_log_lines(incoming.ctxt)
        try:
            urgency = _URGENCY.get(str(incoming.message.get("method")), Urgency.NONE)
            with after_reply.replying(), precedence(urgency):
                give_way()
                serve()
        finally:
            del self._calls[incoming]

    def _admit(self, incoming: Any, call: _Call) -> None:
        if call.is_refused:
            raise SchedulerUnavailable("The scheduler has too many calls waiting.")
        deadline = call.sent_at + call.patience
        while (why := self._why_closed()) and incoming.message.get("method") not in _QUICK_METHODS:
            if self._permit.standby or self._stopping.is_set() or time.monotonic() > deadline:
                raise SchedulerUnavailable(why)
            time.sleep(_CLOSED_POLL_SECONDS)
        if time.monotonic() > deadline:
            raise SchedulerUnavailable("The call waited so long that its caller may be gone.")

    def _why_closed(self) -> str | None:
        if not self._permit.is_admitted:
            return "This worker is standing by, as another may use a different ledger."
        if self._is_open and not self._is_open.is_set():
            return "The scheduler is waiting for its hosts to report."
        return None

    def _run(self, incoming: Any) -> Any:
        try:
            header = msgspec.convert(dict(incoming.message), _Header)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"not an RPC message: {error}") from None
        try:
            return self._library.dispatch(incoming)
        except TypeError:
            # Checking the names only after a failure keeps the cost off good messages.
            self._check_names(header)
            raise

    def _check_names(self, header: _Header) -> None:
        for endpoint in self._library.endpoints:
            target = getattr(endpoint, "target", oslo_messaging.Target())
            is_same_major = (target.version or "1").split(".")[0] == header.version.split(".")[0]
            method = getattr(endpoint, header.method, None)
            if method and is_same_major and target.namespace == header.namespace:
                try:
                    inspect.signature(method).bind({}, **header.args)
                except TypeError as error:
                    raise InvalidRequest(f"{header.method}: {error!s:.200}") from None

    def _send_heartbeats(self) -> None:
        """The library's heartbeats start only once a call has a thread, and can leak threads."""
        while not self._stopping.is_set() or self._calls:
            time.sleep(_TICK_SECONDS)
            for incoming, call in self._calls.copy().items():
                if call.heartbeat_at <= (now := time.monotonic()):
                    call.heartbeat_at = now + call.patience / 3
                    # The caller is gone or reconnecting. The reply itself will find out which.
                    with contextlib.suppress(Exception):
                        incoming.heartbeat()


def _tag_log_lines(context: dict[str, Any]) -> None:
    """oslo.log prints this thread's latest context, which gets the caller's ids and no token."""
    ids: dict[str, Any] = {
        name: value
        for name in ("request_id", "global_request_id")
        if isinstance(value := context.get(name), str) and _REQUEST_ID.fullmatch(value)
    }
    RequestContext(**ids)
