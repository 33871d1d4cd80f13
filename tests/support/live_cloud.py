"""A real scheduler behind a stand-in for Nova, for the commands that move servers."""

import json
import shlex

from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.service.api.maintenance import MaintenanceApi
from scheduler_worker.service.api.operations import ListingApi
from scheduler_worker.service.export import Exports
from scheduler_worker.service.listings import Listings
from tests.support.builders import Cloud, Service, instance, running
from tests.support.fake_nova import FakeNova
from tests.support.manage import manage
from tests.support.processes import write_config

GB = 1024
STATES = {"SHUTOFF": "stopped", "VERIFY_RESIZE": "resized", "BUILD": "building"}


class Killed(BaseException):
    """The command has been killed, so nothing that it tries from now on has any effect."""


class Direct(Workers):
    """The commands' client, with no broker between it and the scheduler."""

    count = 1

    def __init__(self, cloud, before_call=lambda method: None):
        scheduler, inspector = cloud.scheduler, Service.of(cloud.scheduler).inspector
        listing = ListingApi(Listings(scheduler, inspector), Exports(scheduler, inspector))
        self._apis = listing, MaintenanceApi(scheduler, inspector)
        self._before_call = before_call

    def _call(self, method, arguments, version=None):
        self._before_call(method)
        (api,) = (each for each in self._apis if hasattr(each, method))
        return getattr(api, method)({}, **json.loads(json.dumps(arguments)))

    def close(self):
        pass


class LiveCloud(FakeNova):
    """Hosts have 16 GiB, and are in the rack that the first letter of their name says.

    The scheduler hears of Nova's state whenever a command asks it for a snapshot.
    """

    def __init__(self, folder, hosts, homes):
        super().__init__(hosts, homes)
        self.folder, self.scheduler = folder, Cloud()
        self.config = {"DEFAULT": {"transport_url": "kombu+memory://"}}
        # A host's reports have this `load`. Like a real average, it does not follow moves at once.
        self.loads = {}
        # This is called with the name of each call to the scheduler.
        self.before_call = lambda method: None
        self.workers = Direct(self.scheduler, self._on_call)
        # The hook writes its host to this file, and fails if there is a file named after the host.
        self._hook_log = folder / "hooked"
        self._hook_log.touch()
        script = 'echo "$1" >> "$0/hooked"; test ! -e "$0/$1"'
        self.hook = shlex.join(["sh", "-c", script, str(folder)])

    @property
    def hooked(self):
        return self._hook_log.read_text().split()

    def on(self, host):
        """The servers that are on the host, or on their way to or from it."""
        moving = {
            each["instance_uuid"]
            for each in self.migrations
            if each["status"] in ("running", "finished")
            and host in (each["source_compute"], each["dest_compute"])
        }
        return [uuid for uuid in self.servers if self.host_of(uuid) == host or uuid in moving]

    def manage(self, *words):
        conf = write_config(self.folder / "conf", self.config)
        return manage("--config-file", conf, *words, "--os-token", "t")

    def run(self, *flags, name="patch"):
        return self.manage("maintenance", "run", name, "--exec", self.hook, *flags)

    def states(self, name="patch"):
        shown = json.loads(self.manage("maintenance", "show", name, "-f", "json").out)
        return {each["host"]: each["state"] for each in shown["hosts"]}

    def publish(self):
        self.scheduler.clock.now += 0.001
        self.scheduler.report(*map(self._report, self.services))

    def _on_call(self, method):
        self.before_call(method)
        if method == "export":
            self.publish()

    def _report(self, host):
        service = self.services[host]
        return running(
            host,
            *map(self._entry, self.on(host)),
            labels={"rack": host[0]},
            load=self.loads.get(host),
            enabled=(service["status"], service["state"]) == ("enabled", "up"),
            outage="down" if service["state"] == "down" else None,
        )

    def _entry(self, uuid):
        server = self.servers[uuid]
        fields = {
            "name": f"vm-{uuid}",
            "project_id": server.get("project", "shop"),
            "state": STATES.get(server["status"], server["status"].lower()),
            "task": server["task"],
        }
        group = {"group": server["group"]} if "group" in server else {}
        return instance(uuid, server.get("gigabytes", 2) * GB, entry=fields, **group)
