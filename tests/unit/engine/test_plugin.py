"""The public plug-in interface, tried with the examples of docs/develop/plugins.rst."""

import configparser
import re
import sys
import tomllib
from operator import attrgetter
from types import SimpleNamespace

import pytest
from stevedore import ExtensionManager

from scheduler_worker import plugin
from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.catalogue import entry_points
from scheduler_worker.model.errors import ConfigError, PluginFailed
from scheduler_worker.plugin import Weigher
from scheduler_worker.state.draft import Draft
from tests.support import manual
from tests.support.builders import Cloud, group, report

PAGE = manual.PAGES["develop/plugins"]

MORE = """
import numpy as np
from scheduler_worker.plugin import NoValidHost

def all_of_ours():
    return [CoolHostFilter, HeadroomFilter]

def our_weighers():
    return [CoolnessWeigher]

class RamFilter(CoolHostFilter):
    pass

class NeedsArguments(CoolHostFilter):
    def __init__(self, conf, more):
        pass

class Obeying:
    def applies(self, request):
        return "result" in request.hints

    def mask(self, search):
        return eval(search.request.hint("result"))

    weigh = mask

class ObeyingFilter(Obeying, Filter):
    pass

class ObeyingWeigher(Obeying, Weigher):
    pass

def refuse():
    raise NoValidHost("Ask nicely.")

ASKED = []

def noted(host):
    ASKED.append(host.host)
    return 1
"""


def examples(language):
    return [block.text for block in manual.blocks("develop/plugins", language)]


def sections(text):
    parser = configparser.ConfigParser()
    parser.read_string(text.replace(",\n", ","))
    return {name: dict(parser[name]) for name in parser.sections()}


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A directory on the path, with the examples in module `acme`."""
    (tmp_path / "acme.py").write_text("\n".join([*examples("python"), MORE]))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("acme", None)


def two_hosts(**options):
    return Cloud(
        report("hot", metrics={"celsius": 85}, instances=[{"uuid": "x", "project_id": "project"}]),
        report("cool", metrics={"celsius": 40}, memory_mb_used=12288),
        **options,
    )


def test_the_host_filter():
    cloud = two_hosts(config=sections(examples("ini")[0]))
    assert cloud.passing(vcpus=2) == ["cool", "hot"]
    assert cloud.passing(vcpus=8) == ["cool"]
    assert cloud.why_not("hot", vcpus=8) == "CoolHostFilter: lacks a cool host"
    assert "CoolHostFilter removed the last host (needs a cool host)" in cloud.refusal(
        vcpus=8, memory_mb=8192
    )


def test_the_column_filter_sees_earlier_instances_and_its_option():
    cloud = two_hosts(enabled_filters="acme.HeadroomFilter", config={"acme": {"headroom_mb": 8192}})
    assert cloud.why_not("cool") == "HeadroomFilter: has 4096 MB free and must keep 8192"
    assert "HeadroomFilter removed the last host for instance 9 of 9" in cloud.refusal(9)


def test_the_weighers():
    assert two_hosts(weight_classes="acme.OwnProjectWeigher").weights() == {"hot": 1, "cool": 0}
    assert two_hosts(config=sections(examples("ini")[1])).select() == ["cool"]
    cloud = two_hosts(weight_classes="acme.our_weighers")
    assert cloud.weights() == {"hot": 0, "cool": 2}
    cloud.aggregate("all", ["hot", "cool"], coolness_weight_multiplier="5")
    cloud.report(report("hot", metrics={"celsius": 10}))
    assert cloud.weights() == {"hot": 5, "cool": 0}


def test_a_column_is_worked_out_again_only_for_changed_hosts():
    cloud = two_hosts(weight_classes="acme.ObeyingWeigher")
    for _ in range(2):
        cloud.weights(scheduler_hints={"result": "search.column(noted)"})
        cloud.report(report("cool"))
    assert sys.modules["acme"].ASKED == ["hot", "cool", "cool"]


class PreparingWeigher(Weigher):
    prepared_for = ()

    def prepare(self, search):
        self.prepared_for += (search.instance_uuid,)
        return -search.figures.free_ram_mb

    def weigh(self, search):
        return search.prepared(self.prepare)


def test_a_value_is_prepared_once_for_each_request():
    cloud = Cloud(
        report("large"),
        report("small", memory_mb=8192),
        weight_classes=[f"{__name__}.PreparingWeigher"],
    )
    assert cloud.select(uuids=["a", "b"]) + cloud.select(uuids=["c"]) == ["small"] * 3
    assert cloud.scheduler.engine.weighers[0].prepared_for == ("a", "c")


def test_an_entry_point(site, request, monkeypatch):
    (example,) = examples("toml")
    package = site / "acme-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    listing = configparser.ConfigParser()
    listing.optionxform = str
    listing.read_dict(tomllib.loads(example)["project"]["entry-points"])
    with (package / "entry_points.txt").open("w") as file:
        listing.write(file)
    monkeypatch.setattr(ExtensionManager, "ENTRY_POINT_CACHE", {})
    entry_points.cache_clear()
    request.addfinalizer(entry_points.cache_clear)
    assert two_hosts(enabled_filters="CoolHostFilter").passing(vcpus=8) == ["cool"]


@pytest.mark.parametrize(
    ("available", "enabled", "module"),
    [
        ("acme.all_of_ours", "CoolHostFilter", "acme"),
        ("acme.RamFilter", "RamFilter", "acme"),
        ("not_installed.Unused", "acme.CoolHostFilter", "acme"),
        ("not_installed.Unused", "RamFilter", "scheduler_worker"),
        ("nova.scheduler.filters.ram_filter.RamFilter", "RamFilter", "scheduler_worker"),
        ("all_filters", "nova.scheduler.filters.ram_filter.RamFilter", "scheduler_worker"),
        ("all_filters", "retired_project.filters.RamFilter", "scheduler_worker"),
    ],
)
def test_where_a_name_leads(available, enabled, module):
    (found,) = Cloud(available_filters=available, enabled_filters=enabled).scheduler.engine.filters
    assert type(found).__name__ == enabled.rpartition(".")[2]
    assert type(found).__module__.partition(".")[0] == module


def test_every_fault_is_named_at_start():
    with pytest.raises(ConfigError) as caught:
        Cloud(
            available_filters="not_installed.all_of_them",
            enabled_filters="ramfilter, TrustedFilter, acme.CoolnessWeigher, acme.NeedsArguments",
            weight_classes="nova.scheduler.weights.ram.RamWeigher, acme.Absent",
        )
    expected = [
        "available_filters entry 'not_installed.all_of_them' failed to load: ModuleNotFoundError",
        "unknown filter 'ramfilter' (did you mean RamFilter?)",
        "unknown filter 'TrustedFilter' (it is not supported; give trusted hosts a trait",
        "'acme.CoolnessWeigher' is not a filter class",
        "filter 'acme.NeedsArguments' failed to load: TypeError",
        "unknown weigher 'RamWeigher' (did you mean RAMWeigher?)",
        "weigher 'acme.Absent' failed to load: AttributeError",
    ]
    faults = zip(caught.value.faults, expected, strict=True)
    assert [fault[: len(start)] for fault, start in faults] == expected


@pytest.mark.parametrize(
    ("option", "name", "result"),
    [
        *(
            ("enabled_filters", "ObeyingFilter", result)
            for result in ("None", "True", "[True]", "np.ones(2)", "np.ones((2, 1), bool)")
        ),
        ("enabled_filters", "ObeyingFilter", "search.candidates if not search.picks else 1 / 0"),
        ("enabled_filters", "ObeyingFilter", "search.figures.free_ram_mb.fill(0)"),
        *(
            ("weight_classes", "ObeyingWeigher", result)
            for result in ("1 / 0", "None", "1.0", "np.ones(3)", "['a', 'b']", "[1, np.nan]")
        ),
    ],
)
def test_a_broken_plugin_fails_only_that_request(option, name, result):
    cloud = two_hosts(**{option: f"acme.{name}"})
    with pytest.raises(PluginFailed, match=f"^{name} raised "):
        cloud.select(2, scheduler_hints={"result": result})
    assert cloud.scheduler.status()["claims"] == 0
    assert len(cloud.select(20)) == 20


def test_a_plugin_may_refuse_a_request_in_its_own_words():
    cloud = two_hosts(enabled_filters="acme.ObeyingFilter")
    assert cloud.refusal(scheduler_hints={"result": "refuse()"}) == "Ask nicely."


def test_every_documented_name_exists():
    cloud = two_hosts()
    cloud.aggregate("all", ["hot"])
    request, host = cloud.request(instance_group=group("soft-affinity")), cloud.node("hot")
    with Booking(Draft(cloud.cache, cloud.clock()), request) as attempt:
        public = SimpleNamespace(
            **{name: getattr(plugin, name) for name in plugin.__all__},
            search=attempt.search(),
            request=request,
            host=host,
            aggregate=host.aggregates[0],
            instance=host.instances["x"],
        )
    rows = re.findall(r"\* - ``([\w.]+)``\n     - (.*?)\n     - ", PAGE, re.DOTALL)
    names = [f"{owner}.{name}" for owner, cell in rows for name in re.findall(r"``(\w+)", cell)]
    assert len(names) > 90
    attrgetter(*names)(public)


def test_an_option_swallowed_by_a_list_of_plug_ins_is_not_quoted():
    with pytest.raises(ConfigError, match="'ComputeFilter' runs on into an indented") as raised:
        Cloud(enabled_filters="ComputeFilter\n  transport_url = rabbit://u:hunter2@a.example.org/")
    assert "hunter2" not in str(raised.value)
