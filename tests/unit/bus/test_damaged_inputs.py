"""Whatever is wrong with an input, the outcome is a right result or a clear error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_worker.bus.wire.plain_json import size_as_json
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_DEPTH
from tests.support import damage
from tests.support.damage import damaged, damaged_text

CHOOSERS = st.randoms(use_true_random=True).map(lambda random: random.randrange)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return damage.Target(tmp_path_factory.mktemp("damage"))


@settings(max_examples=300)
@given(CHOOSERS)
def test_no_report_harms_its_neighbours_or_a_listing(target, choose):
    target.check_report(damaged(choose, damage.REPORTS))


@settings(max_examples=500)
@given(CHOOSERS)
def test_a_request_is_placed_or_gets_one_of_our_errors(target, choose):
    target.check_call(damaged(choose, damage.CALLS))


@settings(max_examples=200)
@given(CHOOSERS)
def test_a_fleet_in_json_is_read_or_blamed(target, choose):
    target.check_fleet(json.dumps(damaged(choose, damage.FLEETS)).encode())
    target.check_fleet(damaged_text(choose, json.dumps(damage.FULL_REPORT)))


@settings(max_examples=200)
@given(CHOOSERS)
def test_a_row_never_changes_or_hides_its_neighbours(target, choose):
    before, after = (
        damage.FLEET_TABLE.format("first"),
        damage.FLEET_TABLE.format("last").partition("\n")[2],
    )
    clean = target.check_fleet((before + after).encode())
    row = damaged_text(choose, "b,4,4096,2,no,r2")
    if reports := target.check_fleet(before.encode() + row + b"\n" + after.encode()):
        assert [reports[0], reports[-1]] == clean


@settings(max_examples=150)
@given(CHOOSERS)
def test_a_file_of_requests_is_replayed_or_blamed(target, choose):
    target.check_requests(json.dumps(damaged(choose, damage.REQUEST_LINES)).encode())
    target.check_requests(damaged_text(choose, damage.REQUEST_TABLE))


@given(st.text('[]{}"\\1é,', max_size=8), st.sampled_from([1, MAX_DEPTH, MAX_DEPTH + 1, 250]))
def test_brackets_and_digits_in_text_count_for_nothing(text, depth):
    value = text * 500
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value]
    if depth <= MAX_DEPTH:
        assert size_as_json(value, "")
    else:
        with pytest.raises(InvalidRequest, match="nested"):
            size_as_json(value, "")
