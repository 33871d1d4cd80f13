"""`scheduler-manage simulate`, and the files that it reads."""

import csv
import json

import pytest

from tests.support.manage import manage

FLEET = "host,vcpus,memory_mb,cpu_allocation_ratio,rack\na,8,8192,1,r1\nb,8,8192,1,r2\n"
SMALL, LARGE = "1,2048\n", "1,8192\n"
REQUESTS = "vcpus,memory_mb\n" + 2 * SMALL + LARGE
CLAIM = {
    "id": "c",
    "instance_uuid": "i",
    "host": "a",
    "node": "a",
    "created_at": 1,
    "expires_at": 3,
}
PACKING = "[filter_scheduler]\nram_weight_multiplier = -1\ncpu_weight_multiplier = -1\n"


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fleet=FLEET, requests=REQUESTS, config=""):
        for name, text in {"fleet": fleet, "requests": requests, "base.conf": config}.items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return manage("--config-file", "base.conf", "simulate", "fleet", "requests", *arguments)

    return run


@pytest.fixture
def outcome(simulate):
    def run(**files):
        status, out, err = simulate("-f", "json", **files)
        assert status == 0, err
        return json.loads(out)[0]

    return run


def test_packing_keeps_room_that_spreading_fragments(simulate, tmp_path):
    (tmp_path / "spread.conf").write_text("")
    (tmp_path / "pack.conf").write_text(PACKING)
    arguments = "--compare", "spread.conf", "pack.conf", "--chart", "runs.svg"
    _, out, err = simulate(*arguments, "-f", "json")
    spread, pack = json.loads(out)
    assert (spread["placed"], spread["refused"], spread["first_refused_line"]) == (2, 1, 4)
    assert "MEMORY_MB removed the last 2 hosts" in spread["first_reason"]
    assert (pack["config"], pack["placed"], pack["first_refused_line"]) == ("pack", 3, None)
    # The large instance leaves its host 7 of the fleet's 16 vCPUs, and no RAM.
    assert (pack["ram_used_percent"], pack["vcpus_stranded_percent"]) == (75, 43.8)
    assert not err
    assert "Hosts in use" in (tmp_path / "runs.svg").read_text()

    table = simulate(*arguments[:3]).out.splitlines()
    assert [line.split() for line in table[:2]] == [
        ["config", "spread", "pack"],
        ["placed", "2", "3"],
    ]
    assert any(line.startswith("First refusal under spread: ") for line in table)
    assert table[-1] == "Every request was placed under pack."


def test_a_deletion_frees_room_and_a_place_in_the_group(outcome):
    member = {"vcpus": 1, "ram": 8192, "group": "g", "policy": "anti-affinity"}
    events = [member | {"name": "one"}, member, member, {"delete": "one"}, member]
    result = outcome(requests="\n".join(map(json.dumps, events)))
    assert (result["placed"], result["refused"], result["first_refused_line"]) == (3, 1, 3)


def test_placed_instances_are_not_builds_for_ever(outcome):
    config = "[filter_scheduler]\nenabled_filters = IoOpsFilter\nmax_io_ops_per_host = 1\n"
    assert outcome(requests="vcpus,memory_mb\n" + 6 * SMALL, config=config)["placed"] == 6


def test_columns_give_labels_extra_specs_and_groups(outcome):
    fleet = "Host,RAM,Traits,Rack\na,8192,CUSTOM_X,r1\nb,8192,CUSTOM_X,r1\nc,8192,,r2\n"
    requests = "vCPUs,RAM,Trait:Custom X,Group,Policy,Scope\n"
    requests += 2 * "1,1024,required,g,Anti Affinity,rack\n"
    result = outcome(fleet=fleet, requests=requests)
    assert (result["placed"], result["refused"]) == (1, 1)


AS_SAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "other headers": lambda text: text.replace("memory_mb", "Memory (MB)").replace("vcp", "VCP"),
    "blank rows and padding": lambda text: text.replace("\n", ",\n\n,,\n").replace(",", " , "),
    "exponents": lambda text: text.replace("8192,1,", "8.192E+03,1E+00,"),
    "a title": lambda text: "Planning, spring\n\n" + text,
    "decimals": lambda text: text.replace(",", ";").replace("8192;1;", "8192,00;1,0;"),
}


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_files_as_people_save_them_give_the_clean_result(outcome, saved):
    results = outcome(), outcome(fleet=saved(FLEET), requests=saved(REQUESTS))
    clean, other = (result | {"first_refused_line": None} for result in results)
    assert other == clean


FAULTS = {
    "thousands or a fraction": ("requests", "vcpus,ram\n1,16.000\n", "line 2: memory_mb: '16.000'"),
    "a fraction in JSON": ("requests", '{"vcpus": 1.5, "ram": 1}', "line 1: vcpus: 1.5 is not"),
    "a misspelt column": ("requests", "vcpus,ram,polcy\n1,1,x\n", "line 2: unknown field 'polcy'"),
    "no size": ("requests", "vcpus,ram\n1,1\n1\n", "line 3: memory_mb: is missing"),
    "too many cells": ("requests", "vcpus,ram\n1,8,192\n", "line 2: has 3 cells"),
    "a column twice": ("requests", "vcpus,ram,memory_mb\n", "line 1: memory_mb: is given twice"),
    "a field twice": ("requests", '{"ram": 1, "Memory MB": 2}', "line 1: memory_mb: is given"),
    "an open quote": ("requests", 'vcpus,ram,name\n1,1,"a\n1,1,b\n', "line 2: opens a quote"),
    "a row of totals": ("fleet", "host,ram\na,1\nb,1\nTotal,2\n", "line 4: 'Total' looks like"),
    "a member of a list": ("fleet", '[\n{"host": "a"} ,\n\n{"ram": 1}]', "line 4: host: is"),
    "a group with no policy": ("requests", "vcpus,ram,group\n1,1,g\n", "line 2: group: needs a"),
    "an unknown deletion": ("requests", '\n{"delete": "x"}', "line 2: delete: no earlier"),
    "broken JSON": ("requests", '{"vcpus": 1, "ram": 1}\n{"vcpus": }', "line 2: is not JSON"),
    "list with no comma": ("fleet", '[{"host": "a"}\n{"host": "b"}]', "line 2: is not JSON"),
    "list with a last comma": ("fleet", '[{"host": "a"},\n]', "line 2: is not JSON"),
    "list with no end": ("fleet", '[\n{"host": "a"}', "line 2: is not JSON"),
    "deep JSON": ("requests", "[" * 100_000, "line 1: is not JSON: too deep"),
    "no header": ("fleet", "a,8192\n", "line 1: is not JSON, and has no header with 'host'"),
    "a header that nearly does": (
        "fleet",
        "Hostname,RAM\na,1\n",
        "line 1: is not JSON, and has no header with 'host' and others; "
        "if that is 'Hostname', rename it",
    ),
    "RAM by another name": (
        "fleet",
        "host,Memory size\na,1\n",
        "line 2: memory_mb: is missing; if that is 'Memory size'",
    ),
    "a label twice": ("fleet", "host,ram,rack,Rack\na,1,r1,r2\n", "line 2: rack: is given twice"),
    "a comment above JSON": (
        "fleet",
        '// spring\n{"host": "a"}',
        "line 1: is not JSON: delete the",
    ),
    "not a number": ("fleet", '{"host": "a", "vcpus": NaN}', "line 1: vcpus: is not a finite"),
    "a bad spare": (
        "fleet",
        '{"host": "a", "candidate_host_types": {"gv": 1}}',
        "line 1: candidate",
    ),
    "a vast claim": (
        "fleet",
        json.dumps({"hosts": [], "claims": [CLAIM | {"vcpus": 10**350}]}),
        "line 1: claim 'c' has",
    ),
    "a host twice": ("fleet", "host,ram\na,1\na,2\n", "line 3: host 'a' is listed twice"),
    "a bad report": ("fleet", '{"host": "a", "vcpus": -1}', "line 1: vcpus: Expected"),
    "another encoding": ("fleet", b"host,ram\nk\xf6ln,1\n", "line 2: is not UTF-8"),
}


@pytest.mark.parametrize(("file", "text", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_by_file_line_and_cause(simulate, file, text, message):
    status, out, err = simulate(**{file: text})
    assert (status, out) == (1, "")
    assert f"{file}, {message}" in err


def test_an_unknown_column_of_requests_is_warned_of_once(simulate):
    status, _, err = simulate(requests="vcpus,ram,owner\n1,1,ops\n1,1,ops\n")
    assert (status, err.count("ignoring the field 'owner'")) == (0, 1)


def test_a_whole_number_in_json_may_have_a_point(outcome):
    assert outcome(requests='{"vcpus": 1.0, "ram": 512.0, "count": 3.0}')["placed"] == 3


def test_a_label_outside_labels_is_warned_of_once(simulate):
    fleet = '{"host": "a", "ram": 1, "rack": "r1"}\n{"host": "b", "ram": 1, "rack": "r2"}'
    err = simulate(fleet=fleet).err
    assert (err.count("'rack'"), err.count("fleet, line 1: 'rack' is no field")) == (1, 1)


def test_names_that_look_alike_are_warned_of(simulate):
    fleet = "host,ram,zone,rack\na,1,east,r1\nb,1,west,R1\n"
    err = simulate(fleet=fleet, requests="vcpus,ram,zone\n1,1,East\n1,1,west\n").err
    assert [line for line in err.splitlines() if "look alike" in line] == [
        "rack: 'r1' and 'R1' look alike, but count as two",
        "availability_zone: 'east' and 'East' look alike, but count as two",
    ]


@pytest.mark.parametrize("scope", ["Rack", "rack"])
def test_a_scope_may_be_spelt_as_the_column_is(outcome, scope):
    fleet = "host,ram,Rack\na,8192,r1\nb,8192,r1\nc,8192,r2\n"
    requests = "vcpus,ram,group,policy,scope\n" + 3 * f"1,1,g,anti-affinity,{scope}\n"
    result = outcome(fleet=fleet, requests=requests)
    assert (result["placed"], result["refused"]) == (2, 1)


def test_a_column_that_may_mean_a_field_is_warned_of(simulate):
    fleet = "host,ram,cores,RAM used,Disk size,status,CPU model,Disk type,zone,rack\n"
    fleet += "a,8192,4,1024,500,disabled,EPYC 7543,ssd,east,7\nb,8192,4,0,500,up,Xeon,hdd,east,8\n"
    status, _, err = simulate(fleet=fleet, requests="vcpus,ram,Qty\n1,1,5\n")
    assert status == 0
    assert err.splitlines()[:5] == [
        "fleet, line 2: the column 'cores' is only a label: did you mean vcpus?",
        "fleet, line 2: the column 'RAM used' is only a label: did you mean memory_mb_used?",
        "fleet, line 2: the column 'Disk size' is only a label: did you mean local_gb?",
        "fleet, line 2: the column 'status' is only a label: did you mean enabled?",
        "requests, line 2: ignoring the field 'Qty': did you mean count?",
    ]


def test_no_trait_is_passed_over_in_silence(simulate, outcome):
    assert outcome(requests="vcpus,ram,trait:CUSTOM_X\n1,1,Required\n")["placed"] == 0
    err = simulate(requests="vcpus,ram,trait:CUSTOM_X\n1,1,yes\n1,1,yes\n").err
    assert err.count("Ignoring the extra spec trait:CUSTOM_X=yes") == 1


def test_an_export_opens_though_it_holds_what_is_now_past_a_limit(simulate):
    long = "x" * 5000
    export = {
        "taken_at": 2,
        "hosts": [{"host": "a", "memory_mb": 8192}, {"host": "b", "traits": [long]}],
        "claims": [CLAIM | {"project_id": long, "resources": {"MEMORY_MB": 6144}}],
    }
    status, out, err = simulate("-f", "json", fleet=json.dumps(export))
    assert (status, json.loads(out)[0]["placed"]) == (0, 1)
    assert "Leaving 'b' of the export out: traits" in err


@pytest.mark.parametrize(("name", "cause"), [("runs.txt", ".png"), ("no/runs.png", "directory")])
def test_a_bad_chart_name_fails_before_the_run(simulate, name, cause):
    status, _, err = simulate("--chart", name)
    assert status == 1
    assert err.startswith("--chart: ") and cause in err


def test_a_name_that_looks_like_a_formula_stays_text_in_csv(simulate, tmp_path):
    (tmp_path / "=1+1.conf").write_text("")
    out = simulate("--compare", "=1+1.conf", "-f", "csv").out
    assert list(csv.reader(out.splitlines()))[1][0] == "'=1+1"
