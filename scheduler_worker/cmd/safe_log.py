"""Whoever logs it, and whatever it quotes, a message is one printable line of bounded length."""

import copy
import logging

from scheduler_worker.model.text import abridged

# How many causes of an exception are shown.
_CAUSES = 10


class SafeFormatter(logging.Formatter):
    """Goes round the formatter that the operator has configured."""

    def __init__(self, inner: logging.Formatter | None) -> None:
        self._inner = inner or logging.Formatter()

    def format(self, record: logging.LogRecord) -> str:
        record, message = copy.copy(record), record.getMessage()
        if (safe := abridged(message)) != message:
            record.msg, record.args = safe, ()
        if record.exc_info and record.exc_info[1]:
            error = _stand_in(record.exc_info[1], _CAUSES)
            record.exc_info, record.exc_text = (type(error), error, error.__traceback__), None
        # oslo.log appends the raw text of any exception that is being handled, but for a KeyError.
        try:
            raise KeyError
        except KeyError:
            return self._inner.format(record)


def _stand_in(error: BaseException, causes: int) -> BaseException:
    """With the same name, frames and causes."""
    kind = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})
    stand_in: Exception = kind(abridged(str(error)))
    if causes and error.__cause__:
        stand_in.__cause__ = _stand_in(error.__cause__, causes - 1)
    elif causes and error.__context__ and not error.__suppress_context__:
        stand_in.__context__ = _stand_in(error.__context__, causes - 1)
    return stand_in.with_traceback(error.__traceback__)
