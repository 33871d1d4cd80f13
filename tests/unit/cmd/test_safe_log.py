"""Other people's text in the log, through oslo.log's own formatters."""

import io
import json
import logging

import pytest
from oslo_log.formatters import ContextFormatter, JSONFormatter

from scheduler_worker.cmd.safe_log import SafeFormatter
from scheduler_worker.model.limits import MAX_MESSAGE_LENGTH
from tests.support.builders import load_conf

NASTY = "start\x1b[2J\nFORGED\ud800" + "x" * 900_000 + "end"


def logged(formatter, write):
    logger, handler = logging.Logger("test"), logging.StreamHandler(io.StringIO())
    handler.setFormatter(SafeFormatter(formatter))
    logger.addHandler(handler)
    try:
        try:
            raise OSError(NASTY)
        except OSError as cause:
            raise RuntimeError(NASTY) from cause
    except RuntimeError:
        write(logger)
    return handler.stream.getvalue()


@pytest.mark.parametrize(
    ("write", "shown"),
    [
        (lambda log: log.warning("Host %s", NASTY), r"Host start\x1b[2J\nFORGED\ud800xxx"),
        (lambda log: log.warning("While handling"), "While handling\n"),
        (lambda log: log.exception("Failed"), r"OSError: start\x1b[2J\nFORGED"),
        (lambda log: log.exception("Failed"), "raise RuntimeError(NASTY) from cause"),
    ],
    ids=["an argument", "an exception that is being handled", "a cause", "the frames"],
)
def test_text_is_cut_and_escaped(write, shown):
    text = logged(ContextFormatter(config=load_conf()), write)
    assert shown in text
    for line in text.splitlines():
        assert line.isprintable() and len(line) < MAX_MESSAGE_LENGTH + 200
        assert "FORGED" not in line or line.endswith("end")


def test_a_log_in_json_stays_json():
    text = logged(JSONFormatter(), lambda log: log.exception("Host %s", NASTY))
    assert json.loads(text)["message"].startswith(r"Host start\x1b")
    assert len(text) < 10 * MAX_MESSAGE_LENGTH
