"""A log line and a measurement for every decision, and a memory of the latest refusals."""

import collections
import contextlib
import logging
import threading
import time

import msgspec

from scheduler_worker.bus.rpc.after_reply import after_reply
from scheduler_worker.model.decision import Decision, Select
from scheduler_worker.model.demand import GROUP_PREFIXES, why_passed_over
from scheduler_worker.model.errors import NoValidHost, SchedulerError, SchedulerUnavailable
from scheduler_worker.model.refusal import Step
from scheduler_worker.model.request import Request
from scheduler_worker.model.text import abridged
from scheduler_worker.model.throttle import WINDOW_SECONDS, Throttle
from scheduler_worker.planning.explain.explanation import unread_hints
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.monitoring.metrics import Metrics
from scheduler_worker.service.scheduler import Refused, Scheduler

LOG = logging.getLogger(__name__)

KEPT_REFUSALS = 200
_KEPT_REFUSAL_BYTES = 32 << 20
# What one project's refusals may add to the log in a minute. It is some 200 ordinary lines.
_LOGGED_REFUSAL_BYTES = 64 << 10
_LISTED_INSTANCES = 5


class _Refusals:
    """The latest refused requests, and how much of the log each project's have taken lately."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: collections.deque[tuple[Request, int]] = collections.deque()
        self._kept_bytes = 0
        self._logged_bytes: collections.Counter[str | None] = collections.Counter()
        self._window_ends = 0.0

    def keep(self, request: Request) -> None:
        size = len(msgspec.json.encode((request.nova_spec, request.instance_uuids)))
        with self._lock:
            self._kept.append((request, size))
            self._kept_bytes += size
            while len(self._kept) > KEPT_REFUSALS or self._kept_bytes > _KEPT_REFUSAL_BYTES:
                self._kept_bytes -= self._kept.popleft()[1]

    def newest_first(self) -> list[Request]:
        with self._lock:
            return [request for request, _ in reversed(self._kept)]

    def may_log(self, project_id: str | None) -> bool:
        with self._lock:
            if (now := time.monotonic()) >= self._window_ends:
                self._window_ends = now + WINDOW_SECONDS
                self._logged_bytes.clear()
            return self._logged_bytes[project_id] < _LOGGED_REFUSAL_BYTES

    def note_logged(self, project_id: str | None, text: str) -> None:
        with self._lock:
            self._logged_bytes[project_id] += len(text.encode())


class Journal:
    """Lasts as long as the worker, whereas what it wraps is replaced on each reload."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.metrics = Metrics(scheduler)
        self._scheduler = scheduler
        self._refusals = _Refusals()
        self._throttle = Throttle()

    def wrap(self, select: Select, inspector: Inspector, since: float | None = None) -> Select:
        """`since` is the `perf_counter` at which the deciding began, if that was earlier."""

        def recorded(request: Request) -> Decision:
            started = since or time.perf_counter()
            try:
                if request.hints:
                    self._warn_of_unread_hints(request)
                for key in request.flavor.extra_specs:
                    if key.startswith(GROUP_PREFIXES):
                        self._warn_if_passed_over(request, key)
                decision = select(request)
            except NoValidHost as refusal:
                steps = refusal.decision.steps if isinstance(refusal, Refused) else ()
                self.metrics.refused(request, steps, time.perf_counter() - started)
                self._refusals.keep(request)
                reason = refusal.reason
                if isinstance(refusal, Refused) and refusal.decision.holds:
                    reason += f" In the way: hold {', '.join(refusal.decision.holds)}."
                after_reply(lambda: self._log_refusal(request, reason, steps, inspector))
                raise
            except Exception as error:  # which the RPC server logs
                result = "unavailable" if isinstance(error, SchedulerUnavailable) else "error"
                self.metrics.decided(result, time.perf_counter() - started)
                raise
            seconds = time.perf_counter() - started
            self.metrics.decided("placed", seconds)
            if LOG.isEnabledFor(logging.INFO):
                after_reply(lambda: _log(request, _placement(request, decision, seconds)))
            return decision

        return recorded

    def refused_request(self, name: str) -> Request | None:
        """The latest refused request with this request id or instance UUID."""
        for request in self._refusals.newest_first():
            if name == request.request_id or name in request.instance_uuids:
                return request
        return None

    def _log_refusal(
        self, request: Request, reason: str, steps: tuple[Step, ...], inspector: Inspector
    ) -> None:
        """A refusal costs a tenant no quota, so nothing else limits how many there are."""
        project_id = request.project_id
        if self._refusals.may_log(project_id):
            text = abridged(_refusal(request, reason, steps, inspector))
            self._refusals.note_logged(project_id, text)
            _log(request, text)
        else:
            message = "Project %s is refused too often to log each time: see 'history list'"
            self._throttle.warn(("refusals", project_id), message, project_id)

    def _warn_if_passed_over(self, request: Request, key: str) -> None:
        value = request.flavor.extra_specs[key]
        if why := why_passed_over(key, value):
            message = "Request %s: ignoring the extra spec %.100r = %.100r: %s"
            self._throttle.warn((key, why), message, _request_id(request), key, value, why)

    def _warn_of_unread_hints(self, request: Request) -> None:
        for hint in unread_hints(self._scheduler.engine, request):
            self._throttle.warn(
                hint,
                "Request %s: no enabled plug-in is known to read the scheduler hint %.100r",
                _request_id(request),
                hint,
            )


def _log(request: Request, text: str) -> None:
    LOG.info("Request %s: %s", _request_id(request), abridged(text))


def _request_id(request: Request) -> str:
    return abridged(request.request_id or "without an id", 100)


def _placement(request: Request, decision: Decision, seconds: float) -> str:
    shown = zip(request.instance_uuids[:_LISTED_INSTANCES], decision.selections, strict=False)
    places = ", ".join(f"{uuid} on {choices[0].host}" for uuid, choices in shown)
    return f"placed {places}{_others(request)} in {seconds * 1000:.1f} ms"


def _refusal(request: Request, reason: str, steps: tuple[Step, ...], inspector: Inspector) -> str:
    instances = ", ".join(request.instance_uuids[:_LISTED_INSTANCES]) + _others(request)
    demand = " ".join(f"{name}={amount}" for name, amount in request.demand.resources.items())
    text = f"refused {instances} ({demand}) of project {request.project_id}: {reason}"
    if steps:
        with contextlib.suppress(SchedulerError):  # the refusal is worth a line regardless
            misses = [
                f"{miss.host}: {miss.reasons[0].reason}" for miss in inspector.last_to_go(request)
            ]
            text += f" Nearest: {'; '.join(misses)}." if misses else ""
    return text


def _others(request: Request) -> str:
    unlisted = len(request.instance_uuids) - _LISTED_INSTANCES
    return f" and {unlisted} more" if unlisted > 0 else ""
