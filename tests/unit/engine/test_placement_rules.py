"""Named placement rules, and the file that defines them."""

import json
import re

import pytest

from scheduler_worker.cmd.worker import assembly
from scheduler_worker.engine.filters.pool_files import read_rules
from scheduler_worker.model.errors import ConfigError
from tests.support.builders import group, load_conf
from tests.support.domains import RULES, cloud_of, racked, under


def two_racks(**options):
    return cloud_of(*(racked(host, f"r{host[0]}") for host in ("a1", "a2", "b1", "b2")), **options)


def hosts(count, **options):
    return cloud_of(*(racked(f"h{number}", None) for number in range(count)), **options)


@pytest.mark.parametrize(
    ("rules", "count", "expected"),
    [
        ("host-diversity", 3, "a1 a2 b1"),
        ("rack-diversity", 2, "a1 b1"),
        ("host-affinity", 2, "a1 a1"),
        ("rack-affinity, host-diversity", 2, "a1 a2"),
        ("rack-quorum-diversity", 2, "a1 b1"),
        ("host-quorum-diversity,rack-affinity", 2, "a1 a2"),
        ("host-exclusivity,rack-diversity", 2, "a1 b1"),
    ],
)
def test_an_instance_satisfies_all_its_rules(rules, count, expected):
    assert two_racks().select(count, **under(rules)) == expected.split()


def test_instance_metadata_names_rules_too():
    assert two_racks().select(2, metadata={"valet_groups": "rack-diversity"}) == ["a1", "b1"]


def test_rack_affinity_starts_again_where_the_other_rules_can_be_met_too():
    cloud = cloud_of(racked("a1", "ra"), racked("b1", "rb"), racked("b2", "rb"))
    assert cloud.select(2, **under("rack-affinity", "host-diversity")) == ["b1", "b2"]


def test_rules_that_contradict_each_other_end_in_a_refusal():
    cloud = two_racks()
    assert "instance 2 of 2" in cloud.refusal(2, **under("rack-affinity", "rack-diversity"))
    assert cloud.scheduler.status()["claims"] == 0


@pytest.mark.parametrize("kind", ["affinity", "diversity", "quorum-diversity", "exclusivity"])
def test_a_host_with_no_rack_fails_every_rack_rule(kind):
    cloud = cloud_of(racked("a", "r1"), racked("b", None))
    assert cloud.passing(**under(f"rack-{kind}")) == ["a"]
    assert cloud.why_not("b", **under(f"rack-{kind}")).endswith(": is in no rack")


# Quorum


def test_five_of_a_quorum_land_two_two_and_one():
    assert hosts(3).select(5, **under("host-quorum-diversity")) == ["h0", "h1", "h2", "h0", "h1"]


@pytest.mark.parametrize(("domains", "count"), [(3, 4), (2, 3), (2, 5), (2, 7)])
def test_a_quorum_that_one_loss_would_break_is_refused(domains, count):
    reason = hosts(domains).refusal(count, **under("host-quorum-diversity"))
    assert "needs the host quorum-diversity of rule host-quorum-diversity" in reason


def test_members_already_placed_raise_the_quorum_limit():
    cloud = hosts(3)
    cloud.select(3, **under("host-quorum-diversity"))
    assert cloud.passing(**under("host-quorum-diversity")) == []
    assert cloud.select(2, **under("host-quorum-diversity")) == ["h0", "h1"]


# Exclusivity


@pytest.mark.parametrize(("level", "others"), [("host", "a2 b1 b2"), ("rack", "b1 b2")])
def test_an_owned_domain_takes_only_its_group_until_the_last_member_leaves(level, others):
    cloud, exclusive = two_racks(), under(f"{level}-exclusivity")
    assert cloud.select(uuids=["x"], **exclusive) == ["a1"]
    assert cloud.passing() == others.split()
    cloud.report(racked("a1", "ra", instances=["x"]))
    assert cloud.passing() == others.split()
    assert cloud.why_not("a1") == f"NoExclusivityFilter: an exclusivity group owns its {level}"
    assert len(cloud.passing(**exclusive)) == 4
    cloud.report(racked("a1", "ra"))
    assert len(cloud.passing()) == 4


@pytest.mark.parametrize(("level", "empty"), [("host", "a2 b1 b2"), ("rack", "b1 b2")])
@pytest.mark.parametrize("is_reported", [True, False])
def test_exclusivity_needs_a_domain_with_no_instances(level, empty, is_reported):
    cloud = two_racks()
    if is_reported:
        cloud.report(racked("a1", "ra", instances=["other"]))
    else:
        cloud.select()
    assert cloud.passing(**under(f"{level}-exclusivity")) == empty.split()


def test_a_host_exclusive_instance_keeps_out_of_an_owned_rack():
    cloud = two_racks()
    cloud.select(**under("rack-exclusivity"))
    assert cloud.passing(**under("host-exclusivity")) == ["b1", "b2"]


def test_two_exclusivity_rules_of_one_level_are_refused():
    cloud = two_racks(rules=[*RULES, {"name": "mine", "type": "exclusivity", "level": "host"}])
    reason = cloud.refusal(**under("mine", "host-exclusivity"))
    assert reason == "Placement rules 'host-exclusivity' and 'mine' each want a host to themselves."


def test_a_failed_request_owns_nothing():
    cloud = cloud_of(racked("a", "r1", 1))
    cloud.refusal(2, **under("rack-exclusivity"))
    assert cloud.passing() == ["a"]


def test_a_server_group_cannot_pose_as_an_owner():
    assert "may not start with" in two_racks().refusal(instance_group=group("legacy", "rule:rack"))


@pytest.mark.parametrize("first_is_exclusive", [True, False])
def test_racks_stay_exclusive_for_a_worker_that_never_heard_from_a_node(
    tmp_path, first_is_exclusive
):
    url, fields = f"sqlite:///{tmp_path}/ledger", [{}, under("rack-exclusivity")]
    assert two_racks(ledger_url=url).select(**fields[first_is_exclusive]) == ["a1"]
    restarted = cloud_of(racked("a2", "ra"), racked("b1", "rb"), ledger_url=url)
    assert restarted.select(**fields[not first_is_exclusive]) == ["b1"]


@pytest.mark.parametrize(
    ("rule", "choices"),
    [("host-diversity", 3), ("rack-diversity", 1), ("rack-affinity", 1), ("host-exclusivity", 1)],
)
def test_alternates_only_under_rules_of_one_host_that_own_nothing(rule, choices):
    assert len(two_racks().decide(alternates=True, **under(rule)).selections[0]) == choices


# Who is in a group


@pytest.mark.parametrize("kind", ["diversity", "exclusivity"])
@pytest.mark.parametrize(
    ("app_scope", "service", "vnf", "is_one_group"),
    [
        ("lcp", "other", "other", True),
        ("service", "s", "other", True),
        ("service", "other", "v", False),
        ("vnf", "s", "v", True),
        ("vnf", "s", "other", False),
        ("vnf", "other", "v", False),
    ],
)
def test_the_app_scope_says_who_is_in_one_group(kind, app_scope, service, vnf, is_one_group):
    cloud = hosts(1, rules=[{"name": "r", "type": kind, "level": "host", "app_scope": app_scope}])
    cloud.select(**under("r", service_instance_id="s", vnf_instance_id="v"))
    shares_host = bool(
        cloud.passing(**under("r", service_instance_id=service, vnf_instance_id=vnf))
    )
    assert shares_host == (is_one_group == (kind == "exclusivity"))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("rack-affinity", ["b", "c"]),
        ("rack-diversity", ["b", "c"]),
        ("rack-quorum-diversity", ["c"]),
    ],
)
def test_only_quorum_groups_span_zones(rule, expected):
    cloud = cloud_of(racked("a", "r1"), racked("b", "r1"), racked("c", "r2"))
    cloud.aggregate("east", ["b", "c"], availability_zone="east")
    assert cloud.select(availability_zone="nova", **under(rule)) == ["a"]
    assert cloud.passing(availability_zone="east", **under(rule)) == expected


def test_a_forced_instance_is_a_member_all_the_same():
    cloud = two_racks()
    cloud.select(force_hosts=["b2"], **under("rack-diversity"))
    assert cloud.passing(**under("rack-diversity")) == ["a1", "a2"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"name": "other"}, "Unknown placement rule 'r'."),
        ({"status": "disabled"}, "Placement rule 'r' is not enabled."),
        ({"members": ["someone"]}, "Placement rule 'r' is not open to this project."),
        ({"app_scope": "service"}, "Placement rule 'r' needs the hint service_instance_id."),
        ({"type": "affinity"}, "Placement rule 'r' needs AffinityFilter, which is not configured."),
    ],
)
def test_a_rule_that_cannot_be_used_fails_the_request(fields, reason):
    rule = {"name": "r", "type": "diversity", "level": "host", "members": ["project"]}
    cloud = hosts(1, rules=[rule | fields], enabled_filters=["DiversityFilter"])
    assert cloud.refusal(**under("r")) == reason


# The file

GOOD = {"name": "db", "type": "diversity", "level": "rack"}


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ([GOOD, GOOD | {"name": "x", "level": "row"}], r"rule 2 \('x'\): .*'row' - at `\$.level`"),
        ([{"type": "diversity", "level": "rack"}], "rule 1: .*missing required field `name`"),
        ([GOOD | {"member": ["p"]}], "rule 1 .*unknown field `member`"),
        ([GOOD | {"members": "p"}], r"rule 1 .*\$.members"),
        ([GOOD | {"name": "a,b"}], "rule 1 .*`name` has a comma"),
        ([GOOD, GOOD], "two rules have the name 'db'"),
        (GOOD, "Expected `array`, got `object`"),
        ('[{"name": "a",\n "name": "b"}]', "the key 'name' is given twice"),
        ("[\n{},]", "not valid JSON: .*line 2 column"),
        (None, "No such file"),
    ],
)
def test_a_broken_file_stops_the_start(tmp_path, content, fault):
    path = tmp_path / "rules.json"
    if content:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    config = {
        "dynamic_aggregates": {"rules_file": path},
        "filter_scheduler": {"enabled_filters": ["DiversityFilter", "AffinityFilter"]},
    }
    with pytest.raises(ConfigError, match=f"^{re.escape(str(path))}: .*{fault}") as raised:
        load_conf(config, *assembly.CONFIG_CHECKS)
    assert len(raised.value.faults) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_letter_case_and_encoding_do_not_matter(tmp_path, encoding):
    path = tmp_path / "rules.json"
    typed = {"Name": "DB", "Type": "Diversity", "level": "RACK ", "status": "Enabled"}
    path.write_text(json.dumps([typed]), encoding)
    rule = read_rules(str(path))["DB"]
    assert (rule.type, rule.level, rule.status) == ("diversity", "rack", "enabled")


def test_a_hint_that_claims_would_store_has_a_length_limit():
    rules = [{"name": "near", "type": "affinity", "level": "host", "app_scope": "service"}]
    cloud = cloud_of(racked("a", "r1"), rules=rules)
    assert cloud.select(**under("near", service_instance_id="v" * 1024)) == ["a"]
    assert "too long" in cloud.refusal(**under("near", service_instance_id="v" * 1025))
