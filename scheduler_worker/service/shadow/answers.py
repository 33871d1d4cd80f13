"""Learns what Nova answered: from the bridge or, where there is none, from the hosts' reports."""

import contextlib
import threading
import time

from oslo_config import cfg

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.client.bus import Bus
from scheduler_worker.model.bridge import ChosenNodes, outcome_topic
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.parsing import parse
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.service.shadow.call import Call
from scheduler_worker.service.shadow.rewind import is_given
from scheduler_worker.state.cache import HostCache

MAX_UNANSWERED = 1_000
_GIVE_UP_SECONDS = 600
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
_CALL_SECONDS = 10


class Answers(threading.Thread):
    """Asks one question at a time, so no flood of calls becomes a flood for Nova's databases."""

    def __init__(self, conf: cfg.ConfigOpts, scheduler: Scheduler) -> None:
        super().__init__(name="answers", daemon=True)
        self._bus = Bus(conf)
        self._topic = outcome_topic(conf.host_cache.report_topic)
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self._waiting: list[Call] = []
        self._stopping = threading.Event()

    @property
    def are_prompt(self) -> bool:
        """Whether a bridge can be asked. If not, an answer is known only once hosts report it."""
        bridges = self._scheduler.bridges
        return bridges.heard_at is not None and not bridges.are_silent

    def expect(self, call: Call) -> None:
        request = call.request
        with self._lock:
            # Nova asks again when a live migration cannot use the first answer, which is lost.
            repeated = [
                each
                for each in self._waiting
                if each.request.instance_uuids == request.instance_uuids
                and each.request.request_id == request.request_id
            ]
            self._waiting.append(call)
            hopeless = [*repeated, *self._waiting[:-MAX_UNANSWERED]]
        # A rebuild claims nothing, and so leaves no trace.
        for each in hopeless + [call] * (request.is_rebuild or request.is_anonymous):
            self._settle(each, None)

    def stop(self) -> None:
        self._stopping.set()
        for call in self._waiting.copy():
            self._settle(call, None)

    def run(self) -> None:
        with contextlib.closing(self._bus):
            while not self._stopping.wait(_SHORTEST_PAUSE):
                for call in self._waiting.copy():
                    if call.ask_at <= time.monotonic() and not call.theirs.done():
                        self._ask(call)

    def _ask(self, call: Call) -> None:
        outcome, age = None, time.time() - call.copied_at
        if self.are_prompt:
            with contextlib.suppress(SchedulerError):
                question = {"call": plain(call.question)}
                told = self._bus.call(
                    "outcome", question, {}, topic=self._topic, timeout=_CALL_SECONDS
                )
                outcome = None if told is None else parse(told, ChosenNodes, "outcome")
        else:
            outcome = self._scheduler.owner.run(_reported, call)
        if outcome is not None or age > _GIVE_UP_SECONDS:
            self._settle(call, outcome)
        call.ask_at = time.monotonic() + min(age / 5, _LONGEST_PAUSE)

    def _settle(self, call: Call, outcome: ChosenNodes | None) -> None:
        with self._lock:
            if call not in self._waiting:
                return
            self._waiting.remove(call)
        call.theirs.set_result(outcome)


def _reported(cache: HostCache, now: float, call: Call) -> ChosenNodes | None:
    """The nodes that list the call's instances, or None until all of them are listed."""
    keys = []
    for uuid in call.request.instance_uuids:
        listing = (node for node in cache.fleet.locate(uuid) if uuid in node.listed)
        if not (node := next((x for x in listing if is_given(x, uuid, call.request)), None)):
            return None
        keys.append(node.key)
    return tuple(keys)
