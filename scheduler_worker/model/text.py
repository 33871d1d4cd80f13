"""Other people's text: made safe for a log or a terminal, and matched in spite of slips."""

import difflib
from collections.abc import Iterable

from scheduler_worker.model.limits import MAX_MESSAGE_LENGTH


def printable(text: str) -> str:
    """Line breaks, escape sequences and the like are spelt out as in a Python string."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def abridged(text: str, most: int = MAX_MESSAGE_LENGTH) -> str:
    """Printable, and cut in the middle: a message starts with its subject and ends with why."""
    text = printable(text if len(text) <= 2 * most else text[:most] + text[-most:])
    half = (most - 5) // 2
    return text if len(text) <= most else f"{text[:half]}[...]{text[-half:]}"


def closest(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The known name that was probably meant. Letter case and kinds of gap count for nothing."""

    def folded(text: str) -> str:
        return "_".join(text.casefold().replace("-", " ").split())

    by_folded = {folded(each): each for each in sorted(known)}
    close = difflib.get_close_matches(folded(name), by_folded, 1, cutoff)
    return by_folded[close[0]] if close else None
