"""A shadow beside a real nova-scheduler. $SHADOW_CALLS sets the length of the comparison."""

import json
import os
import random
import signal
import uuid

import kombu
import pytest

from scheduler_worker.service.shadow.copies import MAX_COPIES
from tests.releases.admin import HOST, HOSTS
from tests.releases.environments import LATEST
from tests.support.manage import manage
from tests.support.site import AS_JSON, envelope
from tests.support.waiting import wait_until

RELEASE = LATEST
CALLS = int(os.environ.get("SHADOW_CALLS", 10))
OURS = "scheduler-worker", "scheduler-nova-bridge"


class Shadowed:
    def __init__(self, admin, worker):
        self.admin, self.worker = admin, worker
        self._before = self._report()

    def report(self, calls):
        """Once so many more calls have been compared."""
        before = self._before

        def when_compared():
            now = self._report()
            return now["calls"] >= before["calls"] + calls and not now["unknown"] and now

        self._before = now = wait_until(when_compared, "Nova's answers")
        counts = {name: now[name] - before[name] for name in ("calls", "same", "tied", "different")}
        print(counts, now["decision_ms"], *now["differences"], sep="\n")
        return counts | {"differences": now["differences"][len(before["differences"]) :]}

    def run(self, *arguments):
        files = (
            "--config-file",
            self.admin.cloud.conf_path,
            "--config-file",
            self.worker.config_path,
        )
        return manage(*files, *arguments)

    def _report(self):
        return json.loads(self.run("shadow", "report", "-f", "json").out)


@pytest.fixture(scope="module")
def shadowed(running):
    """nova-scheduler serves the cloud for the length of this module."""
    cloud, serving = running.cloud, [running.cloud.services.pop(name) for name in OURS]
    running.delete_servers()
    for daemon in serving:
        daemon.stop()
    worker, bridge = (
        cloud.daemon(name, f"shadow-{name}", {"scheduler": {"shadow": True}}) for name in OURS
    )
    scheduler = cloud.start("scheduler")
    with worker, bridge:
        shadowed = Shadowed(running, worker)
        wait_until(lambda: shadowed.run("host", "list").out.count(" up ") == len(HOSTS))
        running.boot()  # which waits for nova-scheduler
        shadowed.report(1)
        yield shadowed
    cloud.services.pop("scheduler")
    scheduler.close()
    cloud.services |= {name: each.start() for name, each in zip(OURS, serving, strict=True)}
    running.wait_for_hosts(len(HOSTS))


def test_with_the_same_config_no_difference_is_unexplained(shadowed):
    admin, rng = shadowed.admin, random.Random(1)
    flavors = [admin.flavor(vcpus=n, ram=n * 768, disk=10 + n) for n in (1, 2, 3)]
    pinned = admin.flavor({"hw:cpu_policy": "dedicated"})
    too_large = admin.flavor(ram=1 << 20, disk=20)
    servers = [admin.boot(flavors[0])]

    def move(server, action, arguments, status):
        def count():
            path = f"/os-migrations?instance_uuid={server['id']}&status={status}"
            return len(admin.nova("GET", path)["migrations"])

        before = count()
        admin.nova("POST", f"/servers/{server['id']}/action", {action: arguments})
        wait_until(lambda: count() > before)
        admin.settled(server, "ACTIVE")

    def live_migrate(server):
        move(server, "os-migrateLive", {"host": None, "block_migration": "auto"}, "completed")

    def resize(server):
        flavor = admin.flavor(vcpus=1, ram=rng.randrange(512, 2048), disk=20)
        admin.confirm_resize(admin.act(server, "resize", {"flavorRef": flavor}, "VERIFY_RESIZE"))

    def resize_too_far(server):
        move(server, "resize", {"flavorRef": too_large}, "error")

    def unshelve(server):
        admin.nova("POST", f"/servers/{server['id']}/action", {"shelve": None})
        wait_until(lambda: not (admin.held_by(server["id"]) or admin.show(server)[HOST]))
        admin.act(admin.settled(server, "SHELVED_OFFLOADED"), "unshelve")

    def boot_apart(_):
        body = {"server_group": {"name": uuid.uuid4().hex, "policy": "anti-affinity"}}
        hints = {"group": admin.nova("POST", "/os-server-groups", body)["server_group"]["id"]}
        doomed.extend(admin.boot_many(2, flavors[0], hints))

    actions = [
        lambda _: servers.append(admin.boot(rng.choice(flavors))),
        lambda _: servers.extend(admin.boot_many(2, rng.choice(flavors))),
        lambda _: doomed.append(admin.boot(pinned)),
        lambda _: admin.boot(too_large, status="ERROR"),
        lambda server: admin.confirm_resize(admin.act(server, "migrate", status="VERIFY_RESIZE")),
        live_migrate,
        resize,
        resize_too_far,
        unshelve,
        boot_apart,
    ]
    doomed = []
    for turn in range(CALLS):
        if not turn % len(actions):
            rng.shuffle(actions)
            doomed, servers[:] = doomed + servers[:-8], servers[-8:]
            while doomed:
                admin.delete(doomed.pop())
        actions[turn % len(actions)](servers[turn % len(servers)])

    report = shadowed.report(1 + CALLS)
    assert report["calls"] == 1 + CALLS
    # Hosts put their figures right once a minute, maybe between Nova's reading and ours.
    assert all("Weigher by" in each["reason"] for each in report["differences"])
    assert report["different"] <= 1 + CALLS // 50
    services = admin.nova("GET", "/os-services")["services"]
    assert not [each for each in services if "shadow" in each["host"]]


def test_a_changed_multiplier_is_named(shadowed):
    admin, worker = shadowed.admin, shadowed.worker
    worker.reload({"filter_scheduler": {"ram_weight_multiplier": -100}})
    worker.wait_for_log("Reloaded the settings")
    servers = [admin.boot() for _ in range(2)]

    differences = shadowed.report(2)["differences"]

    worker.reload({"filter_scheduler": {"ram_weight_multiplier": None}})
    assert differences
    for each in differences:
        assert (each["instance"], each["theirs"]) in [(x["id"], x[HOST]) for x in servers]
        assert f"loses to {each['ours']} on RAMWeigher by" in each["reason"]
    assert "Read the differences" in shadowed.run("shadow", "report").out.splitlines()[-1]
    wait_until(lambda: worker.log.count("Reloaded the settings") == 2)


def test_boots_succeed_while_the_shadow_is_paused_with_a_full_queue(shadowed):
    admin, url = shadowed.admin, shadowed.admin.cloud.transport_url
    # A second one would not fit on the same host.
    flavor = admin.flavor(ram=40_000)
    shadowed.worker.send_signal(signal.SIGSTOP)
    with kombu.Connection(url.replace("rabbit", "amqp", 1)) as connection:
        producer = connection.Producer()
        for _ in range(MAX_COPIES + 100):
            producer.publish(envelope("ping", "1.0", {}), "scheduler-shadow-copies", **AS_JSON)
    servers = [admin.boot(flavor) for _ in range(2)]
    shadowed.worker.send_signal(signal.SIGCONT)

    assert not any("refuses" in each["reason"] for each in shadowed.report(2)["differences"])
    for server in servers:
        admin.delete(server)
