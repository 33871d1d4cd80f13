"""Reads CSV, JSON and JSON Lines into entries, whatever spreadsheet or editor saved them."""

import contextlib
import csv
import difflib
import io
import itertools
import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scheduler_worker.model.errors import InvalidRequest

_SEPARATORS = ",;\t|"
# A title and a few notes may stand above the header.
_HEADER_SEARCH_ROWS = 50
_BLANK = re.compile(r"\s*")


class Entry(NamedTuple):
    """A row of a table, or a JSON object."""

    path: str
    line: int
    fields: dict[str, Any]
    is_row: bool = False

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the file and the line to a fault."""
        try:
            yield
        except InvalidRequest as fault:
            raise _fault(self.path, self.line, fault) from None


class Vocabulary:
    """The fields of a kind of file. Letter case, spaces and hyphens in a name do not matter."""

    def __init__(self, names: Collection[str], aliases: Mapping[str, str], key: str) -> None:
        self._fields = {_folded(name): name for name in names}
        self._fields |= {_folded(alias): name for alias, name in aliases.items()}
        # The column by which a header is recognised.
        self.key = key

    def field(self, name: str) -> str | None:
        return self._fields.get(_folded(name))

    def check_spelling(self, name: str) -> None:
        """For a name that is no field: it must not be a slip for one."""
        if close := difflib.get_close_matches(_folded(name), self._fields, n=1, cutoff=0.8):
            raise InvalidRequest(f"unknown field {name!r}: did you mean {self._fields[close[0]]}?")


def read_entries(path: str, vocabulary: Vocabulary) -> list[Entry]:
    """Known fields get their own spelling, and empty cells are left out. `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _fault(path, line, "is not UTF-8; save the file with that encoding") from None
    is_json = text.lstrip().startswith(("{", "["))
    entries = _json_entries(path, text) if is_json else _csv_entries(path, text, vocabulary)
    return [
        entry._replace(fields={vocabulary.field(k) or k: v for k, v in entry.fields.items()})
        for entry in entries
    ]


def whole_number(name: str, value: Any) -> Any:
    """Text with a point or a comma in it might mean thousands or a fraction."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"([0-9]{1,18})([.,]00?)?", value.strip()):
        return int(match[1])
    raise InvalidRequest(f"{name}: {value!r} is not a whole number; write only digits, as in 8192")


def decimal_number(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[0-9]+(\.[0-9]*|,[0-9]{1,2})?", value.strip()):
        return float(value.replace(",", "."))
    raise InvalidRequest(f"{name}: {value!r} is not a number; write it as in 1.5")


def truth(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for meaning, words in (True, ("true", "yes", "y", "1")), (False, ("false", "no", "n", "0")):
        if value.strip().lower() in words:
            return meaning
    raise InvalidRequest(f"{name}: {value!r} is neither true nor false")


def words(name: str, value: Any) -> Any:
    return re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value


def _json_entries(path: str, text: str) -> Iterator[Entry]:
    """One value after another, be each on a line or on many. A list stands for its members."""
    decoder, line, counted_to = json.JSONDecoder(), 1, 0
    position = _after_blanks(text, 0)
    while position < len(text):
        line, counted_to = line + text.count("\n", counted_to, position), position
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise _fault(path, error.lineno, f"is not JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise _fault(path, line, "is nested too deeply, or has a huge number") from None
        for fields in value if isinstance(value, list) else [value]:
            if not isinstance(fields, dict):
                raise _fault(path, line, "expected a JSON object")
            yield Entry(path, line, {k: v for k, v in fields.items() if v not in (None, "")})
        position = _after_blanks(text, end)


def _after_blanks(text: str, position: int) -> int:
    blanks = _BLANK.match(text, position)
    return blanks.end() if blanks else position


def _csv_entries(path: str, text: str, vocabulary: Vocabulary) -> Iterator[Entry]:
    header, rows = _find_header(path, text, vocabulary)
    for line, cells in rows:
        if cells == header or not any(cells):
            continue
        if any(cells[len(header) :]):
            raise _fault(path, line, f"has {len(cells)} cells, but the header has {len(header)}")
        named = zip(header, cells, strict=False)
        yield Entry(path, line, {name: cell for name, cell in named if name and cell}, True)


def _find_header(
    path: str, text: str, vocabulary: Vocabulary
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The first row that has the key column under some separator, and the rows after it."""
    for separator in _SEPARATORS:
        rows = _rows(path, text, separator)
        for line, cells in itertools.islice(rows, _HEADER_SEARCH_ROWS):
            names = [vocabulary.field(cell) or cell for cell in cells if cell]
            if vocabulary.key in names and len(names) > 1:
                if twice := [name for name in names if names.count(name) > 1]:
                    raise _fault(path, line, f"two columns are {twice[0]}")
                return cells, rows
    raise _fault(path, 1, f"found no header with a column {vocabulary.key!r} and others")


def _rows(path: str, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise _fault(path, reader.line_num, error) from None


def _folded(name: str) -> str:
    return re.sub(r"[\s_()-]+", "", name.lower())


def _fault(path: str, line: int, cause: object) -> InvalidRequest:
    return InvalidRequest(f"{path}, line {line}: {cause}")
