"""Other people's text, made safe for a log or a terminal."""


def printable(text: str) -> str:
    """Line breaks, escape sequences and the like are spelt out as in a Python string."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
