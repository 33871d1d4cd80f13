"""Reads CSV, JSON, JSON Lines and YAML into entries, whatever spreadsheet or program saved them."""

import contextlib
import csv
import functools
import io
import itertools
import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from scheduler_worker.cmd.manage.inputs import yaml_text
from scheduler_worker.cmd.manage.inputs.cells import each_once
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.text import closest

_SEPARATORS = ",;\t|"
# A title and a few notes may stand above the header.
_HEADER_SEARCH_ROWS = 50
_GUESSES = 200
_COLUMN_NAME = re.compile(r"[^=:{}]{1,40}")
_BLANK = re.compile(r"\s*")
# No decoded file holds a lone surrogate.
_END = "\ud800"
_TOTALS_LABEL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)
# The lines that frame a table of `openstack`, or underline a header in Markdown.
_RULE = re.compile(r"(?=.*---)[-+:| ]+")
_FORMAT_ADVICE = "; if `openstack` printed it, add -f json"


class Entry(NamedTuple):
    """A row of a table, or an object of JSON or YAML."""

    path: str
    line: int
    fields: dict[str, Any]
    is_row: bool = False
    # The names as the file has them, those of empty fields too.
    names: Collection[str] = ()

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the file and the line to a fault."""
        try:
            yield
        except InvalidRequest as fault:
            raise _fault(self.path, self.line, fault) from None


class Vocabulary:
    """The fields of a kind of file. Letter case, spaces and hyphens in a name do not matter.

    `lookalikes` has, by field, a pattern of other words for it. They are too unsure to act on.
    """

    def __init__(
        self,
        names: Collection[str],
        aliases: Mapping[str, str],
        lookalikes: Mapping[str, str],
        key: str,
        other_keys: Collection[str] = (),
    ) -> None:
        self._lookalikes = lookalikes
        # Every row asks about the same few names.
        self.likely = functools.lru_cache(self._likely)
        self._fields = {_folded(name): name for name in names}
        self._fields |= {_folded(alias): name for alias, name in aliases.items()}
        # The column by which a header is recognised, and any others that will do.
        self.key = key
        self.keys = {key, *other_keys}

    def field(self, name: str) -> str | None:
        return self._fields.get(_folded(name))

    def spelt(self, names: Iterable[str]) -> list[str]:
        """Known names in their own spelling. No two may mean the same."""
        spelt = [self.field(name) or name for name in names]
        return list(each_once([(name, None) for name in spelt]))

    def respelt(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.spelt(fields), fields.values(), strict=True))

    def check_spelling(self, name: str, others: Iterable[str] = ()) -> None:
        """For a name that is no field: it must not be a slip for one that the `others` lack."""
        if (field := self._misspelt(name)) and field not in map(self.field, others):
            raise InvalidRequest(f"unknown field {name!r}{_question(name, field)}")

    def _misspelt(self, name: str) -> str | None:
        """A slip keeps a word's first letter and about its length: "vRAM" is another word."""
        typed = _folded(name)
        alike = [x for x in self._fields if x[0] == typed[:1] and abs(len(x) - len(typed)) <= 1]
        return self._fields.get(closest(typed, alike) or "")

    def _likely(self, name: str) -> str | None:
        """The field that an unknown name probably stands for."""
        return self._misspelt(name) or first_match(self._lookalikes, name)

    def guess(self, name: str, others: Iterable[str] = ()) -> str:
        field = self.likely(name)
        return _question(name, field) if field and field not in map(self.field, others) else ""

    def near_miss(self, field: str, names: Iterable[str]) -> str:
        """For a field that is missing."""
        for name in names:
            if not self.field(name) and self.likely(name) == field:
                remedy = "convert and rename" if _other_unit(name, field) else "rename"
                return f"; if that is {name!r}, {remedy} it"
        return ""


def first_match(patterns: Mapping[str, str], name: str) -> str | None:
    """The first field whose pattern is found in the name, less its capitals, gaps and brackets."""
    folded = _folded(name)
    return next((field for field, words in patterns.items() if re.search(words, folded)), None)


def _question(name: str, field: str) -> str:
    unit = _other_unit(name, field)
    return f": did you mean {field}{f', which is not in {unit}' if unit else ''}?"


def _other_unit(name: str, field: str) -> str | None:
    """The unit that the name ends in, if the field has another."""
    given, wanted = (re.search("([kmgt])i?b$", _folded(each)) for each in (name, field))
    return f"{given[1].upper()}B" if given and wanted and given[1] != wanted[1] else None


def read_text(path: str) -> str:
    """`-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _fault(path, line, "is not UTF-8; save the file with that encoding") from None


def read_entries(path: str, vocabulary: Vocabulary) -> list[Entry]:
    """Known fields get their own spelling, and empty cells are left out."""
    text = read_text(path)
    if not text.strip():
        raise InvalidRequest(f"{path}: is empty")
    if text.lstrip().startswith(("{", "[")):
        found = _json_entries(path, text)
    elif yaml_text.is_yaml(text):
        found = _yaml_entries(path, text)
    else:
        found = _csv_entries(path, text, vocabulary)
    entries = []
    for entry in found:
        given = {name: value for name, value in entry.fields.items() if value not in (None, "")}
        with entry.blamed():
            fields = vocabulary.respelt(given)
        entries.append(entry._replace(fields=fields, names=entry.names or tuple(entry.fields)))
    return entries


def _yaml_entries(path: str, text: str) -> Iterator[Entry]:
    line = 1
    try:
        for line, load in yaml_text.members(text):
            with Entry(path, line, {}).blamed():
                fields = parse(load(), dict[str, Any], "")
            yield Entry(path, line, fields)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else line
        raise _fault(path, line, f"is not YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise _fault(path, line, f"is not YAML: {error}") from None


def _json_entries(path: str, text: str) -> Iterator[Entry]:
    """One value after another, be each on a line or on many. A list stands for its members."""
    line, counted_to = 1, 0
    try:
        for position, fields in _json_values(text):
            line, counted_to = line + text.count("\n", counted_to, position), position
            if not isinstance(fields, dict):
                raise _fault(path, line, "expected a JSON object")
            yield Entry(path, line, fields)
    except json.JSONDecodeError as error:
        raise _fault(path, error.lineno, f"is not JSON: {error.msg}") from None


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each with where it starts, so that a member of a list too is blamed on its own line."""
    decoder = json.JSONDecoder(object_pairs_hook=each_once)
    position = _after_blanks(text, 0)
    while position < len(text):
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError:
            raise
        except InvalidRequest as fault:
            raise json.JSONDecodeError(str(fault), text, position) from None
        except (RecursionError, ValueError):
            raise json.JSONDecodeError("too deep, or a number too long", text, position) from None
        if isinstance(value, list):
            for member in value:
                position = _after_blanks(text, position + 1)  # past the bracket or the comma
                yield position, member
                position = _after_blanks(text, decoder.raw_decode(text, position)[1])
        else:
            yield position, value
        position = _after_blanks(text, end)


def _after_blanks(text: str, position: int) -> int:
    blanks = _BLANK.match(text, position)
    return blanks.end() if blanks else position


def _csv_entries(path: str, text: str, vocabulary: Vocabulary) -> Iterator[Entry]:
    header, rows = _find_header(path, text, vocabulary)
    for line, cells in rows:
        if cells in (header, [_END]) or not any(cells) or _RULE.fullmatch("".join(cells)):
            continue
        if cells[-1].endswith(_END):
            raise _fault(path, line, "opens a quote that is never closed")
        if any(cells[len(header) :]):
            raise _fault(path, line, f"has {len(cells)} cells, but the header has {len(header)}")
        if _TOTALS_LABEL.fullmatch(label := next(filter(None, cells))):
            raise _fault(path, line, f"{label!r} looks like a row of totals: delete or rename it")
        named = zip(header, cells, strict=False)
        yield Entry(path, line, {name: cell for name, cell in named if name}, True, header)


def _find_header(
    path: str, text: str, vocabulary: Vocabulary
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The first row that has the key column under some separator, and the rows after it."""
    seen: list[str] = []
    for separator in _SEPARATORS:
        rows = _rows(path, text, separator)
        for line, cells in itertools.islice(rows, _HEADER_SEARCH_ROWS):
            names = list(filter(None, cells))
            if names == ["Field", "Value"]:
                raise _fault(path, line, f"has a row for each field, not a column{_FORMAT_ADVICE}")
            if vocabulary.keys.intersection(map(vocabulary.field, names)) and len(names) > 1:
                with Entry(path, line, {}).blamed():
                    vocabulary.spelt(names)
                return cells, rows
            seen += filter(_COLUMN_NAME.fullmatch, names) if len(names) > 1 else ()
    if re.search(r"^\s?[{[]", text, re.MULTILINE):
        raise _fault(path, 1, "is not JSON: delete the text before the first { or [")
    problem = f"is not JSON, and has no header with {vocabulary.key!r} and others"
    advice = vocabulary.near_miss(vocabulary.key, seen[:_GUESSES]) or _FORMAT_ADVICE
    raise _fault(path, 1, problem + advice)


def _rows(path: str, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each with its first line. The last is `_END` alone, unless an open quote has taken that."""
    lines = itertools.chain(io.StringIO(text, newline=""), [_END])
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise _fault(path, line, error) from None


def _folded(name: str) -> str:
    return re.sub(r"[\s_()-]+", "", name.lower())


def _fault(path: str, line: int, cause: object) -> InvalidRequest:
    return InvalidRequest(f"{path}, line {line}: {cause}")
