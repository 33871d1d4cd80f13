"""A log line and a measurement for every decision, and a memory of the latest refusals."""

import collections
import contextlib
import functools
import logging
import threading
import time

import msgspec

from scheduler_worker.bus.rpc.after_reply import after_reply
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.demand import GROUP_PREFIXES, why_ignored
from scheduler_worker.model.errors import NoValidHost, SchedulerError, SchedulerUnavailable
from scheduler_worker.model.request import Request
from scheduler_worker.model.text import abridged
from scheduler_worker.model.throttle import WINDOW_SECONDS, Throttle
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.monitoring.metrics import Metrics
from scheduler_worker.service.scheduler import RefusedDecision, Scheduler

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
    """One object lasts as long as the worker, so that a reload resets no metric."""

    def __init__(self, scheduler: Scheduler, inspector: Inspector) -> None:
        self.metrics = Metrics(scheduler)
        self._inspector = inspector
        self._refusals = _Refusals()
        self._throttle = Throttle()

    def record(self, request: Request, outcome: Decision | Exception, seconds: float) -> None:
        """Count the decision now, and log it once the caller has its reply."""
        after_reply(functools.partial(self._warn_of_ignored_parts, request))
        if isinstance(outcome, Decision):
            self.metrics.decided("placed", seconds)
            if LOG.isEnabledFor(logging.INFO):
                after_reply(functools.partial(_log_placement, request, outcome, seconds))
        elif isinstance(outcome, NoValidHost):
            decision = outcome.decision if isinstance(outcome, RefusedDecision) else Decision()
            self.metrics.refused(request, decision.steps, seconds)
            self._refusals.keep(request)
            reason = str(decision.refusal or outcome.reason)
            after_reply(functools.partial(self._log_refusal, request, reason, decision))
        else:  # The RPC server logs the error.
            result = "unavailable" if isinstance(outcome, SchedulerUnavailable) else "error"
            self.metrics.decided(result, seconds)

    def refused_request(self, name: str) -> Request | None:
        """The latest refused request with this request id or instance UUID."""
        for request in self._refusals.newest_first():
            if name == request.request_id or name in request.instance_uuids:
                return request
        return None

    def _log_refusal(self, request: Request, reason: str, decision: Decision) -> None:
        """A refusal costs a tenant no quota, so nothing else limits how many there are."""
        project_id = request.project_id
        if self._refusals.may_log(project_id):
            text = abridged(_refusal(request, reason, decision, self._inspector))
            self._refusals.note_logged(project_id, text)
            _log(request, text)
        else:
            who = f"Project {project_id} is" if project_id else "Requests with no project are"
            message = "%s refused too often to log each time: see 'history list'"
            self._throttle.warn(("refusals", project_id), message, who)

    def _warn_of_ignored_parts(self, request: Request) -> None:
        """Nova too ignores a misspelt hint or extra spec, but it leaves the operator guessing."""
        for key, value in request.flavor.extra_specs.items():
            if key.startswith(GROUP_PREFIXES) and (why := why_ignored(key, value)):
                message = "Request %s: ignoring the extra spec %.100r = %.100r: %s"
                self._throttle.warn((key, why), message, _request_id(request), key, value, why)
        if request.hints:
            with contextlib.suppress(SchedulerError):  # The call has failed for the same reason.
                for hint in self._inspector.unread_hints(request):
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


def _log_placement(request: Request, decision: Decision, seconds: float) -> None:
    shown = zip(request.instance_uuids[:_LISTED_INSTANCES], decision.selections, strict=False)
    places = ", ".join(f"{uuid} on {choices[0].host}" for uuid, choices in shown)
    _log(request, f"placed {places}{_others(request)} in {seconds * 1000:.1f} ms")


def _refusal(request: Request, reason: str, decision: Decision, inspector: Inspector) -> str:
    instances = ", ".join(request.instance_uuids[:_LISTED_INSTANCES]) + _others(request)
    demand = " ".join(f"{name}={amount}" for name, amount in request.demand.resources.items())
    text = f"refused {instances} ({demand}) of project {request.project_id}: {reason}"
    if decision.holds:
        text += f" In the way: hold {', '.join(decision.holds)}."
    if decision.steps:
        with contextlib.suppress(SchedulerError):  # The refusal is worth a line regardless.
            misses = [
                f"{miss.host}: {miss.reasons[0].reason}" for miss in inspector.last_to_go(request)
            ]
            text += f" Nearest: {'; '.join(misses)}." if misses else ""
    return text


def _others(request: Request) -> str:
    unlisted = len(request.instance_uuids) - _LISTED_INSTANCES
    return f" and {unlisted} more" if unlisted > 0 else ""
