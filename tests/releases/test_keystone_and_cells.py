"""scheduler-nova and an operator's commands, in a cloud with a real Keystone and two cells."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import create_autospec

import pytest
import yaml
from keystoneauth1.identity import BaseIdentityPlugin

from scheduler_worker import conf
from scheduler_worker.client import Client
from scheduler_worker.cmd.manage.workers import Workers
from tests.nova.cloud.replica import Replica
from tests.releases.admin import HOST, Admin
from tests.releases.conftest import CONFIG
from tests.releases.environments import LATEST
from tests.releases.keystone_cloud import CELLS, KeystoneCloud
from tests.releases.keystone_service import PASSWORD, REGION
from tests.support.databases import MariaDB
from tests.support.manage import manage
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

RELEASE = LATEST
HOSTS = [host for hosts in CELLS.values() for host in hosts]
CONTROLLERS = ["controller1", "controller2", "controller3"]
NOVAS_OWN = {section: each for section, each in CONFIG.items() if section != "nova_bridge"}


@pytest.fixture(scope="module")
def running(release, shared_server, tmp_path_factory):
    """Three replicas start together, on an empty database."""
    folder = tmp_path_factory.mktemp("keystone-cloud-")
    with KeystoneCloud(folder, shared_server(RabbitMQ), NOVAS_OWN) as cloud:
        cloud.start_everything()
        ledger = {"ledger": {"connection": shared_server(MariaDB).create_database()}}
        for name in CONTROLLERS:
            replica = Replica(cloud, name, ledger)
            cloud.callback(replica.close)
            cloud.services[name] = replica.start(wait=False)
        options = conf.load(["--config-file", str(cloud.conf_path)])
        for name in CONTROLLERS:
            cloud.services[name].wait_ready()
        admin = Admin(cloud, cloud.enter_context(Client(options)), len(CONTROLLERS))
        admin.wait_for_hosts(len(HOSTS))
        yield admin


@pytest.fixture
def run(admin, tmp_path, monkeypatch):
    """Runs scheduler-manage beside a clouds.yaml. The cloud is left as it was found."""
    cloud = admin.cloud
    logins = {
        "prod": cloud.login(),
        "short-lived": cloud.login(short_lived=True),
        "tenant": cloud.login("dev", "shop"),
        "mistyped": cloud.login() | {"password": "battery-staple"},
    }
    clouds = {name: {"auth": auth, "region_name": REGION} for name, auth in logins.items()}
    clouds["inside"] = clouds["prod"] | {"interface": "internal"}
    (tmp_path / "clouds.yaml").write_text(yaml.safe_dump({"clouds": clouds}))
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(tmp_path / "clouds.yaml"))
    yield lambda *words: manage("--config-file", cloud.services["controller1"].conf_path, *words)
    cloud.proxy.intercept = lambda call, forward: forward()
    cloud.proxy.calls.clear()
    cloud.proxy.tokens.clear()
    admin.delete_servers()
    for host in HOSTS:
        admin.set_status(host, "enabled")
    admin.wait_for_hosts(len(HOSTS))


@pytest.fixture
def plan_drain(run, tmp_path):
    def plan(*hosts, kinds=()):
        """Waits for the bridge to have seen the servers as they are."""

        def is_current():
            text = run("plan", "drain", *hosts, "-f", "json").out
            (tmp_path / "plan.json").write_text(text)
            return sorted(move["kind"] for move in json.loads(text)["moves"]) == sorted(kinds)

        wait_until(is_current, "a plan with every server")
        return tmp_path / "plan.json"

    return plan


def is_accepted(cloud, token):
    status, _ = cloud.keystone.send("GET", "/auth/tokens", None, "", {"X-Subject-Token": token})
    return status == 200


def test_no_boot_fails_while_the_replicas_are_restarted_one_by_one(admin, run):
    flavor, is_over, booted = admin.flavor(vcpus=1, ram=64, disk=1), threading.Event(), []

    def keep_booting():
        while not is_over.is_set():
            server = admin.boot(flavor)  # It fails unless the server becomes active.
            booted.append(server[HOST])
            admin.delete(server)

    def wait_until_it_places(replica):
        before = replica.log.count(": placed ")
        wait_until(lambda: replica.log.count(": placed ") > before or any(x.done() for x in users))

    with ThreadPoolExecutor() as threads:
        users = [threads.submit(keep_booting) for _ in range(4)]
        try:
            for replica in map(admin.cloud.services.get, CONTROLLERS):
                wait_until_it_places(replica)
                assert replica.stop() == 0
                wait_until_it_places(replica.start())
        finally:
            is_over.set()
    assert [user.result() for user in users] and len(booted) >= 6

    def schedulers():
        listed = admin.nova("GET", "/os-services?binary=nova-scheduler")["services"]
        return sorted(each["host"] for each in listed if each["state"] == "up")

    wait_until(lambda: schedulers() == CONTROLLERS)
    assert not [name for name in CONTROLLERS if "Traceback" in admin.cloud.services[name].log]


def test_a_drain_outlasts_an_outage_and_its_token_and_names_a_late_arrival(
    admin, run, plan_drain, monkeypatch
):
    # These tokens last seconds, not an hour, so the margin in which they are replaced shrinks too.
    monkeypatch.setattr(BaseIdentityPlugin, "MIN_TOKEN_LIFE_SECONDS", 1)
    cloud, proxy = admin.cloud, admin.cloud.proxy
    running = admin.boot(host="compute1")
    paused = admin.act(admin.boot(host="compute1"), "pause", status="PAUSED")
    stopped = admin.act(admin.boot(host="compute3"), "os-stop", status="SHUTOFF")
    admin.wait_for_claims()
    plan = plan_drain("compute1", "compute3", kinds=["live", "live", "cold"])
    late = admin.boot(host="compute3", name="latecomer")
    spoiled = []

    def fail_until_the_first_moves_token_has_expired(call, forward):
        calls = zip(proxy.calls, proxy.tokens, strict=True)
        first = next((token for each, token in calls if each.startswith("POST")), None)
        if first and call.startswith("GET") and (not spoiled or is_accepted(cloud, first)):
            spoiled.append(first)
            return 503, b"{}"
        return forward()

    proxy.intercept = fail_until_the_first_moves_token_has_expired
    status, out, err = run("plan", "apply", plan, "--yes", "--os-cloud", "short-lived")

    assert status == 1 and "3 of 3 moves are done." in out, out + err
    assert f"latecomer ({late['id']}) is on compute3: it arrived after the plan was made" in out
    assert "Trying again" in out and not is_accepted(cloud, spoiled[0])
    assert admin.settled(running, "ACTIVE")[HOST] == "compute2"
    assert admin.settled(paused, "PAUSED")[HOST] == "compute2"
    assert admin.settled(stopped, "SHUTOFF")[HOST] == "compute4"
    assert admin.last_migration(stopped)["status"] == "confirmed"

    plan = plan_drain("compute1", "compute3", kinds=["live"])
    status, out, err = run("--os-cloud", "prod", "plan", "apply", plan, "--yes")
    assert status == 0 and "Nova lists no server on compute1, compute3." in out, out + err
    assert admin.settled(late, "ACTIVE")[HOST] == "compute4"


def test_each_move_starts_on_a_token_of_its_own(admin, run, plan_drain, monkeypatch):
    admin.boot_many(2, host="compute1")
    admin.wait_for_claims()
    plan, proxy = plan_drain("compute1", kinds=["live"] * 2), admin.cloud.proxy
    # As kolla-ansible's openrc has them, but for the interface.
    variables = admin.cloud.login() | {"auth_plugin": "password", "tenant_name": "admin"}
    variables["auth_url"] = variables["auth_url"].removesuffix("/v3")
    for name, value in (variables | {"identity_api_version": "3"}).items():
        monkeypatch.setenv(f"OS_{name.upper()}", value)

    assert run("plan", "apply", plan, "--yes").status == 0
    starts = [place for place, call in enumerate(proxy.calls) if call.startswith("POST")]
    assert len(starts) == 2
    assert all(proxy.tokens[place] not in proxy.tokens[:place] for place in starts)


def test_no_move_starts_on_a_token_that_is_ending_and_cannot_be_renewed(
    admin, run, plan_drain, monkeypatch
):
    server = admin.boot(host="compute1")
    admin.wait_for_claims()
    plan = plan_drain("compute1", kinds=["live"])
    # Keystone's tokens last an hour.
    monkeypatch.setattr("scheduler_worker.openstack.compute.api.LEAST_TOKEN_SECONDS", 3601)
    status, _, err = run(
        *("plan", "apply", plan, "--yes", "--os-auth-type", "token"),
        *("--os-token", admin.cloud.token(), "--os-auth-url", admin.cloud.keystone.url),
        *("--os-project-name", "admin", "--os-project-domain-name", "Default"),
    )
    assert status == 1 and "The token expires at" in err
    assert admin.settled(server, "ACTIVE")[HOST] == "compute1"


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--os-cloud mistyped", "Keystone refuses these credentials"),
        ("--os-cloud prod --os-password battery-staple", "Keystone refuses these credentials"),
        ("--os-cloud prod --os-username=dev --os-project-name=shop", "needs an administrator's"),
        ("--os-cloud tenant", "needs an administrator's credentials"),
        ("--os-cloud staging", "Cloud staging was not found"),
        ("--os-cloud prod --os-region-name Elsewhere", "Elsewhere"),
        ("", "give --os-cloud, or source an openrc file"),
    ],
)
def test_credentials_that_will_not_do_are_said_to_be_the_fault(run, plan_drain, flags, advice):
    status, out, err = run("plan", "apply", plan_drain("compute1"), "--yes", *flags.split())
    assert (status, out) == (1, "") and advice in err
    assert "cannot be reached" not in err and "battery-staple" not in err


def test_the_interface_of_clouds_yaml_and_the_flags_of_keystoneauth_count(admin, run, plan_drain):
    apply = "plan", "apply", plan_drain("compute1"), "--yes"
    flags = [f"--os-{name.replace('_', '-')}={each}" for name, each in admin.cloud.login().items()]
    assert run(*apply, "--os-cloud", "inside").status == 0
    assert run(*apply, *flags, "--os-interface=internal", f"--os-region-name={REGION}").status == 0
    assert run(*apply, *flags, "--os-endpoint-override", admin.nova.url, "--insecure").status == 0
    assert admin.cloud.proxy.calls == []
    # With a config it would use the broker, whose library has a debug line that pytest rejects.
    status, out, err = manage("--debug", *apply, *flags)
    assert status == 0 and admin.cloud.proxy.calls and PASSWORD not in out + err


def test_a_host_that_is_down_is_listed_so_and_is_not_drained(admin, run):
    admin.boot(host="compute4")
    admin.wait_for_claims()
    admin.set_forced_down("compute4", True)
    try:
        # A plan does not wait for the bridge's next poll to learn of it.
        status, out, _ = run("plan", "drain", "compute4")
        admin.wait_for_hosts(len(HOSTS) - 1)
        listed = run("host", "list", "--state", "down", "-f", "value", "-c", "host")
    finally:
        admin.set_forced_down("compute4", False)
    assert listed.out.split() == ["compute4"]
    assert status == 1 and "No moves" in out and "down" in out and "evacuate" in out


def test_a_projects_name_is_looked_up_or_refused(admin, run):
    hold = "hold", "create", "sale", "--vcpus", 1, "--ram", 512, "--project", "shop", "-f", "json"
    for command in hold, ("history", "list", "--project", "shop"):
        status, out, err = run(*command)
        assert (status, out) == (1, "") and "'shop' is not a project's id" in err
    status, _, err = run("history", "export", "--project", "shoop", "--os-cloud", "prod")
    assert status == 1 and "no project named 'shoop'" in err

    created = run(*hold, "--os-cloud", "prod")
    run("hold", "delete", "sale")
    assert json.loads(created.out)["project_id"] == admin.cloud.projects["shop"]


def test_a_servers_name_finds_its_history(admin, run):
    server = admin.boot(name="web-1")
    wait_until(lambda: run("why", server["id"]).status == 0, "the history")
    assert run("why", "web-1").status == 1
    assert run("why", "web-1", "--os-cloud", "prod") == run("why", server["id"])
    assert server["id"] in run("history", "list", "--project", "admin", "--os-cloud", "prod").out


@pytest.mark.parametrize(
    ("flag", "ram", "status"), [("--instance", 1024, "ACTIVE"), ("--refused", 2**20, "ERROR")]
)
def test_a_servers_name_finds_its_request(admin, run, monkeypatch, flag, ram, status):
    server = admin.boot(admin.flavor(ram=ram), status=status, name="web-2")
    wait_until(lambda: run("why", server["id"]).status == 0, "the history")
    searches = create_autospec(Workers.explain_refusal, side_effect=Workers.explain_refusal)
    monkeypatch.setattr(Workers, "explain_refusal", searches)

    def answers_agree():
        by_name = run("explain", flag, server["name"], "--os-cloud", "prod")
        assert by_name.status == 0, by_name.err
        return by_name == run("explain", flag, server["id"])

    # A host's report may reach the replicas between the two questions, and change its weight.
    wait_until(answers_agree, "the same answer by name and by id")
    # No worker knows a name, so a search for one would ask each of them many times in vain.
    assert all(call.args[1] == server["id"] for call in searches.call_args_list)


def test_a_flavor_is_looked_up_with_its_extra_specs(admin, run):
    admin.flavor({"resources:CUSTOM_WIDGET": "4"}, name="widgets", vcpus=1)
    status, _, err = run("capacity", "--flavor", "widgets")
    assert status == 1 and "--os-cloud" in err
    counted = run("capacity", "--flavor", "widgets", "--os-cloud", "prod", "-f", "json")
    assert json.loads(counted.out)["instances"] == 2 * len(HOSTS)
