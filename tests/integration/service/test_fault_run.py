"""One round of the fault run, and proof that its audit can fail."""

from unittest import mock

import pytest

from scheduler_worker.client import Group
from tests.faults.fleet import GIGABYTES_PER_HOST, RACKS, Fleet, Placed, violations
from tests.faults.run import FaultRun


def test_no_reply_breaks_the_promise_and_the_fleet_fills_exactly(rabbitmq, postgresql, tmp_path):
    outcome = FaultRun(rabbitmq, postgresql, tmp_path).run(seconds=0)

    assert outcome.is_clean, str(outcome)
    assert len(outcome.faults) == 8
    assert outcome.answers["slots taken"] > 0
    assert outcome.answers["unavailable or silent"] > 0


def test_a_caller_acts_on_a_whole_reply_before_it_waits_for_a_release(tmp_path):
    """Otherwise an outage would make the run itself break the condition of the promise."""
    run = FaultRun(mock.Mock(), None, tmp_path)
    run.fleet, run.client = Fleet(mock.Mock()), mock.Mock()
    run.client.release.side_effect = SystemExit("This release never returns.")
    reply = [Placed(name, "host-0", 1) for name in ("unwanted", "wanted", "also unwanted")]
    run.fleet.promise(reply)

    with pytest.raises(SystemExit):
        run.act_on(reply, wanted=reply[1:2])

    assert run.fleet.running_on(["host-0"]) == {"wanted"}
    assert run.fleet.free_gigabytes() == len(RACKS) * GIGABYTES_PER_HOST - 1


@pytest.mark.parametrize(
    ("hosts", "gigabytes", "group"),
    [
        pytest.param(["host-0", "host-0"], 5, None, id="capacity"),
        pytest.param(["host-0", "host-0"], 1, Group("g", "anti-affinity"), id="anti-affinity"),
        pytest.param(["host-0", "host-4"], 1, Group("g", "anti-affinity", scope="rack"), id="rack"),
        pytest.param(["host-0", "host-1"], 1, Group("g", "affinity"), id="affinity"),
    ],
)
def test_the_audit_objects_to_an_overlap_but_not_to_a_successor(hosts, gigabytes, group):
    first, second = (Placed(str(n), host, gigabytes, group) for n, host in enumerate(hosts))

    assert len(list(violations([(+1, first), (+1, second), (-1, first)]))) == 1
    assert not list(violations([(+1, first), (-1, first), (+1, second)]))
