"""The form in which an exception crosses the wire, and goes into the log."""

import functools

from oslo_messaging import RPCDispatcherError

from scheduler_worker.model import errors
from scheduler_worker.model.throttle import Throttle

# Nova's client turns a failure into its own class only if it seems to come from this module.
_NOVA_MODULE = "nova.exception"
_KNOWN_TO_NOVA = (
    errors.AllocationUpdateFailed,
    errors.NoValidHost,
    errors.SchedulerHostFilterNotFound,
    errors.UnsupportedPolicyException,
)

Failure = tuple[type[Exception], Exception, None]

_throttle = Throttle()


def is_expected(error: Exception) -> bool:
    """Whether the error's text was written for callers. Any other text could hold a secret."""
    return isinstance(error, errors.SchedulerError | RPCDispatcherError)


def log(method: object, error: Exception) -> None:
    if isinstance(error, errors.NoValidHost):  # A refusal is an answer, and the journal logs it.
        return
    is_explained = is_expected(error) and error.__cause__ is None
    text = f"{error} {getattr(error, 'detail', '')}".rstrip()
    _throttle.warn(
        (f"{method!r:.80}", type(error).__name__, text[:80]),
        "Could not serve %.80r: %s: %.1500r",
        method,
        type(error).__name__,
        text,
        cause=None if is_explained else error,
    )


def for_the_wire(error: Exception) -> Failure:
    """A stand-in with the error's public name and text, and no traceback, cause or payload."""
    kind = next((c for c in type(error).__mro__ if c.__module__ == errors.__name__), type(error))
    module = _NOVA_MODULE if kind in _KNOWN_TO_NOVA else errors.__name__
    text = str(error) if is_expected(error) else "The scheduler failed; its log says why."
    stand_in = _exception_class(module, kind.__name__)(text)
    if isinstance(error, errors.NoValidHost):
        vars(stand_in)["kwargs"] = {"reason": error.reason, "code": 500}
    return type(stand_in), stand_in, None


@functools.cache
def _exception_class(module: str, name: str) -> type[Exception]:
    return type(name, (Exception,), {"__module__": module})
