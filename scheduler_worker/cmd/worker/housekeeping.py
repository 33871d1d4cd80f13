"""The periodic tasks that look after the ledger, the history, lost reports and slow builds."""

import contextlib
import threading
import time
from typing import Any

from oslo_config import cfg
from oslo_messaging import MessagingException

from scheduler_worker.cmd.worker.assembly import Assembly
from scheduler_worker.cmd.worker.casts import Casts
from scheduler_worker.cmd.worker.periodic import ROUND_SECONDS, PeriodicTask
from scheduler_worker.model.bridge import outcome_topic
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.parsing import parse
from scheduler_worker.service.change_inbox import ChangeInbox
from scheduler_worker.service.history.recorder import History
from scheduler_worker.service.holds.upkeep import HoldUpkeep
from scheduler_worker.service.nova.builds import settle_overdue_claims
from scheduler_worker.service.reserve_upkeep import ReserveUpkeep
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.storage.ledger import LedgerUnavailable

_BRIDGE_SECONDS = 10.0


class LedgerTask(PeriodicTask):
    """Keeps the cache and the ledger in step between calls."""

    def __init__(self, assembly: Assembly, timeout: float) -> None:
        super().__init__()
        self._assembly = assembly
        # A round waits for the committer, and then for the database.
        self._longest_round = 2 * (timeout + ROUND_SECONDS)
        self._round_ended_at = time.monotonic()
        self._fault: str | None = None

    def start(self) -> None:
        self._round_ended_at = time.monotonic()
        super().start()

    def problems(self) -> list[str]:
        if self._fault:
            return [self._fault]
        is_hanging = time.monotonic() - self._round_ended_at > self._longest_round
        return ["The ledger is not answering."] if is_hanging else []

    def has_tried(self) -> bool:
        """Whether the ledger has been read, or has been found to be down."""
        return self._assembly.scheduler.ledger.id is not None or bool(self.problems())

    def _do_round(self) -> float:
        try:
            self._assembly.keep_up()
            self._fault = None
        except SchedulerUnavailable as error:
            if isinstance(error, LedgerUnavailable) and error.detail:
                self._throttle.warn(error.detail, "The database says: %s", error.detail)
            self._fault = str(error)
        self._round_ended_at = time.monotonic()
        return ROUND_SECONDS

    def _finish(self) -> None:
        with contextlib.suppress(SchedulerUnavailable):
            self._assembly.keep_up()
        self._assembly.close()


class UpkeepTask(PeriodicTask):
    """Looks after the slots of holds, or the reserve for failures, as the hosts change."""

    def __init__(self, upkeep: HoldUpkeep | ReserveUpkeep, is_warm: threading.Event) -> None:
        super().__init__()
        self._upkeep = upkeep
        self._is_warm = is_warm

    def _do_round(self) -> float:
        # Until the hosts have been heard, every slot, and the reserve, would seem to be short.
        if self._is_warm.is_set():
            # The ledger's task reports an outage, and Nova's plug-ins may only be starting.
            with contextlib.suppress(SchedulerUnavailable):
                self._upkeep.do_round()
        return ROUND_SECONDS


class WholeReportsTask(PeriodicTask):
    """Asks publishers for the reports whose changes this worker could not read."""

    def __init__(self, inbox: ChangeInbox, casts: Casts) -> None:
        super().__init__()
        self._inbox = inbox
        self._casts = casts

    def _do_round(self) -> float:
        for publisher, hosts in self._inbox.take_wanted().items():
            self._casts.ask_for_whole_reports(publisher, hosts)
        return ROUND_SECONDS / 4


class HistoryTask(PeriodicTask):
    """Stores the decisions that are waiting, and deletes old ones."""

    def __init__(self, history: History) -> None:
        super().__init__()
        self._history = history

    def _do_round(self) -> float:
        self._history.keep_up()
        return ROUND_SECONDS / 2

    def _finish(self) -> None:
        self._history.close()


class BuildsTask(PeriodicTask):
    """Asks a Nova bridge about the claims that are overdue."""

    def __init__(self, conf: cfg.ConfigOpts, client: Any, scheduler: Scheduler) -> None:
        super().__init__()
        topic = outcome_topic(conf.host_cache.report_topic)
        self._bridge = client.prepare(topic=topic, timeout=_BRIDGE_SECONDS)
        self._scheduler = scheduler

    def _do_round(self) -> float:
        try:
            settle_overdue_claims(self._scheduler, self._ask)
        except (SchedulerUnavailable, MessagingException) as error:
            self._throttle.warn("ask", "Keeping overdue claims until a bridge answers: %s", error)
        return ROUND_SECONDS

    def _ask(self, instance_uuids: list[str]) -> dict[str, bool]:
        answer = self._bridge.call({}, "under_way", instance_uuids=instance_uuids)
        return parse(answer, dict[str, bool], "under_way")
