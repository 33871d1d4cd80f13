"""The failures that callers and operators see."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar, TypeVarTuple

from scheduler_worker.model.refusal import Refusal
from scheduler_worker.model.text import abridged

T = TypeVar("T")
Args = TypeVarTuple("Args")


class SchedulerError(Exception):
    """A failure whose text is fit to send to a caller."""


class NoValidHost(SchedulerError):
    """The request cannot be placed. Tenants read the reason, so it must name no host."""

    PREFIX = "No valid host was found. "

    def __init__(self, reason: str | Refusal) -> None:
        self.refusal = reason if isinstance(reason, Refusal) else Refusal(remark=reason)
        self.reason = str(reason)
        super().__init__(self.PREFIX + self.reason)

    @classmethod
    def from_message(cls, message: str) -> Self:
        """From another process, the error arrives as Nova's format has it: a class and a text."""
        return cls(message.removeprefix(cls.PREFIX))


class InvalidRequest(SchedulerError):
    """A message is malformed or past a limit."""

    def __init__(self, problem: object) -> None:
        super().__init__(abridged(str(problem)))  # The text may quote a message of any length.


class UnsupportedPolicyException(SchedulerError):
    """No enabled plug-in enforces the policy of the request's server group."""


class SchedulerHostFilterNotFound(SchedulerError):
    """A request's own filter list names filters that do not exist."""


class AllocationUpdateFailed(SchedulerError):
    """Something else changed the instance's allocations in Placement during the claim."""


class PluginFailed(SchedulerError):
    """A filter or weigher raised an exception."""


class SchedulerUnavailable(SchedulerError):
    """No decision could be made just now. The same request may succeed later."""


class OptionFault(NamedTuple):
    """What is wrong with one option. `conf.load` adds which file sets that option."""

    section: str
    name: str
    problem: str
    # This is a space if the option is the subject of `problem`, as in "is not a URL".
    separator: str = ": "

    def __str__(self) -> str:
        return f"[{self.section}] {self.name}{self.separator}{self.problem}"


class ConfigError(Exception):
    """The settings cannot be used. The error lists every fault that was found."""

    def __init__(self, *faults: str | OptionFault) -> None:
        # `causes` are the faults as they were given, and `faults` are the same in words.
        self.causes = faults
        self.faults = tuple(map(str, faults))
        super().__init__("; ".join(self.faults))


def outcome_of(action: Callable[[*Args], T], *args: *Args) -> T | Exception:
    """Returns the action's result or its exception, so that one of many actions can fail alone."""
    try:
        return action(*args)
    except Exception as error:
        return error


def result_of(outcome: T | Exception) -> T:
    """Undoes `outcome_of`: returns the result, or raises the exception."""
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
