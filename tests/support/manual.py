"""Reads the examples of the manual's pages, so that tests can run them."""

import doctest
import re
import textwrap
from typing import NamedTuple

from tests.support.project import TOP

PAGES = {
    str(path.relative_to(TOP)).removeprefix("docs/").removesuffix(".rst"): path.read_text()
    for path in sorted([TOP / "README.rst", *TOP.glob("docs/**/*.rst")])
}
_BLOCK = re.compile(
    r"^( *)\.\. code(?:-block)?:: (\w+)\n(?: +:name: (\S+)\n)?((?:\n|\1   .*\n)+)", re.M
)
# These stand for any id, any time and any duration.
_VARIES = re.compile(r"\b[0-9a-f]{4}\.\.\.|\b2030-\d\d-\d\d[T ][\d:.+]+|(?<=about )\d+ s\b")


class Block(NamedTuple):
    language: str
    # A block with a name is a file that the reader is to write.
    name: str
    text: str


class Example(NamedTuple):
    command: str
    shown: str

    @property
    def status(self):
        return 1 if self.command.endswith("# exits 1") else 0

    def matches(self, output):
        """Whether the page shows this output, with `...` for any text, or shows none at all."""
        if not self.shown.strip():
            return True
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        return doctest.OutputChecker().check_output(_VARIES.sub("...", self.shown), output, flags)


def blocks(page, *languages):
    return [
        Block(language, name, textwrap.dedent(text).strip() + "\n")
        for _, language, name, text in _BLOCK.findall(PAGES[page])
        if language in languages
    ]


def examples_in(block):
    for example in re.split(r"^[$#] ", block.text.replace("\\\n", ""), flags=re.M)[1:]:
        command, _, shown = example.partition("\n")
        yield Example(command, shown)


def examples(page):
    return [example for block in blocks(page, "console") for example in examples_in(block)]
