"""Behind Nova, a node may be in one zone by Nova's aggregates and another by Placement's."""

import pytest

from tests.support.builders import Cloud, report


def cloud_with(**options):
    cloud = Cloud(
        report("in-nova", placement_aggregates=[], placement_zones=[]),
        report("in-placement", placement_aggregates=["east"], placement_zones=["east"]),
        config={"scheduler": options},
    )
    cloud.aggregate("east", ["in-nova"], availability_zone="east")
    return cloud


@pytest.mark.parametrize(
    ("options", "east", "default"),
    [
        ({}, "in-placement", "in-nova"),
        ({"query_placement_for_availability_zone": False}, "in-nova", "in-placement"),
    ],
)
def test_zones_are_novas_own_where_placement_is_not_asked(options, east, default):
    cloud = cloud_with(**options)
    assert cloud.passing(availability_zone="east") == [east]
    assert cloud.passing(availability_zone="nova") == [default]
    assert cloud.decide(force_hosts=[east]).selections[0][0].availability_zone == "east"


def test_a_forced_host_may_be_in_any_zone_where_placement_is_not_asked():
    request = {"availability_zone": "west", "force_hosts": ["in-nova"]}
    assert cloud_with().passing(**request) == []
    assert cloud_with(query_placement_for_availability_zone=False).passing(**request) == ["in-nova"]
