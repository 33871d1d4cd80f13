"""The process that runs Nova's plug-ins: what it is told, and how it fails."""

import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil
import pytest

from scheduler_worker import conf as options
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import ConfigError, PluginFailed, SchedulerUnavailable
from scheduler_worker.openstack.nova_plugins import process
from scheduler_worker.openstack.nova_plugins.resolver import stop_plugins
from scheduler_worker.openstack.nova_plugins.runtime import NovaProcess
from scheduler_worker.service.configuration import load_configuration, load_engine
from scheduler_worker.service.inspector import Inspector
from tests.support.builders import Cloud, new_uuids, report, spec
from tests.support.fork import fork_nova
from tests.support.processes import is_alive, write_config
from tests.support.waiting import DEADLINE, wait_until

PLUGINS = "tests.nova.cloud.site_plugins"


def load(folder, python=None, **filter_options):
    sections = {
        "filter_scheduler": filter_options,
        "nova_plugins": {"python": python, "timeout": 1},
    }
    return options.load([f"--config-file={write_config(folder / 'nova.conf', sections)}"])


def processes():
    """The one that has imported Nova, and its fork."""
    children = psutil.Process().children(recursive=True)
    return [each for each in children if "nova_child" in " ".join(_command(each))]


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.fixture(scope="module")
def conf(tmp_path_factory):
    loaded = load(
        tmp_path_factory.mktemp("plugins"),
        sys.executable,
        available_filters=f"{PLUGINS}.everything",
        enabled_filters="MoodyFilter",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
        yield loaded
    stop_plugins(loaded)
    wait_until(lambda: not processes(), "the processes to end")


@pytest.fixture
def cloud(conf):
    cloud = Cloud(report("a", memory_mb=4096), report("b", memory_mb=8192))
    cloud.scheduler.reconfigure(load_configuration(conf))
    return cloud


def mood(name):
    return {"scheduler_hints": {"mood": [name]}}


def with_free(cloud, megabytes):
    hints = {"free": [str(megabytes)]}
    return process.once_plugins_run(lambda: cloud.passing(scheduler_hints=hints))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("raises", "raised ZeroDivisionError"),
        ("exits", "raised SystemExit"),
        ("vanishes", "lost its process"),
        ("crashes", "lost its process"),
        ("hangs", "ran out of time"),
        ("freezes", "ran out of time"),
    ],
)
def test_a_plugins_failure_is_that_of_one_request(cloud, name, fault):
    with ThreadPoolExecutor(2) as pool:
        bad, good = (pool.submit(cloud.select, **each) for each in (mood(name), {}))
    with pytest.raises(PluginFailed, match=f"^MoodyFilter {fault}$"):
        bad.result()
    assert good.result() == ["b"]
    assert cloud.scheduler.status()["claims"] == 1
    assert with_free(cloud, 4096) == ["a"]
    assert len(processes()) == 2


def test_requests_that_end_the_process_fail_no_others_of_their_batch(cloud):
    requests = [cloud.request(**fields) for fields in (mood("vanishes"), mood("vanishes"), {})]
    outcomes = cloud.scheduler.select_many(requests)
    assert list(map(type, outcomes)) == [PluginFailed, PluginFailed, Decision]


def test_the_time_limit_is_for_all_the_instances_of_a_request(cloud):
    with pytest.raises(PluginFailed, match="ran out of time"):
        cloud.select(8, memory_mb=1, vcpus=0, **mood("dawdles"))
    assert cloud.select(**mood("dawdles")) == ["b"]


def test_no_request_fails_for_processes_that_were_killed_while_idle(cloud):
    cloud.select(memory_mb=1, vcpus=0, ignore_hosts=["b"])
    for each in (killed := processes()):
        each.kill()
    wait_until(lambda: not any(map(is_alive, killed)))
    assert cloud.select(scheduler_hints={"free": ["8192"]}) == ["b"]


def test_a_restart_holds_up_neither_the_cache_nor_the_ledger(cloud, monkeypatch):
    is_asked_to_start, may_start, ask = threading.Event(), threading.Event(), NovaProcess.ask

    def start_slowly(process, method, *arguments, **keywords):
        if method == "build":
            is_asked_to_start.set()
            assert may_start.wait(DEADLINE)
        return ask(process, method, *arguments, **keywords)

    monkeypatch.setattr(NovaProcess, "ask", start_slowly)
    with pytest.raises(PluginFailed):
        cloud.select(**mood("vanishes"))

    with ThreadPoolExecutor(1) as caller:
        patient = caller.submit(cloud.select)
        assert is_asked_to_start.wait(DEADLINE)
        cloud.report(report("c", memory_mb=16384))
        cloud.scheduler.sync()
        assert not patient.done()
        may_start.set()

    assert patient.result() == ["c"]


def test_a_call_does_not_wait_for_ever_for_a_restart(cloud, monkeypatch):
    with pytest.raises(PluginFailed):
        cloud.select(**mood("vanishes"))
    may_start, start = threading.Event(), process.PluginProcess._start_if_ended

    with monkeypatch.context() as patch, pytest.raises(SchedulerUnavailable, match="is starting"):
        patch.setattr(process, "_WAIT_SECONDS", 0)
        patch.setattr(
            process.PluginProcess, "_start_if_ended", lambda it: may_start.wait() and start(it)
        )
        cloud.select()

    may_start.set()
    assert cloud.select() == ["b"]


def test_the_mirror_follows_reports_claims_removals_and_snapshots(cloud):
    assert cloud.select(memory_mb=1024) == ["b"]
    assert with_free(cloud, 7168) == ["b"]
    request = cloud.request(memory_mb=1024, scheduler_hints={"free": ["4096"]})
    assert Inspector(cloud.scheduler).capacity(request).instances == 1
    assert len(processes()) == 4  # Snapshots have a process of their own.
    assert with_free(cloud, 4096) == ["a"]

    cloud.wait(cloud.cache.fleet.settings.forget_after + 1)
    cloud.report(report("c", memory_mb=2048))
    assert (with_free(cloud, 4096), with_free(cloud, 2048)) == ([], ["c"])


def test_a_plugin_may_refuse_print_and_log(cloud, caplog):
    assert cloud.refusal(project_id="p1", **mood("refuses")) == "Not for p1."
    assert cloud.select(**mood("chatters")) == ["b"]

    request = cloud.reader.read(
        spec(**mood("logs")), new_uuids(1), context={"auth_token": "secret"}
    )
    cloud.scheduler.select(request)

    assert ("site", logging.WARNING, "s is here") in caplog.record_tuples
    assert "secret" not in f"{request} {msgspec.json.encode(request)}"


@pytest.mark.parametrize(
    ("python", "fault"),
    [("/no/such/python", "No such file"), (sys._base_executable, "could not load Nova")],
)
def test_an_interpreter_with_no_nova_is_refused_at_start(tmp_path, python, fault):
    with pytest.raises(ConfigError, match=rf"^\[nova_plugins\] python: [^;]*{fault}[^;]*$"):
        load_engine(load(tmp_path, python))


def test_a_fork_in_the_workers_own_interpreter_is_found(tmp_path, monkeypatch):
    before = processes()
    load_engine(load(tmp_path))
    assert processes() == before

    fork_nova(sys.executable, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nova", raising=False)
    conf = load(tmp_path, enabled_filters="ComputeFilter, RoleFilter")
    names = [plugin.name for plugin in load_engine(conf).driver.plugins]
    stop_plugins(conf)
    assert (names[:2], names[-1]) == (["ComputeFilter", "RoleFilter"], "FavouriteWeigher")
