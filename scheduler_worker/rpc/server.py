"""The RPC server: casts run in order on the listener's thread, and calls in a bounded pool."""

import contextlib
import re
import threading
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from oslo_context.context import RequestContext
from oslo_messaging._drivers import amqpdriver

from scheduler_worker.model import limits
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.rpc import afterwards, failures
from scheduler_worker.rpc.dispatch import dispatch
from scheduler_worker.rpc.listener import Listener
from scheduler_worker.rpc.message import Message
from scheduler_worker.rpc.pool import Pool
from scheduler_worker.rpc.warnings import Throttle

_REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_HEARTBEAT_TICK_SECONDS = 0.25
_TOO_OLD = "The call waited so long that its caller may be gone."


class Server:
    """`endpoints` is read for each message, so its owner may replace the contents."""

    def __init__(
        self,
        transport: Any,
        topic: str,
        name: str,
        endpoints: Sequence[object],
        other_fanouts: Sequence[str] = (),
    ) -> None:
        self.listener = Listener(transport, topic, name, self._accept, other_fanouts)
        self._endpoints = endpoints
        self._replies = _Replies(transport)
        threads = max(1, transport.conf.executor_thread_pool_size)
        self._calls = Pool(f"call-{topic}", threads, limits.MAX_WAITING_CALLS)
        # Sending even a refusal can block, which the listener's thread must not.
        self._refusals = Pool(f"refuse-{topic}", 2, limits.MAX_WAITING_CALLS)
        self._throttle = Throttle()

    def start(self) -> None:
        self._replies.start()
        self.listener.start()

    def stop(self, timeout: float) -> bool:
        """Answer the calls that were accepted. Returns False if time ran out."""
        deadline = time.monotonic() + timeout
        self.listener.stop(timeout)
        pools = self._calls, self._refusals
        drained = [pool.drain(deadline - time.monotonic()) for pool in pools]
        self._replies.stop()
        return all(drained)

    def _accept(self, message: Message) -> None:
        if not message.is_call:
            try:
                dispatch(self._endpoints, message)
            except Exception as error:
                self._log_failure(message, error)
            return
        reply = self._replies.open(message)
        if not self._calls.submit(lambda: self._answer(message, reply)):
            busy = SchedulerUnavailable("The scheduler has too many calls waiting.")
            if not self._refusals.submit(lambda: self._fail(message, reply, busy)):
                self._replies.forget(reply)

    def _answer(self, message: Message, reply: Any) -> None:
        _tag_log_lines(message)
        with afterwards.replying():
            try:
                if message.age() > message.patience:
                    raise SchedulerUnavailable(_TOO_OLD)
                result = dispatch(self._endpoints, message)
            except Exception as error:
                self._fail(message, reply, error)
            else:
                self._send(message, reply, result)

    def _fail(self, message: Message, reply: Any, error: Exception) -> None:
        if not isinstance(error, NoValidHost):
            self._log_failure(message, error)
        self._send(message, reply, failure=failures.for_the_wire(error))

    def _send(self, message: Message, reply: Any, result: Any = None, failure: Any = None) -> None:
        self._replies.forget(reply)
        try:
            reply.reply(result, failure)
        except Exception as error:
            self._throttle.warn("reply", "Could not reply to %r", message, cause=error)

    def _log_failure(self, message: Message, error: Exception) -> None:
        is_explained = failures.is_expected(error) and error.__cause__ is None
        self._throttle.warn(
            (repr(message), type(error).__name__, str(error)[:40]),
            "Could not serve %r: %s: %.500r",
            message,
            type(error).__name__,
            str(error),
            cause=None if is_explained else error,
        )


class _Replies:
    """The replies that are owed. Callers that monitor their calls get heartbeats meanwhile."""

    def __init__(self, transport: Any) -> None:
        self._listener = SimpleNamespace(driver=transport._driver)
        self._gone_callers = amqpdriver.ObsoleteReplyQueuesCache()
        self._heartbeats_due: dict[Any, float] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._send_heartbeats, name="heartbeats", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def open(self, message: Message) -> Any:
        """The library's handle for answering this call."""
        reply = amqpdriver.AMQPIncomingMessage(
            listener=self._listener,
            ctxt={},
            message={},
            unique_id=message.unique_id,
            msg_id=message.msg_id,
            reply_q=message.reply_queue,
            client_timeout=message.patience,
            obsolete_reply_queues=self._gone_callers,
            message_operations_handler=None,
        )
        if message.monitor_timeout:
            with self._lock:
                # One that has waited in the broker may have used up most of its patience.
                self._heartbeats_due[reply] = 0 if message.was_waiting else _next_heartbeat(reply)
        return reply

    def forget(self, reply: Any) -> None:
        with self._lock:
            self._heartbeats_due.pop(reply, None)

    def _send_heartbeats(self) -> None:
        while not self._stopping.wait(_HEARTBEAT_TICK_SECONDS):
            now = time.monotonic()
            with self._lock:
                due = [reply for reply, at in self._heartbeats_due.items() if at <= now]
                self._heartbeats_due.update((reply, _next_heartbeat(reply)) for reply in due)
            for reply in due:
                # The caller is gone or reconnecting. The reply itself will find out which.
                with contextlib.suppress(Exception):
                    reply.heartbeat()


def _next_heartbeat(reply: Any) -> float:
    return time.monotonic() + float(reply.client_timeout) / 3


def _tag_log_lines(message: Message) -> None:
    """oslo.log prints this thread's latest context, which gets the caller's ids and no more."""
    ids: dict[str, Any] = {
        name: value
        for name in ("request_id", "global_request_id")
        if isinstance(value := message.context.get(name), str) and _REQUEST_ID.fullmatch(value)
    }
    RequestContext(**ids)
