"""A clock that has just stepped ahead is not believed."""

from scheduler_worker.model.clock import DOUBT_SECONDS, Clock
from tests.support import builders

DAY = 86_400


def test_a_step_ahead_is_doubted_until_it_has_lasted():
    time = builders.Clock(now=1000)
    clock = Clock(time, time.steady)
    time.now += DAY
    assert clock.read() == (1000 + DAY, 0, 0)

    time.step(DAY)
    assert clock.read() == (1000 + 2 * DAY, DAY, DAY)
    time.now += DOUBT_SECONDS - 1
    assert clock.read().certain == time.now - DAY
    time.now += 1
    assert clock.read().certain == time.now


def test_a_step_that_is_taken_back_leaves_no_doubt():
    time = builders.Clock(now=1000)
    clock = Clock(time, time.steady)
    time.step(DAY)
    clock.read()
    time.step(-DAY)
    assert clock.read() == (1000, -DAY, 0)
