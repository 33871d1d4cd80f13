"""The command `scheduler-manage capacity`."""

import argparse
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cliff.formatters.base import ListFormatter

from scheduler_worker.client import InvalidRequest
from scheduler_worker.cmd.manage import placing
from scheduler_worker.cmd.manage.base import Arguments, Row, Showing, cell
from scheduler_worker.cmd.manage.flavors import Answer, flavors_of, room_in_words
from scheduler_worker.cmd.manage.inputs.requests import read_requests
from scheduler_worker.cmd.manage.inputs.tables import Entry
from scheduler_worker.cmd.manage.questions import Question
from scheduler_worker.cmd.manage.tables import fitted, terminal_width, wrapped
from scheduler_worker.model import progress
from scheduler_worker.model.text import counted, printable, some_of


class Capacity(Question, Showing):
    """Count how many more instances of a kind fit, in all and in each zone. Claims nothing.

    A `--request` file with a list of flavors gives a row for each. If one of them is invalid, it
    counts 0, and a column gives the reasons. With a what-if flag, `before` is the count without it.
    """

    # `take_action` keeps the entries of --request here, as standard input can be read only once.
    _entries: list[Entry]
    _answers: list[Answer]

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--flavors", dest="request", metavar="FILE", help="Another name for --request."
        )

    def take_action(self, parsed_args: Arguments) -> tuple[Sequence[str], Iterable[Any]]:
        self._entries = read_requests(parsed_args.request) if parsed_args.request else []
        if len(self._entries) <= 1:
            return super().take_action(parsed_args)
        flavors = flavors_of(self._entries, functools.partial(placing.with_flags, parsed_args))
        with self.answerer(parsed_args, compares=True) as answerer:
            self._answers = answers = answerer.capacities(flavors)
        zones = _zones(answers)
        more = ["reason"] * any(each["is_invalid"] for each in answers)
        more += ["before"] * _is_compared(answers)
        more += ["is_exact"] * (not all(each["is_exact"] for each in answers))
        return ["flavor", "instances", *map(printable, zones), *more], [
            [cell(each["flavor"], parsed_args.formatter), each["instances"]]
            + [each["zones"].get(zone, 0) for zone in zones]
            + [cell(each.get(name), parsed_args.formatter) for name in more]
            for each in answers
        ]

    def fields(self, args: Arguments) -> Row:
        if args.request and not self._entries:
            raise InvalidRequest(f"{args.request}: has no requests")
        request = placing.with_flags(args, self._entries[0].fields if args.request else {})
        with self.answerer(args, compares=True) as answerer:
            self._answers = [answerer.capacity(**request)]
        return self._answers[0]

    def produce_output(self, parsed_args: Arguments, column_names: Sequence[str], data: Any) -> int:
        width = parsed_args.max_width = parsed_args.max_width or terminal_width()
        is_for_people = parsed_args.formatter == "table" and not parsed_args.columns
        if len(self._answers) == 1:
            super().produce_output(parsed_args, column_names, data)
        elif is_for_people:
            self.say(*_table(self._answers, width), "")
        elif not isinstance(self.formatter, ListFormatter):
            raise InvalidRequest(f"-f {parsed_args.formatter} cannot show a list of flavors.")
        else:
            shown = [name in (parsed_args.columns or column_names) for name in column_names]
            header, *rows = (list(itertools.compress(row, shown)) for row in (column_names, *data))
            with progress.hidden():
                self.formatter.emit_list(header, rows, self.app.stdout, parsed_args)
        if is_for_people:
            self.say(*wrapped(printable(" ".join(_summary(self._answers))), width))
        doubts = (sentence for each in self._answers for sentence in each.get("doubts", ()))
        self.report_unknowns(dict.fromkeys(doubts))
        return 0


def _zones(answers: Sequence[Answer]) -> list[str]:
    return sorted({zone for each in answers for zone in each["zones"]})


def _table(answers: Sequence[Answer], width: int) -> Iterator[str]:
    zones, is_compared = _zones(answers), _is_compared(answers)
    headings = ["flavor", "instances", *["before", "change"] * is_compared, *zones, "reason"]
    rows = [
        [
            each["flavor"],
            room_in_words(each),
            *([_before(each), _change(each)] if is_compared else ()),
            *(f"{each['zones'].get(zone, 0):,}" for zone in zones),
            each.get("reason", ""),
        ]
        for each in answers
    ]
    if not any(row[-1] for row in rows):
        headings[-1] = ""
    return fitted([headings, *rows], "<" + ">" * (len(headings) - 2) + "<", width)


def _summary(answers: Sequence[Answer]) -> Iterator[str]:
    if len(answers) == 1:
        (only,) = answers
        yield f"There is room for {room_in_words(only)} more."
        if "before" in only:
            yield f"Without the change it is {_before(only)}, so the change is {_change(only)}."
    else:
        full = [each["flavor"] for each in answers if not each["instances"]]
        yield f"There is room for {len(answers) - len(full)} of {counted(len(answers), 'flavor')}."
        yield from [f"There is none for {some_of(full)}."] if full else ()
        yield "Each figure is for that flavor alone, as they all share the same room."
    if any(each["instances"] < each.get("without_reserve", 0) for each in answers):
        yield "That is besides the room that is kept for a failure."
    if any(each.get("is_estimate") for each in answers):
        yield 'Where it says "about", the figures of the zones are estimates too.'


def _is_compared(answers: Sequence[Answer]) -> bool:
    return any("before" in each for each in answers)


def _before(answer: Answer) -> str:
    return room_in_words(answer | {"instances": answer.get("before", 0)})


def _change(answer: Answer) -> str:
    change = f"{answer['instances'] - answer.get('before', 0):+,}"
    if answer["is_exact"]:
        return change
    # The difference of two lower bounds says nothing.
    return f"about {change}" if answer.get("is_estimate") else "not known"
