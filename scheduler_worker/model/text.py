"""Text for people: untrusted text made safe, amounts in words, and the name behind a typo."""

import difflib
import re
from collections.abc import Iterable, Sequence

from scheduler_worker.model.limits import MAX_MESSAGE_LENGTH


def printable(text: str) -> str:
    """Escapes line breaks, control codes and the like, as in a Python string literal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def abridged(text: str, most: int = MAX_MESSAGE_LENGTH) -> str:
    """Makes the text printable, and shortens it to at most `most` characters.

    The cut is in the middle, because a message starts with its subject and ends with the reason.
    """
    text = printable(text if len(text) <= 2 * most else text[:most] + text[-most:])
    half = (most - 5) // 2
    return text if len(text) <= most else f"{text[:half]}[...]{text[-half:]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def sentence(words: str) -> str:
    """Gives a clause a capital and a full stop. Its first word must not be a name."""
    return f"{words[:1].upper()}{words[1:].removesuffix('.')}."


def some_of(names: Sequence[str], most: int = 5) -> str:
    """Lists the first few names, and counts the others."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def ram_size(megabytes: float) -> str:
    return f"{megabytes:.0f} MiB" if megabytes < 1024 else f"{round(megabytes / 1024, 1):g} GiB"


def duration(seconds: float) -> str:
    """Gives an estimate in the largest unit that leaves it useful."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def how_it_ended(status: int) -> str:
    """Describes a child process's exit status, which is negative if a signal ended it."""
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def closest(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """Returns the known name that was probably meant. Case, separators and padding may differ."""

    def folded(text: str) -> str:
        unpadded = re.sub(r"(?<!\d)0+(?=\d)", "", text)
        return "_".join(unpadded.casefold().replace("-", " ").split())

    by_folded = {folded(each): each for each in sorted(known)}
    close = difflib.get_close_matches(folded(name), by_folded, 1, cutoff)
    return by_folded[close[0]] if close else None
