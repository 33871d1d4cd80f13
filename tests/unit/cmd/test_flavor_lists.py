"""Tests that the output of `openstack flavor list` and `flavor show` is read as requests."""

import json

import pytest
import yaml

from scheduler_worker.cmd.manage.inputs.requests import read_requests, to_keywords
from scheduler_worker.model.errors import InvalidRequest

SPECS = {"hw:cpu_policy": "dedicated", "hw:numa_nodes": "1", "note": 'it\'s a \\ "b", c'}
SMALL = {"ID": "1", "Name": "no", "RAM": 1024, "Disk": 10, "Ephemeral": 0, "VCPUs": 2}
SMALL |= {"Is Public": True, "Swap": 0, "RXTX Factor": 1.0, "Properties": {}}
FLAVORS = [SMALL, SMALL | {"ID": "010", "Name": "pinned, m", "Swap": 512, "Properties": SPECS}]
# python-openstackclient 10.5 prints flavors like this with --long.
PRINTED = {
    "json": json.dumps(FLAVORS, indent=2),
    "yaml": yaml.safe_dump(FLAVORS),
    "csv": r"""
"ID","Name","RAM","Disk","Ephemeral","VCPUs","Is Public","Swap","RXTX Factor","Properties"
"1","no",1024,10,0,2,True,0,1.0,"{}"
"010","pinned, m",1024,10,0,2,True,512,1.0,"{'hw:cpu_policy': 'dedicated', """
    r"""'hw:numa_nodes': '1', 'note': 'it\\'s a \\\\ ""b"", c'}"
""",
    "table": r"""
+-----+-----------+------+------+-----------+-------+-----------+------+-------------+------------+
| ID  | Name      |  RAM | Disk | Ephemeral | VCPUs | Is Public | Swap | RXTX Factor | Properties |
+-----+-----------+------+------+-----------+-------+-----------+------+-------------+------------+
| 1   | no        | 1024 |   10 |         0 |     2 | True      |    0 |         1.0 |            |
| 010 | pinned, m | 1024 |   10 |         0 |     2 | True      |  512 |         1.0 | """
    r"""hw:cpu_policy='dedicated', hw:numa_nodes='1', note='it's a \ "b", c' |
+-----+-----------+------+------+-----------+-------+-----------+------+-------------+------------+
""",
}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "flavors").write_text(text)
        return read_requests(str(tmp_path / "flavors"))

    return read


@pytest.mark.parametrize("text", PRINTED.values(), ids=PRINTED)
def test_a_flavor_list_is_read_in_each_format(read, caplog, text):
    small, pinned = (entry.fields for entry in read(text))
    sizes = {"vcpus": 2, "memory_mb": 1024, "root_gb": 10, "ephemeral_gb": 0}
    assert (small["name"], small.get("extra_specs", {}), pinned["name"]) == ("no", {}, "pinned, m")
    assert to_keywords(pinned) == sizes | {"swap": 512, "extra_specs": SPECS}
    assert not caplog.messages


def test_one_flavor_is_read_from_yaml(read):
    shown = "OS-FLV-EXT-DATA:ephemeral: 5\ndescription: null\nid: '7'\nram: 512\nswap: ''\n"
    (flavor,) = read(shown + "properties:\n  hw:numa_nodes: '2'\nvcpus: 2\n")
    specs = {"hw:numa_nodes": "2"}
    assert flavor.fields == {"vcpus": 2, "memory_mb": 512, "ephemeral_gb": 5, "extra_specs": specs}


SHORT = {name: SMALL[name] for name in ("ID", "Name", "RAM", "Disk", "VCPUs", "Is Public")}
FAULTS = {
    "JSON without --long": (json.dumps([SHORT]), "line 1: .*flavor list --long"),
    "CSV without --long": ("Name,RAM,VCPUs,Is Public\na,1,1,True\n", "line 2: .*list --long"),
    "headers in capitals": ("NAME,RAM,VCPUS,IS PUBLIC\na,1,1,True\n", "line 2: .*list --long"),
    "nothing, from a command that failed": ("", "flavors: is empty"),
    "-f value": (
        "1 a 512 1 0 2 True 0 1.0 {'hw:cpu_policy': 'shared', 'a': 'b'}\n",
        "line 1: .*-f json",
    ),
    "-f shell": ('name="small"\nram="1024"\nvcpus="2"\n', "line 1: .*-f json"),
    "a table of one": ("| Field | Value |\n| ram | 512 |\n| vcpus | 2 |\n", "line 1: .*-f json"),
    "a bad number in YAML": ("- RAM: 1\n  VCPUs: 1\n- RAM: 1.5\n", "line 3: memory_mb: '1.5'"),
    "a key twice in YAML": ("- RAM: 1\n- RAM: 1\n  RAM: 2\n", "line 2: RAM: is given twice"),
    "a wrong tag in YAML": ("- RAM: !!bool x\n", "line 1: memory_mb: 'x'"),
    "broken YAML": ("- RAM: 1\n- RAM: 'a\n", "line 3: is not YAML"),
    "code for properties": ("vcpus,properties\n1,{'a': f()}\n", "line 2: extra_specs: .* as in"),
    "bytes for properties": ("vcpus,properties\n1,{'a': 1j}\n", "line 2: extra_specs.a: "),
}


@pytest.mark.parametrize(("text", "message"), FAULTS.values(), ids=FAULTS)
def test_a_list_that_cannot_be_read_truly_is_told_why(read, text, message):
    with pytest.raises(InvalidRequest, match=message):
        read(text)


@pytest.mark.parametrize("column", ["Account", "vRAM", "Names"])
def test_a_spare_column_that_resembles_a_field_is_only_warned_of(read, caplog, column):
    (request,) = read(f"name,vcpus,ram,{column}\na,1,512,3\n")
    assert request.fields == {"name": "a", "vcpus": 1, "memory_mb": 512}
    assert caplog.messages[0].endswith(f"ignoring the field {column!r}")
