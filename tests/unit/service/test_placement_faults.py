"""Faults of placement that operators have met elsewhere, each under its right result."""

import pytest

from scheduler_worker.engine.filters.operators import matcher
from tests.support.builders import Cloud, group, report

GB = 1024


@pytest.mark.parametrize("name", ["ComputeFilter", "CoreFilter", "AggregateCoreFilter"])
def test_an_instance_is_not_overcommitted_against_itself(name):
    cloud = Cloud(report("a", vcpus=8, cpu_allocation_ratio=4), enabled_filters=name)
    assert "(needs 12 vCPUs)" in cloud.refusal(vcpus=12)
    assert cloud.select(3, vcpus=4) == ["a"] * 3


def test_the_scale_of_one_request_does_not_carry_over_to_the_next():
    crowd = [f"member{number}" for number in range(10)]
    cloud = Cloud(
        report("a", instances=crowd),
        report("b", instances=["loner"]),
        weight_classes="ServerGroupSoftAffinityWeigher",
    )
    large, small = (
        group("soft-affinity", "large", members=crowd),
        group("soft-affinity", "small", members=["loner"]),
    )
    assert cloud.weights(instance_group=large) == {"a": 1, "b": 0}
    assert cloud.weights(instance_group=small) == {"a": 0, "b": 1}


@pytest.mark.parametrize(("by_fraction", "on_the_large_host"), [(False, 20), (True, 16)])
def test_a_large_host_takes_all_the_first_work_unless_weighed_by_fraction(
    by_fraction, on_the_large_host
):
    cloud = Cloud(
        report("small", memory_mb=512 * GB),
        report("large", memory_mb=2048 * GB),
        weight_classes="RAMWeigher",
        weigh_by_fraction_free=by_fraction,
    )
    assert cloud.select(20, memory_mb=64 * GB).count("large") == on_the_large_host


def after_a_bad_image(**options):
    """Nine hosts of ten failed one build each, and have reported so for ten minutes."""
    reports = [report(f"h{n}", stats={"failed_builds": int(n < 9)}) for n in range(10)]
    cloud = Cloud(*reports, **options)
    assert cloud.select(5) == ["h9"] * 5
    cloud.wait(600)
    cloud.report(*reports)
    return cloud


def test_failed_builds_starve_hosts_for_good_by_default():
    assert set(after_a_bad_image().select(5)) == {"h9"}


def test_the_penalty_for_failed_builds_can_expire_and_returns_with_a_new_failure():
    cloud = after_a_bad_image(build_failure_expiry=300)
    cloud.report(report("h0", stats={"failed_builds": 2}))
    assert sorted(cloud.select(9)) == [f"h{n}" for n in range(1, 10)]


def licensed_and_ordinary(config=None, **metadata):
    cloud = Cloud(
        report("licensed"),
        report("ordinary"),
        enabled_filters="AggregateImagePropertiesIsolation",
        config=config,
    )
    cloud.aggregate("windows", ["licensed"], **metadata)
    return cloud


def test_an_image_with_no_properties_may_land_on_isolated_hosts_as_in_nova():
    cloud = licensed_and_ordinary(os_distro="windows")
    assert cloud.passing() == ["licensed", "ordinary"]
    assert cloud.passing(image={"os_distro": "ubuntu"}) == ["ordinary"]


def test_an_aggregate_that_requires_a_trait_keeps_all_other_images_out():
    trait = {"trait:CUSTOM_WINDOWS": "required"}
    config = {"scheduler": {"enable_isolated_aggregate_filtering": True}}
    cloud = licensed_and_ordinary(config, **trait)
    cloud.report(report("licensed", traits=["CUSTOM_WINDOWS"]))
    for image, host in (({}, "ordinary"), (trait, "licensed")):
        request = cloud.scheduler.engine.prefilter(cloud.request(4, image=image), cloud.cache)
        assert {first.host for (first,) in cloud.scheduler.select(request).selections} == {host}


def test_aggregates_mind_letter_case_and_forced_or_ignored_hosts_do_not(caplog):
    cloud = Cloud(
        report("compute0"), report("compute1"), enabled_filters="AggregateInstanceExtraSpecsFilter"
    )
    cloud.aggregate("fast", ["COMPUTE0", "compute1"], ssd="true")
    assert "lists host 'compute0' in another letter case" in caplog.text
    assert cloud.passing(extra_specs={"ssd": "true"}) == ["compute1"]
    assert cloud.passing(force_hosts=["COMPUTE0"]) == ["compute0"]
    assert cloud.passing(ignore_hosts=["COMPUTE0"]) == ["compute1"]


def test_an_image_that_names_no_architecture_gets_the_default_one():
    hosts = [
        report(name, supported_instances=[[name, "kvm", "hvm"]]) for name in ("aarch64", "x86_64")
    ]
    assert Cloud(*hosts).passing() == ["aarch64", "x86_64"]
    cloud = Cloud(*hosts, image_properties_default_architecture="x86_64")
    assert cloud.passing() == ["x86_64"]
    assert cloud.passing(image={"hw_architecture": "aarch64"}) == ["aarch64"]


def test_no_cap_on_candidates_hides_the_only_host_that_will_do():
    hosts = [report(f"h{number:04}") for number in range(1500)]
    hosts[1200] = report("h1200", instances=["member"], memory_mb_used=8192)
    cloud = Cloud(*hosts, config={"scheduler": {"max_placement_results": 1000}})
    assert cloud.select(instance_group=group("affinity", members=["member"])) == ["h1200"]
    assert cloud.select(force_hosts=["h1200"]) == ["h1200"]


@pytest.mark.parametrize(
    ("value", "spec", "verdict"),
    [
        ("fast", ">= 4", False),
        ("fast", "!= 4", False),
        ("4", "!= fast", False),
        ("4", ">=", False),
        (">=", ">=", False),
        ("a", "<or>", False),
        ("5", ">=4", False),
        (">=4", ">=4", True),
        ("5", "= 4", True),
        ("3", "= 4", False),
        ("4.0", "== 4", True),
        ("4.0", "4", False),
        ("3", "<= 4 and more words", True),
        ("True", "true", False),
        ("b", "<or> a <or> b", True),
        ("<or>", "<or> a <or> b", False),
        ("aes avx", "<all-in> avx aes", True),
        ("aes", "<all-in> avx aes", False),
        ("aes", "<all-in>", False),
        ("avx2", "<in> avx", True),
        ("10", "s< 9", True),
        ("a", "s!= a", False),
        ("", "", True),
    ],
)
def test_extra_spec_operators_match_as_novas_do_and_never_raise(value, spec, verdict):
    assert matcher(spec)(value) is verdict
