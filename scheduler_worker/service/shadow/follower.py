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
from typing import Any, NamedTuple

from oslo_config import cfg

from scheduler_worker.bus.wire.objects import seconds
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model.bridge import ChosenNodes
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import (
    ConfigError,
    NoValidHost,
    OptionFault,
    SchedulerError,
    outcome_of,
    result_of,
)
from scheduler_worker.model.refusal import Refusal
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.service.api.nova_api import SchedulerApi, request_in
from scheduler_worker.service.configuration import request_reader
from scheduler_worker.service.select import Selector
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
            OptionFault(
                "host_cache", "report_topic", f"on {topic}, a shadow would take Nova's calls"
            )
        )


class _Configured(NamedTuple):
    """The parts of a shadow that a reload replaces."""

    reader: RequestReader
    judge: Judge
    # The endpoint for Nova's fanouts.
    fanouts: object


class Shadow:
    """Making one raises ConfigError, or LedgerInService if the ledger is not a shadow's.

    It decides nothing until `is_warm` is set, and takes no copies while `stands_by()` is true.
    """

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        selector: Selector,
        archive: Archive,
        is_warm: threading.Event,
        stands_by: Callable[[], bool],
    ) -> None:
        scheduler = selector.scheduler
        check_shadow_config(conf)
        try:
            scheduler.ledger.check()
        except LedgerInService:
            raise
        except LedgerUnavailable:
            pass  # The ledger checks again at each use.
        self.api = ShadowApi(archive)
        self._selector = selector
        self._scheduler = scheduler
        self._is_warm = is_warm
        self._tally = Tally(archive, selector.observers.journal.metrics.registry)
        self._copies = Copies(conf, self._hear, stands_by)
        self._answers = Answers(conf, scheduler)
        self._steps: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_MAX_WAITING)
        self._thread = threading.Thread(target=self._run, name="shadow", daemon=True)
        self._refresher = ThreadPoolExecutor(1, "refresh")
        self._recent: collections.deque[Call] = collections.deque(maxlen=MAX_UNANSWERED)
        self._throttle = Throttle()
        self.reconfigure(conf)

    def reconfigure(self, conf: cfg.ConfigOpts) -> None:
        reader, tracks = request_reader(conf), conf.filter_scheduler.track_instance_changes
        fanouts = self.in_order(SchedulerApi(self._scheduler, self._selector, reader, tracks))
        self._configured = _Configured(reader, Judge(conf, self._scheduler), fanouts)

    def in_order(self, endpoint: object) -> object:
        """Wrap an endpoint, so that its casts are applied in order with the copied calls."""
        return _Deferred(endpoint, self._enqueue)

    def start(self) -> None:
        LOG.info("This is a shadow: what it logs as placed or refused has no effect")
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
            getattr(self._configured.fanouts, method)({}, **arguments)
        elif method == "select_destinations":
            began_at = now = time.time()
            with contextlib.suppress(KeyError, TypeError, ValueError):
                began_at = seconds(datetime.fromisoformat(context["timestamp"]))
            call = Call(request_in(arguments, self._configured.reader, context), began_at, now)
            self._tally.open(call)
            self._recent.append(call)
            self._enqueue(functools.partial(self._decide, call))
            self._answers.expect(call)

    def _enqueue(self, step: Callable[[], object]) -> None:
        self._room.acquire()
        self._steps.put(self._room.release)
        self._steps.put(step)

    # On the shadow's own thread

    def _run(self) -> None:
        while step := self._steps.get():
            try:
                step()
            except SchedulerError as fault:
                self._throttle.warn(str(fault), "The shadow passed over a step: %.500r", str(fault))
            except Exception as error:
                self._throttle.warn(type(error).__name__, "The shadow failed a step", cause=error)

    def _decide(self, call: Call) -> None:
        # Until the hosts have reported, every call would be refused and count as a difference.
        if self._is_warm.is_set() and self._scheduler.status()["hosts_up"]:
            outcome = self._decide_and_record(call)
            if isinstance(outcome, SchedulerError):
                call.ours = Decision(refusal=Refusal(remark=str(outcome)))
                call.has_failed = not isinstance(outcome, NoValidHost)
            else:
                call.ours = result_of(outcome)
        if self._answers.are_prompt:
            wait([call.theirs], min(call.copied_at - time.time(), 0) + HOLD_SECONDS)
        if call.theirs.done():
            self._compare(call)
        else:
            call.theirs.add_done_callback(lambda _: self._steps.put(lambda: self._compare(call)))

    def _decide_and_record(self, call: Call) -> Decision | Exception:
        """As `Selector.select` does, but with the judge's decision, which claims nothing."""
        observers, started = self._selector.observers, time.perf_counter()
        request = observers.before_decision(call.request)
        outcome = outcome_of(self._configured.judge.decide, self._from(call), request)
        observers.after_decision(request, outcome, time.perf_counter() - started)
        return outcome

    def _compare(self, call: Call) -> None:
        if (theirs := call.theirs.result()) is None:
            return self._tally.close(call, "unknown")
        try:
            verdict, found = self._configured.judge.compare(self._from(call), theirs)
            if verdict == "different" and self._answers.are_prompt:
                self._refresher.submit(self._refresh, call, theirs, found, time.monotonic())
            else:
                self._tally.close(call, verdict, found)
        finally:
            self._configured.judge.follow(call, theirs)

    def _refresh(
        self, call: Call, theirs: ChosenNodes, found: list[Difference], since: float
    ) -> None:
        """Nova reads its database for each call, so it may have known what we had yet to hear."""
        with contextlib.suppress(SchedulerError):
            self._scheduler.bridges.refresh(since, HOLD_SECONDS)
        self._steps.put(functools.partial(self._compare_again, call, theirs, found))

    def _compare_again(self, call: Call, theirs: ChosenNodes, found: list[Difference]) -> None:
        verdict, _ = self._configured.judge.compare(self._from(call), theirs)
        if verdict in ("same", "tied"):
            self._tally.close(call, verdict)
        else:
            self._tally.close(call, "different", found)

    def _from(self, call: Call) -> list[Call]:
        """The call, and those that came after it."""
        recent = list(self._recent.copy())
        return recent[recent.index(call) :] if call in recent else [call]


class _Deferred:
    """An endpoint whose methods only queue the call of the real one."""

    def __init__(self, endpoint: Any, enqueue: Callable[[Callable[[], object]], None]) -> None:
        self.target = endpoint.target
        self._endpoint = endpoint
        self._enqueue = enqueue

    def __getattr__(self, name: str) -> Callable[..., None]:
        method = getattr(self._endpoint, name)
        return lambda *args, **kwargs: self._enqueue(functools.partial(method, *args, **kwargs))
