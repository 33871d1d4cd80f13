"""The commands' base classes, argument types and output.

A command's docstring is its help. Output may hold names that tenants chose, so it is escaped for
whatever will read it: a terminal, a spreadsheet or a shell.
"""

import abc
import argparse
import contextlib
import logging
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from cliff import command, show

from scheduler_worker.bus.wire.objects import seconds
from scheduler_worker.cmd.manage import Manage
from scheduler_worker.cmd.manage.tables import terminal_width
from scheduler_worker.model import progress
from scheduler_worker.model.text import printable

LOG = logging.getLogger(__name__)

Arguments = argparse.Namespace
Row = Mapping[str, Any]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
# This matches only the forms of ISO 8601 that mean what they seem to. `fromisoformat` accepts more:
# to it, "10.30" is 0.3 s past ten, and the zone in "2030-02-05+02:00" is the time of day.
_TIME = re.compile(
    r"""
    (?P<date> \d{4}-\d\d-\d\d | \d{8} )
    (?: [T\ ] (?P<hour> \d\d | \d(?=:) )
        (?P<rest> :?[0-5]\d (?: :?[0-5]\d (?:[.,]\d+)? )? )?
        # An offset needs the minutes before it, as "10-12" may be twelve minutes past ten.
        \ ? (?: Z | UTC | (?(rest) (?P<offset> [+-]\d\d (?: :?[0-5]\d )? ) ) )?
    )?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_STRUCTURED_FORMATS = ("json", "yaml")


class Command(command.Command):
    app: Manage
    # A command sets this if it prints its result as usual, and yet must exit with a failure.
    exit_status = 0
    # A command sets this if it prints JSON or the like, and has more to say besides.
    prose_goes_to_stderr = False

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        pass

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        self.add_arguments(parser)
        return parser

    def get_epilog(self) -> str:
        # To write an epilog, cliff would read the file list of every installed package,
        # which is slow.
        return ""

    def run(self, parsed_args: Arguments) -> int:
        with progress.task(str(self.cmd_name)):
            return self._run(parsed_args) or self.exit_status

    def _run(self, args: Arguments) -> int:
        return super().run(args)

    def report_unknowns(self, sentences: Iterable[str]) -> None:
        """Logs each fact that the answer lacks. The command goes on, but exits with 1."""
        for sentence in sentences:
            LOG.error("%s", sentence)
            self.exit_status = 1

    def say(self, *lines: str) -> None:
        stream = self.app.stderr if self.prose_goes_to_stderr else self.app.stdout
        text = "".join(f"{printable(line)}\n" for line in lines)
        with progress.hidden():
            print(text, end="", file=stream, flush=True)


class Showing(Command, show.ShowOne):
    """A command that prints the fields of one thing."""

    @abc.abstractmethod
    def fields(self, args: Arguments) -> Row: ...

    def take_action(self, parsed_args: Arguments) -> tuple[Sequence[str], Iterable[Any]]:
        fields = self.fields(parsed_args)
        return list(fields), [cell(value, parsed_args.formatter) for value in fields.values()]

    def produce_output(self, parsed_args: Arguments, column_names: Sequence[str], data: Any) -> int:
        parsed_args.max_width = parsed_args.max_width or terminal_width()
        with progress.hidden():
            return super().produce_output(parsed_args, column_names, data)


class Narrated(Showing):
    """A command that prints `lines` of prose by default, and `fields` if given -f or -c."""

    @abc.abstractmethod
    def lines(self, args: Arguments) -> Iterable[str]: ...

    def _run(self, args: Arguments) -> int:
        if args.formatter != "table" or args.columns:
            return super()._run(args)
        self.say(*self.lines(args))
        return 0


def cell(value: Any, formatter: str) -> Any:
    """Escapes a value, so that whatever reads this output format will not execute any of it."""
    if formatter in _STRUCTURED_FORMATS or isinstance(value, int | float):
        return value
    if formatter == "table":
        return "\n".join(map(printable, _lines(value)))
    text = printable(flat(value))
    if formatter == "csv" and text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    # cliff puts a shell value in double quotes, and escapes only those.
    return re.sub(r"([$`\\])", r"\\\1", text) if formatter == "shell" else text


def moment(text: str, direction: int) -> float:
    """Reads a time, or a span such as 12h, as seconds since the epoch.

    A span counts back from now if `direction` is -1, and ahead if it is 1.
    """
    words = " ".join(text.split())
    # A date may match the pattern and yet not exist, like the 30th of February.
    with contextlib.suppress(ValueError, OverflowError):
        if span := re.fullmatch(r"([0-9]{1,9}) ?([smhd])", words):
            then = time.time() + direction * int(span[1]) * _UNITS[span[2]]
            return seconds(datetime.fromtimestamp(then, UTC))
        if parts := _TIME.fullmatch(words):
            date, hour, rest, offset = parts.groups("")
            return seconds(datetime.fromisoformat(f"{date}T{hour:0>2}{rest}{offset}"))
    raise argparse.ArgumentTypeError(f"{text!r} is not like 2030-01-31T12:00 or 12h")


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def counting_number(text: str) -> int:
    if not (number := whole_number(text)):
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _lines(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}: {flat(item)}" for key, item in value.items()]
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        return [flat(item) for item in value]
    return [flat(value)]


def flat(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{key}={flat(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(flat, value))
    return "" if value is None else str(value)
