"""Runs scheduler-manage in this process, which spares each test the time of its imports."""

import io
import logging
from typing import NamedTuple

from scheduler_worker.cmd.manage import LIBRARY_LOGGERS, Manage


class Result(NamedTuple):
    status: int
    out: str
    err: str


def manage(*arguments):
    app = Manage()
    app.stdout, app.stderr = io.StringIO(), io.StringIO()
    handlers = logging.root.handlers[:]
    levels = {each: each.level for each in map(logging.getLogger, (None, *LIBRARY_LOGGERS))}
    try:
        status = app.run([str(argument) for argument in arguments])
    finally:
        logging.root.handlers[:] = handlers
        for logger, level in levels.items():
            logger.setLevel(level)
    return Result(status, app.stdout.getvalue(), app.stderr.getvalue())
