"""The base of the commands that print a row for each thing.

People get a table that fits the terminal, and a summary. With -f, a program gets every column.
"""

import abc
import argparse
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from cliff import lister

from scheduler_worker.cmd.manage.base import Arguments, Command, Row, cell, flat, key_value
from scheduler_worker.cmd.manage.tables import fitted, terminal_width, wrapped
from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.model import progress
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.text import printable, some_of

LOG = logging.getLogger(__name__)

Conditions = list[tuple[str, str]]
Choices = Mapping[str, Sequence[str]]

_ITEMS_SHOWN = 3
_YES_OR_NO = "yes", "no", "true", "false"


def in_brief(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return some_of(value, _ITEMS_SHOWN) if isinstance(value, list) else flat(value)


def percent(value: float) -> str:
    return f"{value:.0f}%"


def to_the_second(time: str) -> str:
    """Shortens a time in ISO 8601, which must be in UTC."""
    return time[:19].replace("T", " ")


class Column(NamedTuple):
    """A column of the table for people. It is left out if no row has anything in it."""

    key: str
    # By default, this is the key.
    heading: str = ""
    # This is given a row's value, unless that is None.
    text: Callable[[Any], str] = in_brief


class Listing(Command, lister.Lister):
    # These are the columns for programs. `rows` may alter them, as it runs first.
    columns: Sequence[str]
    # These are the columns for people. Put long text last, as only the last is wrapped in place.
    table: Sequence[Column] = ()

    @abc.abstractmethod
    def rows(self, args: Arguments) -> Iterable[Row]: ...

    @abc.abstractmethod
    def summary(self, rows: Sequence[Row]) -> Iterable[str]:
        """The sentences that follow the table."""

    def is_worth_a_line(self, row: Row) -> bool:
        """A row that the summary covers may be left out of the table for people."""
        return True

    def chosen_rows(self, args: Arguments) -> list[Row]:
        return list(self.rows(args))

    def take_action(self, parsed_args: Arguments) -> tuple[Sequence[str], Iterable[Any]]:
        self._rows, form = self.chosen_rows(parsed_args), parsed_args.formatter
        return self.columns, (
            [cell(x.get(name), form) for name in self.columns] for x in self._rows
        )

    def produce_output(self, parsed_args: Arguments, column_names: Sequence[str], data: Any) -> int:
        width = parsed_args.max_width = parsed_args.max_width or terminal_width()
        if parsed_args.formatter != "table" or parsed_args.columns:
            with progress.hidden():
                super().produce_output(parsed_args, column_names, list(data))
        else:
            self.say(*self.lines(self._sorted(parsed_args), width))
        if parsed_args.formatter == "table":
            sentences = map(printable, self.summary(self._rows))
            self.say(*(line for each in sentences for line in wrapped(each, width)))
        return 0

    def lines(self, rows: Sequence[Row], width: int) -> Iterator[str]:
        headings, alignment, texts = [], "", []
        rows = list(filter(self.is_worth_a_line, rows))
        for key, heading, text in self.table or map(Column, self.columns):
            values = [row.get(key) for row in rows]
            if any(column := ["" if each is None else text(each) for each in values]):
                headings.append(heading or key)
                alignment += ">" if any(type(each) in (int, float) for each in values) else "<"
                texts.append(column)
        if texts:
            yield from fitted([headings, *zip(*texts, strict=True)], alignment, width)
            yield ""

    def _sorted(self, args: Arguments) -> list[Row]:
        """Sorts as cliff does, but by a column's heading too."""
        keys, rows = {each.heading.lower(): each.key for each in self.table}, self._rows
        for name in reversed(args.sort_columns):
            order = functools.partial(_order, keys.get(name.lower(), name.lower()))
            rows = sorted(rows, key=order, reverse=args.sort_direction == "desc")
        return rows


class FilteredListing(Listing):
    """A listing that takes --where.

    A condition on one of its `columns` is applied here. The others are about hosts: `rows` gets
    them as `args.where`, and must give only the rows that concern such a host.
    """

    # These columns have one of a few fixed values.
    choices: ClassVar[Choices] = {}

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        add_where(
            parser,
            "Only the rows with this value in a column, or else those that concern a host with "
            "this label or aggregate metadata. If repeated, with all of them.",
        )
        return parser

    def chosen_rows(self, args: Arguments) -> list[Row]:
        keys = {each.heading: each.key for each in self.table if each.key in self.columns}
        named = [(keys.get(key, key), value) for key, value in args.where]
        on_columns, on_hosts = split(named, self.columns)
        rows = self.rows(Arguments(**vars(args) | {"where": on_hosts}))
        return rows_where(rows, on_columns, self.choices)


def add_where(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument(
        "--where", metavar="KEY=VALUE", type=key_value, action="append", default=[], help=help
    )


def split(where: Conditions, columns: Sequence[str]) -> tuple[Conditions, Conditions]:
    """Returns the conditions that are on these columns, and those that are on hosts."""
    return [x for x in where if x[0] in columns], [x for x in where if x[0] not in columns]


def rows_where(rows: Iterable[Row], conditions: Conditions, choices: Choices) -> list[Row]:
    """Returns the rows that meet every condition. A slip must not pass for an empty answer."""
    chosen, unmet, examples = [], dict.fromkeys(conditions), dict[str, Any]()
    for row in rows:
        met = [each for each in conditions if _has(row.get(each[0]), each[1])]
        if len(met) == len(conditions):
            chosen.append(row)
        for each in met:
            unmet.pop(each, None)
        examples |= {key: row[key] for key, _ in unmet if row.get(key) not in (None, "", [], {})}
    for key, wanted in unmet:
        example = examples.get(key)
        allowed = _YES_OR_NO if isinstance(example, bool) else choices.get(key)
        if allowed and wanted.lower() not in allowed:
            raise InvalidRequest(f"--where {key}={wanted}: give one of {', '.join(allowed)}.")
        if not allowed and example is not None:
            LOG.warning(
                "No row has %s=%s. One has, for example, %s.", key, wanted, in_brief(example)
            )
    return chosen


def host_test(workers: Workers, where: Conditions) -> Callable[[Iterable[str]], bool]:
    """Returns a test of whether any of some hosts meets the conditions. With none, all pass."""
    if not where:
        return lambda hosts: True
    names = {node[key] for node in workers.hosts_where(where) for key in ("host", "nodename")}
    return lambda hosts: not names.isdisjoint(hosts)


def _has(value: Any, wanted: str) -> bool:
    if isinstance(value, bool):
        return wanted.lower() in (str(value).lower(), in_brief(value))
    if isinstance(value, dict):
        return wanted in value or wanted in (f"{key}={each}" for key, each in value.items())
    items = value if isinstance(value, list) else [value]
    return any(flat(each).casefold() == wanted.casefold() for each in items)


def _order(key: str, row: Row) -> tuple[bool, Any]:
    value = row.get(key)
    return value is None, value if isinstance(value, int | float) else flat(value)
