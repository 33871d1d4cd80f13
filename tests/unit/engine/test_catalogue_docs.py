"""The reference tables against what is really there."""

import re

import pytest

from scheduler_worker.conf.filter_scheduler import DEFAULT_FILTERS
from scheduler_worker.engine.catalogue import FILTERS, STANDARD_WEIGHERS, WEIGHERS, entry_points
from tests.support import manual
from tests.support.manage import manage

PAGE = manual.PAGES["reference/filters-and-weighers"]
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
    assert {name for row in rows(WEIGHER_PART)[:-4] for name in row} == set(STANDARD_WEIGHERS)


@pytest.mark.parametrize(
    "page",
    [
        "reference/drivers",
        "reference/filters-and-weighers",
        "reference/groups-and-rules",
        "reference/numa-and-pci",
        "spare-pool",
        "spreading-over-racks",
    ],
)
def test_an_example_that_is_copied_breaks_nothing(page, tmp_path):
    (tmp_path / "rules.json").write_text("[]")
    (tmp_path / "host-types.json").write_text("{}")
    examples = manual.blocks(page, "ini")
    assert examples
    for example in examples:
        text = example.text.replace("/etc/scheduler-worker", str(tmp_path))
        (tmp_path / "example.conf").write_text(text)
        status, out, _ = manage("--config-file", tmp_path / "example.conf", "config", "check")
        assert status == 0, out
