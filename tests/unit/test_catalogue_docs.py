"""The reference tables against what is really there."""

import re
from pathlib import Path

import pytest

from scheduler_worker.conf.filter_scheduler import DEFAULT_FILTERS
from scheduler_worker.engine.catalogue import FILTERS, STANDARD_WEIGHERS, WEIGHERS, entry_points

PAGE = (Path(__file__).parents[2] / "docs/filters-and-weighers.rst").read_text()
FILTER_PART, WEIGHER_PART = PAGE.partition("\nFilters\n---")[2].split("\nWeighers\n---")


def rows(text):
    """The names in the first cell of each row of the tables."""
    cells = re.findall(r"^   \* - (.*)", text, re.MULTILINE)
    return [re.findall(r"``(\w+)``", cell) for cell in cells]


@pytest.mark.parametrize(
    ("namespace", "text"),
    [(FILTERS, FILTER_PART.partition("\nExtra specs\n")[0]), (WEIGHERS, WEIGHER_PART)],
    ids=["filters", "weighers"],
)
def test_each_plugin_is_in_a_table_once(namespace, text):
    ours = [
        name
        for name, entry in entry_points(namespace).items()
        if entry.module.startswith("scheduler_worker.")
    ]
    assert sorted(name for row in rows(text) for name in row) == sorted(ours)


def test_the_defaults_are_marked():
    assert set(re.findall(r"``(\w+)`` \*", FILTER_PART)) == set(DEFAULT_FILTERS)
    assert {name for row in rows(WEIGHER_PART)[:-2] for name in row} == set(STANDARD_WEIGHERS)
