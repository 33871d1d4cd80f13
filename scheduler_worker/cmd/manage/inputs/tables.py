"""Reads CSV, JSON and JSON Lines into entries, whatever spreadsheet or editor saved them."""

import contextlib
import csv
import functools
import io
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.text import closest

_SEPARATORS = ",;\t|"
# A title and a few notes may stand above the header.
_HEADER_SEARCH_ROWS = 50
_GUESSES = 200
_BLANK = re.compile(r"\s*")
# No decoded file holds a lone surrogate.
_END = "\ud800"
_TOTALS_LABEL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)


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
    """The fields of a kind of file. Letter case, spaces and hyphens in a name do not matter.

    `lookalikes` has, by field, a pattern of other words for it. They are too unsure to act on.
    """

    def __init__(
        self,
        names: Collection[str],
        aliases: Mapping[str, str],
        lookalikes: Mapping[str, str],
        key: str,
    ) -> None:
        self._lookalikes = lookalikes
        # Every row asks about the same few names.
        self.likely = functools.lru_cache(self._likely)
        self._fields = {_folded(name): name for name in names}
        self._fields |= {_folded(alias): name for alias, name in aliases.items()}
        # The column by which a header is recognised.
        self.key = key

    def field(self, name: str) -> str | None:
        return self._fields.get(_folded(name))

    def spelt(self, names: Iterable[str]) -> list[str]:
        """Known names in their own spelling. No two may mean the same."""
        spelt = [self.field(name) or name for name in names]
        return list(each_once([(name, None) for name in spelt]))

    def check_spelling(self, name: str) -> None:
        """For a name that is no field: it must not be a slip for one."""
        if close := closest(_folded(name), self._fields):
            raise InvalidRequest(f"unknown field {name!r}: did you mean {self._fields[close]}?")

    def _likely(self, name: str) -> str | None:
        """The field that an unknown name probably stands for."""
        folded = _folded(name)
        if close := closest(folded, self._fields):
            return self._fields[close]
        return next((f for f, words in self._lookalikes.items() if re.search(words, folded)), None)

    def guess(self, name: str) -> str:
        return f": did you mean {field}?" if (field := self.likely(name)) else ""

    def near_miss(self, field: str, names: Iterable[str]) -> str:
        """For a field that is missing."""
        alike = (name for name in names if not self.field(name) and self.likely(name) == field)
        return next((f"; if that is {name!r}, rename it" for name in alike), "")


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
    is_json = text.lstrip().startswith(("{", "["))
    entries = []
    for entry in _json_entries(path, text) if is_json else _csv_entries(path, text, vocabulary):
        with entry.blamed():
            fields = zip(vocabulary.spelt(entry.fields), entry.fields.values(), strict=True)
        entries.append(entry._replace(fields=dict(fields)))
    return entries


def whole_number(name: str, value: Any) -> int:
    """Text with a point or a comma in it might mean thousands or a fraction."""
    if match := re.fullmatch(r"([0-9]{1,18})([.,]00?)?", str(value).strip()):
        return int(match[1])
    if (number := _scientific(str(value))) is not None and number.is_integer():
        return int(number)
    raise InvalidRequest(f"{name}: {value!r} is not a whole number; write only digits, as in 8192")


def decimal_number(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[0-9]+(\.[0-9]*|,[0-9]{1,2})?", value.strip()):
        return float(value.replace(",", "."))
    if (number := _scientific(value)) is not None:
        return number
    raise InvalidRequest(f"{name}: {value!r} is not a number; write it as in 1.5")


def _scientific(text: str) -> float | None:
    """As a spreadsheet writes a number that is too wide for its column."""
    is_such = re.fullmatch(r"[0-9]([.,][0-9]+)?[eE][-+]?[0-9]{1,2}", text.strip())
    return float(text.replace(",", ".")) if is_such else None


def truth(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for meaning, words in (True, ("true", "yes", "y", "1")), (False, ("false", "no", "n", "0")):
        if value.strip().lower() in words:
            return meaning
    raise InvalidRequest(f"{name}: {value!r} is neither true nor false")


def words(name: str, value: Any) -> Any:
    return re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value


def each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's and YAML's readers would keep the last of a repeated key, and say nothing."""
    if len(unique := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidRequest(f"{name}: is given twice")
    return unique


def _json_entries(path: str, text: str) -> Iterator[Entry]:
    """One value after another, be each on a line or on many. A list stands for its members."""
    line, counted_to = 1, 0
    try:
        for position, fields in _json_values(text):
            line, counted_to = line + text.count("\n", counted_to, position), position
            if not isinstance(fields, dict):
                raise _fault(path, line, "expected a JSON object")
            yield Entry(path, line, {k: v for k, v in fields.items() if v not in (None, "")})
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
        if cells in (header, [_END]) or not any(cells):
            continue
        if cells[-1].endswith(_END):
            raise _fault(path, line, "opens a quote that is never closed")
        if any(cells[len(header) :]):
            raise _fault(path, line, f"has {len(cells)} cells, but the header has {len(header)}")
        if _TOTALS_LABEL.fullmatch(label := next(filter(None, cells))):
            raise _fault(path, line, f"{label!r} looks like a row of totals: delete or rename it")
        named = zip(header, cells, strict=False)
        yield Entry(path, line, {name: cell for name, cell in named if name and cell}, True)


def _find_header(
    path: str, text: str, vocabulary: Vocabulary
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The first row that has the key column under some separator, and the rows after it."""
    seen: list[str] = []
    for separator in _SEPARATORS:
        rows = _rows(path, text, separator)
        for line, cells in itertools.islice(rows, _HEADER_SEARCH_ROWS):
            names = list(filter(None, cells))
            if vocabulary.key in map(vocabulary.field, names) and len(names) > 1:
                with Entry(path, line, {}).blamed():
                    vocabulary.spelt(names)
                return cells, rows
            seen += names if len(names) > 1 else ()
    if re.search(r"^\s?[{[]", text, re.MULTILINE):
        raise _fault(path, 1, "is not JSON: delete the text before the first { or [")
    problem = f"is not JSON, and has no header with {vocabulary.key!r} and others"
    raise _fault(path, 1, problem + vocabulary.near_miss(vocabulary.key, seen[:_GUESSES]))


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
