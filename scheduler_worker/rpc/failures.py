"""The form in which an exception crosses the wire."""

import functools

from oslo_messaging import RPCDispatcherError

from scheduler_worker.model import errors

# Nova's client turns a failure into its own class only if it seems to come from this module.
_NOVA_MODULE = "nova.exception"
_KNOWN_TO_NOVA = (
    errors.AllocationUpdateFailed,
    errors.NoValidHost,
    errors.SchedulerHostFilterNotFound,
    errors.UnsupportedPolicyException,
)

Failure = tuple[type[Exception], Exception, None]


def is_expected(error: Exception) -> bool:
    """Whether its text was written for callers. Any other could hold anything."""
    return isinstance(error, errors.SchedulerError | RPCDispatcherError)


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
