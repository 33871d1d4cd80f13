"""Times and spans, as `--since` and `--until` take them."""

import argparse
import time
from datetime import UTC, datetime

import pytest

from scheduler_worker.cmd.manage.base import moment
from tests.support.manage import manage

MEANINGS = {
    "2030-02-05": "00:00:00",
    "2030-02-05 10": "10:00:00",
    "2030-02-05 10:30": "10:30:00",
    " 2030-02-05  9:30 ": "09:30:00",
    "2030-02-05t10:30z": "10:30:00",
    "2030-02-05 10:30:15 UTC": "10:30:15",
    "2030-02-05T10:30:15.250000+00:00": "10:30:15.250000",
    "2030-02-05 10:30:15,250": "10:30:15.250000",
    "2030-02-05 10:30:15 +0100": "09:30:15",
    "2030-02-05T10:30-05": "15:30:00",
    "20300205T1030Z": "10:30:00",
}


@pytest.mark.parametrize(("typed", "meant"), MEANINGS.items())
def test_a_time_is_read_as_meant(typed, meant):
    assert datetime.fromtimestamp(moment(typed, 1), UTC).isoformat() == f"2030-02-05T{meant}+00:00"


@pytest.mark.parametrize(
    "typed",
    [
        "2030-02-05 10.30",
        "2030-02-05 10,30",
        "2030-02-05 10:30.15",
        "2030-02-05 10:30:15:20",
        "2030-02-05 10-30",
        "2030-02-05 10-12",
        "2030-02-05+02:00",
        "2030-02-05-10:30",
        "2030-02-05T10:30+05.30",
        "2030-02-05T10:30+02:99",
        "2030-02-05 10:30 pm",
        "2030-02-05 10:30 CET",
        "2030-02-30",
        "05/02/2030",
        "1.5h",
        "1M",
        "999999999d",
    ],
)
def test_a_time_that_could_be_misread_is_refused(typed):
    with pytest.raises(argparse.ArgumentTypeError):
        moment(typed, 1)


@pytest.mark.parametrize(("typed", "direction", "seconds"), [("90m", -1, -5400), ("2 h", 1, 7200)])
def test_a_span_counts_from_now(monkeypatch, typed, direction, seconds):
    monkeypatch.setattr(time, "time", lambda: 10**9)
    assert moment(typed, direction) == 10**9 + seconds


@pytest.mark.parametrize(
    "command",
    [
        ("hold", "create", "h", "--until"),
        ("history", "list", "--since"),
        ("history", "export", "--since"),
        ("shadow", "report", "--since"),
    ],
)
def test_no_command_takes_minutes_after_a_point_for_a_fraction_of_a_second(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        manage(*command, "2030-02-05 10.30")
    assert "'2030-02-05 10.30' is not like 2030-01-31T12:00" in capsys.readouterr().err
