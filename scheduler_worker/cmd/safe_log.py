"""Keeps every log message to one printable line of bounded length.

Messages quote text from tenants and hosts, which could otherwise forge lines or flood the log.
"""

import copy
import logging

from scheduler_worker.model.text import abridged

# A traceback shows at most this many chained exceptions besides the one that was logged.
_MAX_CAUSES = 10


class SafeFormatter(logging.Formatter):
    """Escapes and shortens a record's text, and passes it to the operator's own formatter."""

    def __init__(self, inner: logging.Formatter | None) -> None:
        self._inner = inner or logging.Formatter()

    def format(self, record: logging.LogRecord) -> str:
        record, message = copy.copy(record), record.getMessage()
        if (safe := abridged(message)) != message:
            record.msg, record.args = safe, ()
        if record.exc_info and record.exc_info[1]:
            error = _abridged_copy(record.exc_info[1], _MAX_CAUSES)
            record.exc_info, record.exc_text = (type(error), error, error.__traceback__), None
        # oslo.log appends the raw text of any exception that is being handled, unless that is a
        # KeyError. Formatting while a KeyError is handled keeps the raw text out.
        try:
            raise KeyError
        except KeyError:
            return self._inner.format(record)


def _abridged_copy(error: BaseException, causes: int) -> BaseException:
    """Returns an exception with the same name, frames and causes, but with text that is safe."""
    kind = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})
    abridged_error: Exception = kind(abridged(str(error)))
    if causes and error.__cause__:
        abridged_error.__cause__ = _abridged_copy(error.__cause__, causes - 1)
    elif causes and error.__context__ and not error.__suppress_context__:
        abridged_error.__context__ = _abridged_copy(error.__context__, causes - 1)
    return abridged_error.with_traceback(error.__traceback__)
