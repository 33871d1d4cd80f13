"""Reads CSV, JSON, JSON Lines and YAML into entries, whatever spreadsheet or program saved them."""

import contextlib
import csv
import functools
import io
import itertools
import json
import re
import sys
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from scheduler_worker.cmd.manage.inputs import yaml_text
from scheduler_worker.cmd.manage.inputs.cells import unique_keys
from scheduler_worker.model import progress
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.text import closest

_SEPARATORS = ",;\t|"
# A title and a few notes may stand above the header.
_HEADER_SEARCH_ROWS = 50
_MAX_NAMES_TO_GUESS_FROM = 200
_COLUMN_NAME = re.compile(r"[^=:{}]{1,40}")
_BLANK = re.compile(r"\s*")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
# This marks the end of a CSV file. It is a lone surrogate, which no decoded file can hold.
_END = "\ud800"
_TOTALS_LABEL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)
# This matches the lines that frame a table of `openstack`, or underline a header in Markdown.
_BORDER_LINE = re.compile(r"(?=.*---)[-+:| ]+")
_FENCE = re.compile(r"^(```|~~~)[`~]*\w*[ \t\r]*$", re.MULTILINE)
_FORMAT_ADVICE = "; if `openstack` printed it, add -f json"


class Entry(NamedTuple):
    """A row of a table, or an object of JSON or YAML."""

    path: str
    line: int
    fields: dict[str, Any]
    is_row: bool = False
    # These are the field names as the file spells them, including those of empty fields.
    names: Collection[str] = ()

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Adds the entry's file and line to any InvalidRequest that is raised inside the block."""
        try:
            yield
        except InvalidRequest as fault:
            raise _fault(self.path, self.line, fault) from None


class Vocabulary:
    """The field names of one kind of file. Case, spaces and hyphens in a name do not matter.

    `aliases` are other names that are accepted for a field. `lookalikes` has, for each field, a
    pattern of names that might mean it. Those are only suggested, and are never accepted.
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
        # This is cached, because every row has the same few names.
        self.likely = functools.lru_cache(self._likely)
        self._fields = {_folded(name): name for name in names}
        self._fields |= {_folded(alias): name for alias, name in aliases.items()}
        # A CSV file's header is the first row that has the column `key`, or one of `other_keys`.
        self.key = key
        self.keys = {key, *other_keys}

    def field(self, name: str) -> str | None:
        return self._fields.get(_folded(name))

    def canonical_names(self, names: Iterable[str]) -> list[str]:
        """Returns the names, with known ones in their proper spelling. Refuses a repeated field."""
        canonical_names = [self.field(name) or name for name in names]
        return list(unique_keys([(name, None) for name in canonical_names]))

    def respelt(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields under their proper names."""
        return dict(zip(self.canonical_names(fields), fields.values(), strict=True))

    def check_spelling(self, name: str, others: Iterable[str] = ()) -> None:
        """Refuses an unknown name if it is a typo for a field that is not among the `others`."""
        if (field := self._misspelt(name)) and field not in map(self.field, others):
            raise InvalidRequest(f"unknown field {name!r}{_did_you_mean(name, field)}")

    def _misspelt(self, name: str) -> str | None:
        """Returns the field for which the name is a typo, if any.

        A typo keeps the first letter and about the same length, so "vRAM" is not one for "ram".
        """
        typed = _folded(name)
        alike = [x for x in self._fields if x[0] == typed[:1] and abs(len(x) - len(typed)) <= 1]
        return self._fields.get(closest(typed, alike) or "")

    def _likely(self, name: str) -> str | None:
        """Returns the field that an unknown name probably stands for."""
        return self._misspelt(name) or first_match(self._lookalikes, name)

    def guess(self, name: str, others: Iterable[str] = ()) -> str:
        """Returns a "did you mean" to end a message about an unknown name, or an empty string."""
        field = self.likely(name)
        return _did_you_mean(name, field) if field and field not in map(self.field, others) else ""

    def near_miss(self, field: str, names: Iterable[str]) -> str:
        """Returns advice on a missing field if one of the names may mean it, or else nothing."""
        for name in names:
            if not self.field(name) and self.likely(name) == field:
                remedy = "convert and rename" if _other_unit(name, field) else "rename"
                return f"; if that is {name!r}, {remedy} it"
        return ""


def first_match(patterns: Mapping[str, str], name: str) -> str | None:
    """Returns the first field whose pattern is found in the name, ignoring case and separators."""
    folded = _folded(name)
    return next((field for field, words in patterns.items() if re.search(words, folded)), None)


def _did_you_mean(name: str, field: str) -> str:
    unit = _other_unit(name, field)
    return f": did you mean {field}{f', which is not in {unit}' if unit else ''}?"


def _other_unit(name: str, field: str) -> str | None:
    """Returns the unit that the name ends in, such as GB, if the field has a different one."""
    given, wanted = (re.search("([kmgt])i?b$", _folded(each)) for each in (name, field))
    return f"{given[1].upper()}B" if given and wanted and given[1] != wanted[1] else None


def read_text(path: str) -> str:
    """Reads a UTF-8 file. The path `-` means standard input."""
    try:
        with progress.hidden():  # The operator may be typing it.
            data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _fault(path, line, "is not UTF-8; save the file with that encoding") from None


def read_entries(path: str, vocabulary: Vocabulary) -> list[Entry]:
    """Reads a file in any format."""
    return list(entries_in(path, read_text(path), vocabulary))


def entries_in(path: str, text: str, vocabulary: Vocabulary) -> Iterator[Entry]:
    """Yields a file's entries one by one, as together they take many times the room of its text.

    Known fields get their proper names, and empty ones are dropped.
    """
    if (start := _after_blanks(text, 0)) == len(text):
        raise InvalidRequest(f"{path}: is empty")
    if text[start] in "{[":
        found = _json_entries(path, text)
    elif fence := _FENCE.search(text):
        line = text.count("\n", 0, fence.start()) + 1
        raise _fault(path, line, "is a Markdown fence: keep only what is between the fences")
    elif yaml_text.is_yaml(text):
        found = _yaml_entries(path, text)
    else:
        found = _csv_entries(path, text, vocabulary)
    for entry in found:
        given = {name: value for name, value in entry.fields.items() if value not in (None, "")}
        with entry.locating_errors():
            fields = vocabulary.respelt(given)
        yield entry._replace(fields=fields, names=entry.names or tuple(entry.fields))


def _yaml_entries(path: str, text: str) -> Iterator[Entry]:
    line = 1
    try:
        for line, load in yaml_text.members(text):
            with Entry(path, line, {}).locating_errors():
                fields = parse(load(), dict[str, Any], "")
            yield Entry(path, line, fields)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else line
        raise _fault(path, line, f"is not YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise _fault(path, line, f"is not YAML: {error}") from None


def _json_entries(path: str, text: str) -> Iterator[Entry]:
    """Yields an entry for each JSON object, be it alone, in a list, or a line of JSON Lines."""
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
    """Yields each value with its offset, so that an error can name the line of a list's member."""
    position = _after_blanks(text, 0)
    while position < len(text):
        if text[position] == "[":
            position = yield from _json_members(text, position)
        else:
            value, after = _json_value(text, position)
            yield position, value
            position = after


def _json_members(text: str, start: int) -> Generator[tuple[int, Any], None, int]:
    """Yields the members of the list at `start`, and returns the offset of what follows it."""
    position = _after_blanks(text, start + 1)
    is_last = text.startswith("]", position)
    while not is_last:
        member, after = _json_value(text, position)
        yield position, member
        if not text.startswith((",", "]"), after):
            raise json.JSONDecodeError("Expecting ',' delimiter", text, after)
        is_last = text[after] == "]"
        position = after if is_last else _after_blanks(text, after + 1)
    return _after_blanks(text, position + 1)


def _json_value(text: str, position: int) -> tuple[Any, int]:
    """Returns the value at this offset, and the offset of what follows it."""
    try:
        value, end = _DECODER.raw_decode(text, position)
    except json.JSONDecodeError:
        raise
    except InvalidRequest as fault:
        raise json.JSONDecodeError(str(fault), text, position) from None
    except (RecursionError, ValueError):
        raise json.JSONDecodeError("too deep, or a number too long", text, position) from None
    return value, _after_blanks(text, end)


def _after_blanks(text: str, position: int) -> int:
    blanks = _BLANK.match(text, position)
    return blanks.end() if blanks else position


def _csv_entries(path: str, text: str, vocabulary: Vocabulary) -> Iterator[Entry]:
    header, rows = _find_header(path, text, vocabulary)
    for line, cells in rows:
        if cells in (header, [_END]) or not any(cells) or _BORDER_LINE.fullmatch("".join(cells)):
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
    """Tries each separator until a row has the key column. Returns that row and those after it."""
    seen: list[str] = []
    for separator in _SEPARATORS:
        rows = _rows(path, text, separator)
        for line, cells in itertools.islice(rows, _HEADER_SEARCH_ROWS):
            names = list(filter(None, cells))
            if names == ["Field", "Value"]:
                raise _fault(path, line, f"has a row for each field, not a column{_FORMAT_ADVICE}")
            if vocabulary.keys.intersection(map(vocabulary.field, names)) and len(names) > 1:
                with Entry(path, line, {}).locating_errors():
                    vocabulary.canonical_names(names)
                return cells, rows
            seen += filter(_COLUMN_NAME.fullmatch, names) if len(names) > 1 else ()
    if re.search(r"^\s?[{[]", text, re.MULTILINE):
        raise _fault(path, 1, "is not JSON: delete the text before the first { or [")
    problem = f"is not JSON, and has no header with {vocabulary.key!r} and others"
    advice = vocabulary.near_miss(vocabulary.key, seen[:_MAX_NAMES_TO_GUESS_FROM]) or _FORMAT_ADVICE
    raise _fault(path, 1, problem + advice)


def _rows(path: str, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with the number of its first line.

    The last row is `_END` alone, unless a quote that was never closed has swallowed it.
    """
    lines = itertools.chain(io.StringIO(text, newline=""), [_END])
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise _fault(path, line, error) from None


# This is cached, because every entry has the same few names.
@functools.lru_cache(maxsize=1024)
def _folded(name: str) -> str:
    return re.sub(r"[\s_()-]+", "", name.lower())


def _fault(path: str, line: int, cause: object) -> InvalidRequest:
    return InvalidRequest(f"{path}, line {line}: {cause}")
