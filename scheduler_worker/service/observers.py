"""Everything that takes note of a decision, and has no say in it."""

import dataclasses

from msgspec.structs import replace

from scheduler_worker.model.decision import Decision
from scheduler_worker.model.request import Request
from scheduler_worker.openstack.notifications import Notifications
from scheduler_worker.service.history.recorder import History
from scheduler_worker.service.monitoring.journal import Journal


@dataclasses.dataclass(frozen=True)
class Observers:
    """Single calls, `select_many` and the shadow report to these. Slow work follows the reply."""

    # The log and the metrics.
    journal: Journal
    history: History | None = None
    # A shadow sends no notifications, as nova-scheduler has sent its own.
    notifications: Notifications | None = None

    def before_decision(self, request: Request) -> Request:
        """Returns the request to decide on, which asks for whatever the history keeps."""
        if self.notifications:
            self.notifications.send("start", request)
        return replace(request, wants_ranking=bool(self.history and self.history.is_on))

    def after_decision(
        self, request: Request, outcome: Decision | Exception, seconds: float
    ) -> None:
        if self.notifications and isinstance(outcome, Decision):
            self.notifications.send("end", request)
        if self.history:
            self.history.record(request, outcome)
        self.journal.record(request, outcome, seconds)
