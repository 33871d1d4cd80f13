"""Takes Nova's calls and the hosts' reports in one order, on one thread.

Reports that come after a call wait, for a few seconds at most, until Nova's answer is known. So
the call is judged on the hosts as they were, and the next call finds Nova's choice in place.
"""

import collections
import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime
from typing import Any

from oslo_config import cfg
from prometheus_client import CollectorRegistry

from scheduler_worker.bus.wire.objects import seconds
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.bridge import ChosenNodes
from scheduler_worker.model.decision import Decision, Select
from scheduler_worker.model.errors import ConfigError, InvalidRequest, NoValidHost, SchedulerError
from scheduler_worker.model.refusal import Refusal
from scheduler_worker.model.request import Request
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.service.api.nova_api import SchedulerApi, request_in
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.service.shadow.answers import MAX_UNANSWERED, Answers
from scheduler_worker.service.shadow.call import Call
from scheduler_worker.service.shadow.copies import Copies
from scheduler_worker.service.shadow.differences import Difference
from scheduler_worker.service.shadow.judge import Judge
from scheduler_worker.service.shadow.tally import ShadowApi, Tally
from scheduler_worker.storage.history.archive import Archive
from scheduler_worker.storage.ledger import LedgerInService, LedgerUnavailable

LOG = logging.getLogger(__name__)

HOLD_SECONDS = 8.0
# So many calls and casts may wait here. The rest stay in the broker.
_MAX_WAITING = 2_000
_NOVAS_TOPICS = ("scheduler", "conductor", "compute")
_FANOUTS = (
    *("update_aggregates", "delete_aggregate"),
    *("update_instance_info", "delete_instance_info", "sync_instance_info"),
)


def check_shadow_config(conf: cfg.ConfigOpts) -> None:
    topic = conf.host_cache.report_topic
    if conf.scheduler.shadow and topic in (conf.scheduler.topic, *_NOVAS_TOPICS):
        raise ConfigError(
            f"[host_cache] report_topic: on {topic}, a shadow would take Nova's calls"
        )


def turn_away(request: Request) -> Decision:
    raise InvalidRequest("A shadow places nothing. Ask it to explain instead.")


class Shadow:
    """Raises ConfigError, or LedgerInService. `configure` it before it is started."""

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        scheduler: Scheduler,
        archive: Archive,
        registry: CollectorRegistry,
    ) -> None:
        check_shadow_config(conf)
        try:
            scheduler.ledger.check()
        except LedgerInService:
            raise
        except LedgerUnavailable:
            pass  # it checks at each use
        self.api = ShadowApi(archive)
        self._scheduler = scheduler
        self._tally = Tally(archive, registry)
        self._copies = Copies(conf, self._hear)
        self._answers = Answers(conf, scheduler)
        self._steps: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_MAX_WAITING)
        self._thread = threading.Thread(target=self._run, name="shadow", daemon=True)
        self._refresher = ThreadPoolExecutor(1, "refresh")
        self._recent: collections.deque[Call] = collections.deque(maxlen=MAX_UNANSWERED)
        self._throttle = Throttle()

    def configure(
        self, conf: cfg.ConfigOpts, reader: RequestReader, recorded: Callable[[Select], Select]
    ) -> None:
        self._reader, self._recorded = reader, recorded
        self._judge = Judge(conf, self._scheduler)
        tracks = conf.filter_scheduler.track_instance_changes
        self._fanouts = self.in_order(SchedulerApi(self._scheduler, turn_away, reader, tracks))

    def in_order(self, endpoint: object) -> object:
        """An endpoint for casts, which takes its turn among the calls."""
        return _Deferred(endpoint, self._enqueue)

    def start(self, is_warm: threading.Event, stands_by: Callable[[], bool]) -> None:
        LOG.info("This is a shadow: what it logs as placed or refused has no effect")
        self._is_warm = is_warm
        self._copies.stands_by = stands_by
        for thread in self._thread, self._answers, self._copies:
            thread.start()
        self._copies.has_tried.wait(HOLD_SECONDS)

    def stop(self, timeout: float) -> None:
        self._steps.put(None)
        self._copies.stop()
        self._answers.stop()
        self._refresher.shutdown(wait=False, cancel_futures=True)
        for thread in self._thread, self._copies:
            if thread.is_alive():
                thread.join(timeout)

    def problems(self) -> list[str]:
        problem = self._copies.problem
        return [f"The shadow gets no copies of the calls: {problem}."] if problem else []

    # On the listeners' threads

    def _hear(self, message: dict[str, Any]) -> None:
        method, arguments, prefix = message["method"], message.get("args", {}), "_context_"
        context = {key.removeprefix(prefix): message[key] for key in message if prefix in key}
        if method in _FANOUTS:
            getattr(self._fanouts, method)({}, **arguments)
        elif method == "select_destinations":
            began_at = now = time.time()
            with contextlib.suppress(KeyError, TypeError, ValueError):
                began_at = seconds(datetime.fromisoformat(context["timestamp"]))
            call = Call(request_in(arguments, self._reader, context), began_at, now)
            self._tally.open(call)
            self._recent.append(call)
            self._enqueue(functools.partial(self._decide, call))
            self._answers.expect(call)

    def _enqueue(self, step: Callable[[], object]) -> None:
        self._room.acquire()
        self._steps.put(self._room.release)
        self._steps.put(step)

    # On its own thread

    def _run(self) -> None:
        while step := self._steps.get():
            try:
                step()
            except SchedulerError as fault:
                self._throttle.warn(str(fault), "The shadow passed over a step: %.500r", str(fault))
            except Exception as error:
                self._throttle.warn(type(error).__name__, "The shadow failed a step", cause=error)

    def _decide(self, call: Call) -> None:
        # With no hosts it would only refuse.
        if self._is_warm.is_set() and self._scheduler.status()["hosts_up"]:
            select = self._recorded(functools.partial(self._judge.decide, self._from(call)))
            try:
                call.ours = select(call.request)
            except SchedulerError as error:
                call.ours = Decision(refusal=Refusal(remark=str(error)))
                call.has_failed = not isinstance(error, NoValidHost)
        if self._answers.are_prompt:
            wait([call.theirs], min(call.copied_at - time.time(), 0) + HOLD_SECONDS)
        if call.theirs.done():
            self._compare(call)
        else:
            call.theirs.add_done_callback(lambda _: self._steps.put(lambda: self._compare(call)))

    def _compare(self, call: Call) -> None:
        if (theirs := call.theirs.result()) is None:
            return self._tally.close(call, "unknown")
        try:
            verdict, found = self._judge.compare(self._from(call), theirs)
            if verdict == "different" and self._answers.are_prompt:
                self._refresher.submit(self._refresh, call, theirs, found, time.monotonic())
            else:
                self._tally.close(call, verdict, found)
        finally:
            self._judge.follow(call, theirs)

    def _refresh(
        self, call: Call, theirs: ChosenNodes, found: list[Difference], since: float
    ) -> None:
        """Nova reads its database for each call, so it may have known what we had yet to hear."""

        def look_again() -> None:
            verdict, _ = self._judge.compare(self._from(call), theirs)
            if verdict in ("same", "tied"):
                self._tally.close(call, verdict)
            else:
                self._tally.close(call, "different", found)

        with contextlib.suppress(SchedulerError):
            self._scheduler.bridges.refresh(since, HOLD_SECONDS)
        self._steps.put(look_again)

    def _from(self, call: Call) -> list[Call]:
        """The call, and those that came after it."""
        recent = list(self._recent.copy())
        return recent[recent.index(call) :] if call in recent else [call]


class _Deferred:
    def __init__(self, endpoint: Any, enqueue: Callable[[Callable[[], object]], None]) -> None:
        self.target = endpoint.target
        self._endpoint = endpoint
        self._enqueue = enqueue

    def __getattr__(self, name: str) -> Callable[..., None]:
        method = getattr(self._endpoint, name)
        return lambda *args, **kwargs: self._enqueue(functools.partial(method, *args, **kwargs))
