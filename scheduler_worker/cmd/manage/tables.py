"""Lays rows out in columns that fit the terminal."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from scheduler_worker.model.text import printable

# A listing that goes to a file or a pipe is kept to this many columns, unless $COLUMNS is set.
DEFAULT_WIDTH = 120
# A last column with less room than this goes under its row, rather than be wrapped in place.
_NARROWEST_TEXT = 30
_GAP, _HANGING_INDENT = "  ", "    "


def terminal_width(default: int = DEFAULT_WIDTH) -> int:
    return shutil.get_terminal_size((default, 0)).columns


def columns(rows: Sequence[Sequence[Any]], alignment: str, has_heading: bool = False) -> list[str]:
    """Returns indented lines for a table within prose. Only a terminal limits their width."""
    width = terminal_width(default=1_000_000) - len(_GAP)
    return [_GAP + line for line in fitted(rows, alignment, width, has_heading)]


def fitted(
    rows: Sequence[Sequence[Any]], alignment: str, width: int, has_heading: bool = True
) -> Iterator[str]:
    """Yields the rows as lines of at most `width`. `alignment` has a < or > for each column.

    Nothing is cut off. The last column may be wrapped, and any columns that there is no room for
    go on further lines under their row.
    """
    if not rows:
        return
    texts = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width_of, column)) for column in zip(*texts, strict=True)]
    # So many columns fit side by side, and after them there is `room` left.
    count, room = 0, width
    while count < len(widths) and widths[count] <= room:
        count, room = count + 1, room - widths[count] - len(_GAP)
    wraps_in_place = count == len(widths) - 1 and room >= _NARROWEST_TEXT
    labels = [f"{x}: " if has_heading else "" for x in texts[0][count:]]
    for number, row in enumerate(texts):
        line = "".join(map(_padded, row[:count], alignment, widths))
        if wraps_in_place:
            first, *others = wrapped(row[-1], room) or [""]
            yield (line + first).rstrip()
            yield from (" " * (width - room) + each for each in others)
            continue
        if count:
            yield line.rstrip()
        if number or not has_heading:
            rest = (label + text for label, text in zip(labels, row[count:], strict=True) if text)
            yield from wrapped("; ".join(rest), width, _HANGING_INDENT if count else "")


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Wraps at spaces only, so that a name or a UUID can still be copied."""
    # Some scripts take two columns for each letter.
    width = max(width * len(text) // max(_width_of(text), 1), len(indent) + 1)
    return textwrap.wrap(
        text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def _padded(text: str, side: str, width: int) -> str:
    padding = " " * (width - _width_of(text))
    return (text + padding if side == "<" else padding + text) + _GAP


def _width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    # Loading its tables would be a tenth of the time of most commands.
    from wcwidth import wcswidth

    return wcswidth(text)
