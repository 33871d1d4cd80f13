"""Fleet files: tables of hosts, other tools' exports, and reports that list their instances."""

import json

import pytest
import yaml

from scheduler_worker.cmd.manage.inputs.fleets import read_fleet
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.report import FlatUsage
from tests.support.builders import instance
from tests.support.hardware import cell
from tests.support.manage import manage
from tests.support.processes import write_config


@pytest.fixture
def reports(tmp_path):
    def read(text):
        (tmp_path / "fleet").write_text(text)
        return [node.report for node in read_fleet(str(tmp_path / "fleet")).nodes]

    return read


def test_a_host_of_a_table_is_known_to_be_empty_only_if_it_says_that_nothing_is_used(reports):
    table = "host,ram,vcpus_used,memory_mb_used\nbusy,8192,0,4096\nidle,8192,0,0\nsilent,8192,,\n"
    assert [report.instances for report in reports(table)] == [None, {}, None]


# python-openstackclient 10.5 prints `hypervisor list --long` like this at microversion 2.87.
HYPERVISORS = {
    "csv": """\
"ID","Hypervisor Hostname","Hypervisor Type","Host IP","State","vCPUs Used","vCPUs",\
"Memory MB Used","Memory MB"
1,"cn-1.example.org","QEMU","192.0.2.1","up",4,16,8704,65536
2,"cn-2.example.org","QEMU","192.0.2.2","down",0,16,512,65536
""",
    "json": """[
{"ID": 1, "Hypervisor Hostname": "cn-1.example.org", "Hypervisor Type": "QEMU",
 "Host IP": "192.0.2.1", "State": "up", "vCPUs Used": 4, "vCPUs": 16, "Memory MB Used": 8704,
 "Memory MB": 65536},
{"ID": 2, "Hypervisor Hostname": "cn-2.example.org", "Hypervisor Type": "QEMU",
 "Host IP": "192.0.2.2", "State": "down", "vCPUs Used": 0, "vCPUs": 16, "Memory MB Used": 512,
 "Memory MB": 65536}]
""",
    "table": """\
+----+---------------------+-----------------+-----------+-------+------------+-------+\
----------------+-----------+
| ID | Hypervisor Hostname | Hypervisor Type | Host IP   | State | vCPUs Used | vCPUs |\
 Memory MB Used | Memory MB |
+----+---------------------+-----------------+-----------+-------+------------+-------+\
----------------+-----------+
|  1 | cn-1.example.org    | QEMU            | 192.0.2.1 | up    |          4 |    16 |\
           8704 |     65536 |
|  2 | cn-2.example.org    | QEMU            | 192.0.2.2 | down  |          0 |    16 |\
            512 |     65536 |
+----+---------------------+-----------------+-----------+-------+------------+-------+\
----------------+-----------+
""",
}
HYPERVISORS["yaml"] = yaml.safe_dump(json.loads(HYPERVISORS["json"]))


@pytest.mark.parametrize("text", HYPERVISORS.values(), ids=HYPERVISORS)
def test_a_hypervisor_list_is_read_as_it_is(reports, caplog, text):
    up, down = reports(text)
    assert (up.host, up.node, up.facts.host_ip) == (*2 * ["cn-1.example.org"], "192.0.2.1")
    assert up.usage == FlatUsage(vcpus=16, vcpus_used=4, memory_mb=65536, memory_mb_used=8704)
    assert (up.enabled, up.instances, down.enabled, down.outage) == (True, None, False, "down")
    assert not caplog.messages


@pytest.mark.parametrize(
    "text",
    [
        '"ID","Hypervisor Hostname","Host IP","State"\n"9a","cn-1","192.0.2.1","up"\n',
        '"ID","Hypervisor Hostname","State","vCPUs","Memory MB"\n"9a","cn-1","up","",""\n',
        '[{"ID": "9a", "Hypervisor Hostname": "cn-1", "State": "up", "Memory MB": null}]',
    ],
)
def test_a_hypervisor_list_with_no_figures_is_told_how_to_get_them(reports, text):
    with pytest.raises(InvalidRequest, match=r"--os-compute-api-version 2\.87 hypervisor list --l"):
        reports(text)


# This is from RVTools' host sheet. "# CPU" counts sockets; "# vCPUs" and "vRAM" are the guests'.
VHOST = """\
Host,in Maintenance Mode,CPU Model,# CPU,Cores per CPU,# vCPUs,vRAM,# Cores,CPU usage %,# Memory,\
Memory usage %,# VMs,vCPUs per Core,VM Used memory,VM Memory Swapped,Time Zone,Time Zone Name
esx-a,False,Xeon 6338,2,32,180,491520,64,42,524288,91,40,2.8125,200000,0,UTC,UTC
"""


def test_the_advice_on_another_tools_sheet_never_takes_the_guests_for_the_host(reports, caplog):
    with pytest.raises(InvalidRequest, match="memory_mb: is missing; if that is '# Memory', ren"):
        reports(VHOST)
    reports(VHOST.replace("# Memory", "memory_mb"))
    (advice,) = [message for message in caplog.messages if "did you mean" in message]
    assert advice.endswith("the column '# Cores' is only a label: did you mean vcpus?")

    caplog.clear()
    (host,) = reports(VHOST.replace("# Memory", "memory_mb").replace("# Cores", "vcpus"))
    assert host.usage == FlatUsage(vcpus=64, memory_mb=524288)
    assert [message.partition("line 2: ")[2] for message in caplog.messages] == [
        "enabled is missing, and 'in Maintenance Mode' is only a label",
        "vcpus_used is missing, and 'CPU usage %' is only a label",
        "memory_mb_used is missing, and 'Memory usage %', 'VM Used memory' are only labels",
    ]


@pytest.mark.parametrize("column", ["Host ID", "Hosts", "# vCPUs", "vRAM", "Cost", "RAM (GB)"])
def test_a_spare_column_is_a_label(reports, caplog, column):
    (host,) = reports(f"host,vcpus,ram,{column}\na,8,8192,3\n")
    assert (host.usage, host.facts.labels[column]) == (FlatUsage(vcpus=8, memory_mb=8192), "3")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("column", "warning"),
    [
        ("vcpu_used", "did you mean vcpus_used?"),
        ("Disk (TB)", "did you mean local_gb, which is not in TB?"),
        ("RAM free", "memory_mb_used is missing, and 'RAM free' is only a label"),
    ],
)
def test_a_column_is_not_said_to_mean_what_it_does_not(reports, caplog, column, warning):
    reports(f"host,vcpus,ram,{column}\na,8,8192,3\n")
    assert caplog.messages[0].endswith(warning)


def test_a_state_takes_a_host_out_of_use_only_if_it_is_a_hosts_state(reports):
    hosts = reports("host,ram,state\na,1,Up\nb,1,disabled\nc,1,stale\nd,1,Texas\n")
    assert [(host.enabled, host.outage) for host in hosts] == [
        (True, None),
        (False, None),
        (False, "stale"),
        (True, None),
    ]


def host(*instances, name="a", **fields):
    return {"host": name, "vcpus": 32, "memory_mb": 131072, "instances": instances} | fields


def guest(uuid="vm", entry=None, **request):
    return instance(uuid, entry=entry, **request)


@pytest.fixture
def drain(tmp_path):
    def run(fleet):
        (tmp_path / "fleet").write_text(json.dumps(fleet))
        conf = write_config(tmp_path / "conf")
        return manage("--config-file", conf, "plan", "drain", "a", "--fleet", tmp_path / "fleet")

    return run


# A file may hold its reports as a list, in an object, or as `host export` wrote them.
WRAPPINGS = {
    "list": lambda hosts: hosts,
    "object": lambda hosts: {"hosts": hosts},
    "export": lambda hosts: {"hosts": hosts, "taken_at": 1e9},
}
DB = {"id": "db", "policy": "anti-affinity"}
UNDERSTOOD = {
    "disk for root_gb": (guest(disk=500), host(name="b", local_gb=100)),
    "no used figures": (guest(memory_mb=120000), host(guest("o", memory_mb=120000), name="b")),
    "capitals": (guest(entry={"Movable": False}), host(name="b")),
    "a column's name": (guest(**{"trait:CUSTOM_X": "required"}), host(name="b")),
    "a group as in a request": (
        guest(group="db", policy="Anti Affinity"),
        host(guest("o", group=DB | {"policy": "anti_affinity"}), name="b"),
    ),
}


@pytest.mark.parametrize("wrapped", WRAPPINGS.values(), ids=WRAPPINGS)
@pytest.mark.parametrize(("leaver", "target"), UNDERSTOOD.values(), ids=UNDERSTOOD)
def test_what_keeps_a_typed_instance_off_a_host_is_understood(drain, wrapped, leaver, target):
    assert drain(wrapped([host(guest()), target])).status == 0
    status, out, err = drain(wrapped([host(leaver), target]))
    assert (status, out.splitlines()[:2], err) == (1, ["No moves.", "Stuck:"], "")


@pytest.mark.parametrize(("typed", "status"), [("yes", 0), ("True", 0), ("no", 1), ("a GPU", 1)])
def test_movable_may_be_typed_as_a_word(drain, typed, status):
    assert drain([host(guest(entry={"movable": typed})), host(name="b")]).status == status


REFUSED = {
    "a misspelt field": (guest(entry={"moveable": False}), "'moveable': did you mean movable?"),
    "a misspelt size": (guest(root_bg=500), "'root_bg': did you mean root_gb?"),
    "a size beside the request": (guest(entry={"disk": 500}), "'disk' belongs in `request`"),
    "a field in the request": (guest(movable=False), "'movable' belongs beside `request`"),
    "a misspelt policy": (guest(group=DB | {"policy": "antiaffinity"}), "mean anti-affinity?"),
    "a slip in the group": (guest(group=DB | {"scop": "rack"}), "group: unknown field 'scop'"),
    "a policy with no group": (guest(policy="affinity"), "group: is missing"),
    "several in one": (guest(count=3), "count: an entry is one instance"),
    "thousands or a fraction": (guest(memory_mb="16.000"), "memory_mb: '16.000' is not"),
    "one UUID twice": (guest("first"), "is listed twice"),
}


@pytest.mark.parametrize(("entry", "message"), REFUSED.values(), ids=REFUSED)
@pytest.mark.parametrize("wrapping", ["list", "object"])
def test_a_typo_in_an_instance_is_refused_by_line_and_name(drain, wrapping, entry, message):
    status, out, err = drain(WRAPPINGS[wrapping]([host(guest("first"), entry), host(name="b")]))
    assert (status, out) == (1, "")
    assert f"fleet, line 1: instance {entry['uuid']!r}: " in err
    assert message in err


def test_a_typo_in_an_export_is_warned_of_and_loses_no_host(reports, caplog):
    (read,) = reports(json.dumps(WRAPPINGS["export"]([host(guest(root_bg=500))])))
    assert list(read.instances) == ["vm"]
    assert "did you mean root_gb?" in caplog.text


WARNED = {
    "a spare field": (host(guest(entry={"locked": True})), "'locked' of an instance: did you mean"),
    "one in the request": (host(guest(storage=5)), "'storage' of an instance's request: did you"),
    "too little in use": (host(guest(), memory_mb_used=512), "memory_mb_used is less than"),
    "no figure and no size": (host("vm"), "memory_mb_used is missing, and not every instance"),
    "idle NUMA cells": (
        host(guest(extra_specs={"hw:numa_nodes": "1"}), numa_cells=[cell(0, 16)]),
        "numa_cells have no memory_usage",
    ),
    "groups that look alike": (
        host(guest(group=DB), guest("o", group=DB | {"id": "DB"})),
        "group: 'db' and 'DB' look alike",
    ),
    "a slip in an inventory": (
        host(inventories={"VGPU": {"total": 4, "use": 4}}),
        "'use' of an inventory",
    ),
}


@pytest.mark.parametrize(("fields", "message"), WARNED.values(), ids=WARNED)
def test_what_is_ignored_in_a_report_is_warned_of_once(reports, caplog, fields, message):
    reports(json.dumps([fields, fields | {"host": "b"}]))
    assert caplog.text.count(message) == 1


def test_used_figures_that_are_left_out_are_those_of_the_instances(reports, caplog):
    pinned = guest("p", vcpus=4, root_gb=10, extra_specs={"hw:cpu_policy": "dedicated"})
    gpu = guest("g", root_gb=50, is_bfv=True, extra_specs={"pci_passthrough:alias": "gpu:1"})
    inventories = {"VCPU": {"total": 16}, "PCPU": {"total": 16}, "VGPU": {"total": 2, "used": 1}}
    (read,) = reports(json.dumps(host(pinned, gpu, inventories=inventories, local_gb=100)))
    usage = read.usage
    assert (usage.vcpus_used, usage.memory_mb_used, usage.local_gb_used) == (5, 2048, 10)
    used = {name: each.used for name, each in read.inventories.items()}
    assert (used, caplog.messages) == ({"VCPU": 1, "PCPU": 4, "VGPU": 1}, [])


def test_reports_in_yaml_are_read_like_those_in_json(reports):
    member = guest("010", {"movable": True}, is_bfv=False, group=DB | {"max_server_per_host": 2})
    fleet = [host(member, enabled=False, cpu_allocation_ratio=1.5, numa_cells=[cell(0, 4)])]
    assert reports(yaml.safe_dump(json.loads(json.dumps(fleet)))) == reports(json.dumps(fleet))


@pytest.mark.parametrize("content", ["host,ram\na,1024", "- host: a\n  memory_mb: 1024", "[]"])
def test_a_markdown_fence_is_named(reports, content):
    with pytest.raises(InvalidRequest, match="line 2: is a Markdown fence"):
        reports(f"Here it is:\n```text\n{content}\n```\n")
