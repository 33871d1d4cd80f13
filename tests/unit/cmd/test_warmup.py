"""When a worker asks for reports, and when it has enough of them."""

import pytest

from scheduler_worker.cmd.worker.warmup import StaleWatch, Warmup


@pytest.mark.parametrize(
    ("longest", "expected", "hosts_up_each_second", "over_at"),
    [
        pytest.param(0, 9, [0], 0, id="turned off"),
        pytest.param(4, 0, [0, 0, 0, 0, 0], 4, id="no host answers"),
        pytest.param(9, 0, [0, 3, 5, 5, 5], 4, id="reports go quiet"),
        pytest.param(4, 0, [1, 2, 3, 4, 5], 4, id="reports keep coming"),
        pytest.param(9, 5, [0, 5], 1, id="as many as a peer has"),
        pytest.param(9, 5, [1, 1, 1, 1, 5], 4, id="quiet but short of a peer"),
    ],
)
def test_the_warmup_ends(longest, expected, hosts_up_each_second, over_at):
    warmup = Warmup(longest, now=0)
    over = [warmup.is_over(up, expected, now) for now, up in enumerate(hosts_up_each_second)]
    assert over.index(True) == over_at


def test_the_warmup_asks_again_only_after_a_silence():
    warmup, asked_at = Warmup(60, now=0), []
    for now, hosts_up in enumerate([0, 0, 0, 0, 1, 2, 3, 4, 4, 4, 4]):
        warmup.is_over(hosts_up, 9, now)
        if warmup.should_ask(now):
            asked_at.append(now)
    assert asked_at == [0, 3, 10]


@pytest.mark.parametrize(
    ("hosts_down_each_second", "asked_at"),
    [
        pytest.param([0, 1, 1, 1, 1, 1], [1], id="a dead host is asked for once"),
        pytest.param([1, 2, 3, 3, 3, 3], [0, 3], id="more wait for the pause"),
        pytest.param([1, 2, 0, 0, 0, 0], [0], id="they came back meanwhile"),
    ],
)
def test_stale_nodes_bring_a_request_for_reports(hosts_down_each_second, asked_at):
    watch = StaleWatch()
    asked = [
        now for now, down in enumerate(hosts_down_each_second) if watch.should_ask(down, 3, now)
    ]
    assert asked == asked_at
