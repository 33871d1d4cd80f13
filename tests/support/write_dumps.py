"""Has a real worker of an earlier release write tests/data/ledger-COMMIT.

Run it once for a release: python -m tests.support.write_dumps COMMIT
"""

import contextlib
import json
import sqlite3
import sys
import tempfile
from pathlib import Path

from scheduler_worker.client import Client, Group, NoValidHost, Publisher
from tests.support.builders import instance, running
from tests.support.dumps import CONFIG, Dump
from tests.support.old_release import FIRST_RELEASE, OldRelease, output_of
from tests.support.processes import Daemon
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

SMALL = {"vcpus": 1, "memory_mb": 1024}
PROFILE = {"avail_vCPUs": 16, "avail_mem": 16384, "avail_local_disk": 1000}
HOSTS = {f"cn-{n}": {"labels": {"rack": f"r{n // 2}"}} for n in range(10)}
HOSTS["spare"] = {"candidate_host_types": {"gv": [PROFILE], "mockup": [PROFILE]}}
STACK = {
    "members": [
        {"name": "db", "count": 3, "vcpus": 2, "memory_mb": 2048},
        {"name": "web", "count": 2, **SMALL},
    ],
    "rules": [{"members": ["db"], "policy": "anti-affinity", "scope": "rack"}],
}


class Scenario:
    """Reports never name an instance's group, so only the ledger knows who is in which."""

    def __init__(self, client, publisher):
        self.client, self.publisher = client, publisher
        self.instances = {host: [] for host in HOSTS}
        publisher.publish([running(host, **fields) for host, fields in HOSTS.items()])
        wait_until(lambda: len(client.list_hosts()) == len(HOSTS))

    def boot(self, name, **request):
        request = SMALL | request
        (chosen,) = self.client.select(instance_uuids=[name], request_id=f"req-{name}", **request)
        host = chosen.host
        self.instances[host].append(instance(name, request["memory_mb"], request["vcpus"]))
        self.publisher.publish([running(host, *self.instances[host], **HOSTS[host])])
        wait_until(lambda: name in str(self.client.show_host(host)[0]["report"]), timeout=10)

    def use_groups_and_rules(self):
        self.client.set_aggregate("ssd", hosts=["cn-1", "cn-2"], metadata={"ssd": "true"})
        self.boot("billing", hints={"valet_groups": "billing"})
        self.boot("vault", hints={"valet_groups": "vault,spread", "service_instance_id": "shop"})
        self.boot("spread", hints={"valet_groups": "spread", "service_instance_id": "shop"})
        self.boot("typed", extra_specs={"aggregate_instance_extra_specs:gv": "true"})
        for number in range(2):
            self.boot(f"apart-{number}", group=Group("apart", "anti-affinity"))
            self.boot(f"racks-{number}", group=Group("racks", "anti-affinity", scope="rack"))

    def use_holds(self):
        create = self.client.create_hold
        create("plain", count=3, project_id="owner", open=True, **SMALL)
        self.boot("plain-0", project_id="owner")
        create("grouped", count=2, group=Group("held", "anti-affinity"), **SMALL)
        create("shop", stack=STACK)
        for number in range(2):
            self.boot(
                f"db-{number}", vcpus=2, memory_mb=2048, hints={"hold": "shop", "member": "db"}
            )
        create("ended", stack=STACK)
        for number in range(2):
            self.boot(
                f"old-{number}", vcpus=2, memory_mb=2048, hints={"hold": "ended", "member": "db"}
            )
        self.client.delete_hold("ended")

    def leave_a_refusal_and_an_open_claim(self):
        with contextlib.suppress(NoValidHost):
            self.client.select(vcpus=1, memory_mb=10**6, request_id="req-refused")
        self.client.select(instance_uuids=["building"], request_id="req-building", **SMALL)


def write(commit, folder, broker):
    release, out = OldRelease(commit, folder), Dump(commit).directory
    out.mkdir()
    config = CONFIG | {"ledger": {"connection": f"sqlite:///{folder}/ledger.sqlite"}}
    worker = Daemon("scheduler-worker", folder / "worker", broker.url, config, release=release)

    def save(name, *arguments):
        manage = *release.program("scheduler-manage"), "--config-file", worker.config_path
        (out / name).write_text(output_of(*manage, *arguments))

    with worker, Client(broker.url) as client, Publisher(broker.url) as publisher:
        scenario = Scenario(client, publisher)
        scenario.use_groups_and_rules()
        if commit != FIRST_RELEASE:
            scenario.use_holds()
        scenario.leave_a_refusal_and_an_open_claim()
        save("host-export.json", "host", "export")
        if commit != FIRST_RELEASE:
            shown = [client.show_hold(hold["name"]) for hold in client.list_holds()]
            (out / "hold-show.json").write_text(json.dumps(shown, indent=1) + "\n")
            save("history-export.jsonl", "history", "export")
            save("plan.json", "plan", "drain", "--where", "rack=r3", "-f", "json")
        worker.stop()
    for name, source in ("ledger.sql", "ledger.sqlite"), ("history.sql", "ledger-history.sqlite"):
        if (folder / source).exists():
            with contextlib.closing(sqlite3.connect(folder / source)) as database:
                (out / name).write_text("".join(f"{line}\n" for line in database.iterdump()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, RabbitMQ() as rabbitmq:
        write(sys.argv[1], Path(directory), rabbitmq)
