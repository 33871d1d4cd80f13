"""The bridge's threads retry their work, and end when it is finished."""

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.openstack.bridge.periodic import PeriodicTask


def test_work_that_is_needed_once_is_retried_until_it_succeeds(caplog):
    calls = []

    def start_listening():
        calls.append(None)
        if len(calls) < 3:
            raise SchedulerUnavailable("the broker is down")

    task = PeriodicTask("listen", start_listening, retry_pause=0)
    task.start()
    task.join(timeout=30)

    assert (task.is_alive(), len(calls)) == (False, 3)
    assert caplog.text.count("Cannot listen; will keep trying: the broker is down") == 1
