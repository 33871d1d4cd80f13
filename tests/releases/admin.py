"""The administrator of a test cloud."""

import uuid

from tests.nova.cloud.seeding import Providers
from tests.nova.cloud.settings import IMAGE, uuid_of
from tests.support.waiting import wait_until

HOSTS = ["compute1", "compute2", "compute3"]
HOST = "OS-EXT-SRV-ATTR:host"
SMALL = {"VCPU": 2, "MEMORY_MB": 1024, "DISK_GB": 10}
LARGE = SMALL | {"VCPU": 4}


class Admin:
    """Does through the APIs what a user would, and waits for each thing to end."""

    def __init__(self, cloud, scheduler, workers):
        self.workers = workers
        self.cloud, self.nova, self.scheduler = cloud, cloud.nova, scheduler
        self.held_by = Providers(cloud.placement).held_by

    def flavor(self, extra_specs=None, **sizes):
        flavor = {"name": uuid.uuid4().hex, "vcpus": 2, "ram": 1024, "disk": 10} | sizes
        flavor_id = self.nova("POST", "/flavors", {"flavor": flavor})["flavor"]["id"]
        if extra_specs:
            self.nova("POST", f"/flavors/{flavor_id}/os-extra_specs", {"extra_specs": extra_specs})
        return flavor_id

    def boot_many(self, count, flavor=None, hints=None, status="ACTIVE", **fields):
        server = {
            "name": "vm",
            "imageRef": IMAGE,
            "flavorRef": flavor or self.flavor(),
            "networks": "none",
            "min_count": count,
            "return_reservation_id": True,
        }
        body = {"server": server | fields, "os:scheduler_hints": hints or {}}
        reservation = self.nova("POST", "/servers", body)["reservation_id"]
        servers = self.nova("GET", f"/servers?reservation_id={reservation}")["servers"]
        assert len(servers) == count
        return [self.settled(server, status) for server in servers]

    def boot(self, *args, **fields):
        return self.boot_many(1, *args, **fields)[0]

    def group_hint(self, policy):
        """Makes a server group, and returns the hint that puts a server in it."""
        body = {"server_group": {"name": policy, "policy": policy}}
        return {"group": self.nova("POST", "/os-server-groups", body)["server_group"]["id"]}

    def shelve(self, server):
        self.nova("POST", f"/servers/{server['id']}/action", {"shelve": None})
        wait_until(lambda: not self.held_by(server["id"]))
        wait_until(lambda: not self.show(server)[HOST])
        return self.settled(server, "SHELVED_OFFLOADED")

    def act(self, server, action, arguments=None, status="ACTIVE"):
        self.nova("POST", f"/servers/{server['id']}/action", {action: arguments})
        return self.settled(server, status)

    def show(self, server):
        return self.nova("GET", f"/servers/{server['id']}")["server"]

    def settled(self, server, status):
        def when_still():
            found = self.show(server)
            is_busy = found["OS-EXT-STS:task_state"] or found["status"] == "BUILD"
            return (found["status"] == "ERROR" or not is_busy) and found

        found = wait_until(when_still, "the server to settle")
        assert status in (found["status"], None), found.get("fault")
        return found

    def confirm_resize(self, server):
        self.nova("POST", f"/servers/{server['id']}/action", {"confirmResize": None})
        wait_until(lambda: self.show(server)["status"] != "VERIFY_RESIZE")
        return self.settled(server, "ACTIVE")

    def last_migration(self, server):
        return self.nova("GET", f"/os-migrations?instance_uuid={server['id']}")["migrations"][0]

    def set_status(self, host, status):
        self._update_service(host, status=status)

    def _update_service(self, host, **changes):
        [service] = self.nova("GET", f"/os-services?host={host}")["services"]
        self.nova("PUT", f"/os-services/{service['id']}", changes)

    def set_forced_down(self, host, is_down):
        self._update_service(host, forced_down=is_down)

    def force_down(self, host):
        self.set_forced_down(host, True)
        self.wait_for_hosts(len(HOSTS) - 1)

    def add_trait(self, host, trait):
        placement = self.cloud.placement
        placement("PUT", f"/traits/{trait}")
        traits = placement("GET", f"/resource_providers/{uuid_of(host)}/traits")["traits"]
        Providers(placement).set(host, "traits", [*traits, trait])
        self.wait_until_passes(host, extra_specs={f"trait:{trait}": "required"})

    def wait_until_passes(self, host, **request):
        """Until the worker would let a request have this host and no other."""

        def passing():
            ranking = self.scheduler.explain(vcpus=1, memory_mb=1, **request)["ranking"]
            return [entry["host"] for entry in ranking]

        self.wait_for_each_worker(lambda: passing() == [host], f"{host} alone to pass")

    def wait_for_hosts(self, count):
        def workers_with_them():
            answers = (self.scheduler.status() for _ in range(2 * self.workers))
            return {each["name"] for each in answers if each["hosts_up"] == count}

        self.cloud.wait_for(lambda: len(workers_with_them()) == self.workers, "the hosts")

    def wait_for_each_worker(self, condition, what):
        """The broker deals the calls to them in turn."""
        wait_until(lambda: all(condition() for _ in range(self.workers)), what)

    def wait_for_claims(self):
        """They last for minutes unless the bridge's reports confirm them."""
        self.wait_for_each_worker(
            lambda: not self.scheduler.status()["claims"], "the claims to be confirmed"
        )

    def delete(self, server):
        self.nova("DELETE", f"/servers/{server['id']}")
        wait_until(
            lambda: all(x["id"] != server["id"] for x in self.nova("GET", "/servers")["servers"])
        )

    def delete_servers(self):
        for server in self.nova("GET", "/servers")["servers"]:
            self.nova("DELETE", f"/servers/{server['id']}")
        wait_until(lambda: not self.nova("GET", "/servers")["servers"], "the deletions")
