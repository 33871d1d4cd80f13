"""Which compute node a target of Prometheus is taken to be."""

import pytest

from scheduler_worker.openstack.bridge.targets import TargetMatcher

A, B = ("cn-a", "cn-a.east.example"), ("CN-B", "CN-B")


def nodes(a=(), b=()):
    return {
        key: {"host_ip": address, "instances": [{"uuid": uuid} for uuid in uuids]}
        for key, address, uuids in ((A, "10.0.0.1", a), (B, "2001:db8::2", b))
    }


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("cn-a", A),
        ("cn-a.east.example.:9100", A),
        ("10.0.0.1:9100", A),
        ("[2001:db8::2]:9100", B),
        ("2001:db8::2", B),
        ("cn-b.west.example:9100", B),
        ("cn-a.west.example:9100", None),
        ("10.0.0.11:9100", None),
        ("", None),
    ],
)
def test_by_name_or_address(target, expected):
    assert TargetMatcher().match(nodes(), {}, [target]).get(target) == expected


def test_by_guests_and_then_still_when_they_have_moved_on():
    matcher, hosts = TargetMatcher(), ["x:9100", "y:9100"]

    def match(reports, guests):
        found = matcher.match(reports, guests, hosts)
        return [found.get(target) for target in hosts]

    assert match(nodes(a="1"), {"x:9177": "1"}) == [A, None]
    # For some minutes the old host goes on showing the guest, at first alone.
    assert match(nodes(b="1"), {"x:9177": "1"}) == [A, None]
    assert match(nodes(b="1"), {"x:9177": "1", "y:9177": "1"}) == [A, B]
    assert match(nodes(b="1"), {"y:9177": "1"}) == [A, B]


def test_addresses_that_two_hosts_have_exchanged_are_learnt_again():
    matcher, reports = TargetMatcher(), nodes(a="12", b="34")
    assert matcher.match(reports, {"x": "12", "y": "34"}, []) == {"x": A, "y": B}
    assert matcher.match(reports, {"y": "12", "x": "34"}, []) == {"y": A, "x": B}


def test_one_exporter_for_the_whole_cloud_is_no_host():
    assert TargetMatcher().match(nodes(a="12", b="34"), {"central": "1234"}, ["central"]) == {}
