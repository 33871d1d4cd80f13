"""The agent's averages of CPU time."""

from scheduler_worker.cmd.agent.load import Counters, LoadMeter
from scheduler_worker.cmd.agent.settings import AgentSettings


def load_after(*samples, average_over=300):
    meter = LoadMeter()
    for sample in samples:
        meter.add(Counters(*sample), average_over)
    return meter.load(AgentSettings("cn-1", average_over=average_over))


def test_the_first_seconds_give_no_load():
    assert load_after((0, 0, {})) is load_after((0, 0, {}), (5, 9, {})) is None
    assert load_after((0, 0, {}), (5, 9, {}), average_over=5)["cpu"] == 1.8


def test_only_the_last_minutes_count():
    load = load_after((0, 0, {"x": 0}), (100, 900, {"x": 800}), (400, 1500, {"x": 950}))
    assert (load["cpu"], load["instances"]) == (2, {"x": 0.5})


def test_a_guest_counts_for_the_time_that_it_has_run_here_since_it_started():
    load = load_after(
        (0, 0, {"left": 50, "restarted": 9000}),
        (100, 0, {"left": 150, "restarted": 10, "new": 0}),
        (200, 0, {"restarted": 210, "new": 300, "newest": 1}),
    )
    assert load["instances"] == {"left": 1, "restarted": 2, "new": 3}
