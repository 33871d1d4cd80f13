"""What the commands share: their arguments, and output in which users' text stays text."""

import abc
import argparse
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar

from cliff import command, lister, show

from scheduler_worker.cmd.manage import Manage
from scheduler_worker.model.text import printable
from scheduler_worker.wire.objects import seconds

Arguments = argparse.Namespace
Row = Mapping[str, Any]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_STRUCTURED_FORMATS = ("json", "yaml")


class Command(command.Command):
    app: Manage
    # Set by a command that has printed its result and yet has bad news.
    exit_status = 0

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        pass

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        self.add_arguments(parser)
        return parser

    def get_epilog(self) -> str:
        return ""  # cliff would read every installed package's file list to write one

    def run(self, parsed_args: Arguments) -> int:
        return super().run(parsed_args) or self.exit_status

    def say(self, *lines: str) -> None:
        print(*map(printable, lines), sep="\n", file=self.app.stdout, flush=True)


class Listing(Command, lister.Lister):
    columns: ClassVar[Sequence[str]]

    @abc.abstractmethod
    def rows(self, args: Arguments) -> Iterable[Row]: ...

    def take_action(self, parsed_args: Arguments) -> tuple[Sequence[str], Iterable[Any]]:
        return tabulate(self.columns, self.rows(parsed_args), parsed_args.formatter)


class Showing(Command, show.ShowOne):
    @abc.abstractmethod
    def fields(self, args: Arguments) -> Row: ...

    def take_action(self, parsed_args: Arguments) -> tuple[Sequence[str], Iterable[Any]]:
        fields = self.fields(parsed_args)
        return list(fields), [cell(value, parsed_args.formatter) for value in fields.values()]


class Narrated(Showing):
    """Tells people its result in prose, where others would print a table."""

    @abc.abstractmethod
    def lines(self, fields: Row) -> Iterable[str]: ...

    def run(self, parsed_args: Arguments) -> int:
        if parsed_args.formatter != "table" or parsed_args.columns:
            return super().run(parsed_args)
        self.say(*self.lines(self.fields(parsed_args)))
        return self.exit_status


def tabulate(
    columns: Sequence[str], rows: Iterable[Row], formatter: str
) -> tuple[Sequence[str], list[list[Any]]]:
    return columns, [[cell(row.get(name), formatter) for name in columns] for row in rows]


def cell(value: Any, formatter: str) -> Any:
    """The value, in a form that whatever reads this format will not act on."""
    if formatter in _STRUCTURED_FORMATS or isinstance(value, int | float):
        return value
    if formatter == "table":
        return "\n".join(map(printable, _lines(value)))
    text = printable(_flat(value))
    if formatter == "csv" and text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    # cliff puts a shell value in double quotes, and escapes only those.
    return re.sub(r"([$`\\])", r"\\\1", text) if formatter == "shell" else text


def moment(text: str, direction: int) -> float:
    """A time, or a span that goes back (-1) or ahead (1) from now."""
    if age := re.fullmatch(r"([0-9]{1,9}) ?([smhd])", text):
        return time.time() + direction * int(age[1]) * _UNITS[age[2]]
    try:
        return seconds(datetime.fromisoformat(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 2030-01-31T12:00 or 12h") from None


def key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _lines(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}: {_flat(item)}" for key, item in value.items()]
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        return [_flat(item) for item in value]
    return [_flat(value)]


def _flat(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{key}={_flat(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_flat, value))
    return "" if value is None else str(value)
