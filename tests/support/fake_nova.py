"""A stand-in for Nova's API, for the failures that a real cloud does not have on demand."""

import json
import urllib.parse

from tests.nova.cloud.web import read_body, reply

TASKS = {"live-migration": "migrating", "migration": "resize_prep", "evacuation": "rebuilding"}


class FakeNova:
    """It is also the command's clock: migrations take their next step whenever that pauses."""

    def __init__(self, hosts, homes):
        self.services = {
            host: {"id": host, "host": host, "binary": "nova-compute"}
            | {"status": "enabled", "state": "up", "forced_down": False, "updated_at": "0"}
            for host in hosts
        }
        self.servers, self.migrations = {}, []
        for uuid, host in homes.items():
            self.add(uuid, host)
        # By server: "error", "ruin", "endless" or "abandoned". Other migrations succeed.
        # A pair of a server and a host stands for its moves to that host alone.
        self.outcomes = {}
        # The servers that were migrating at each pause.
        self.batches = []
        # Given a call, the status to fail it with, if any.
        self.fault = lambda call: None
        self.at_pause = lambda: None
        # These hosts send no heartbeats, though Nova may still call them up.
        self.silent = set()
        self._now = 0

    def add(self, uuid, host, status="ACTIVE", task=None, **more):
        self.servers[uuid] = {"host": host, "status": status, "task": task, "specs": {}} | more

    def begin_migration(self, uuid, target, kind="live-migration"):
        server = self.servers[uuid]
        server["task"] = TASKS[kind]
        route = {"source_compute": server["host"], "dest_compute": target}
        record = {"uuid": f"m{len(self.migrations)}", "instance_uuid": uuid, "status": "running"}
        self.migrations.insert(0, record | route | {"migration_type": kind})
        return self.migrations[0]

    def host_of(self, uuid):
        return self.servers[uuid]["host"]

    @property
    def disabled(self):
        return {host for host, each in self.services.items() if each["status"] == "disabled"}

    # The clock

    def monotonic(self):
        return self._now

    def sleep(self, seconds):
        self._now += 10 * seconds
        assert self._now < 10_000, "the command does not end"
        for service in self.services.values():
            if service["state"] == "up" and service["host"] not in self.silent:
                service["updated_at"] = str(self._now)
        self.at_pause()
        if running := [each for each in self.migrations if each["status"] == "running"]:
            self.batches.append(sorted(each["instance_uuid"] for each in running))
        for record in running:
            self._end(record, self.servers[record["instance_uuid"]])

    def _end(self, record, server):
        uuid, target = record["instance_uuid"], record["dest_compute"]
        match self.outcomes.get(uuid, self.outcomes.get((uuid, target))), record["migration_type"]:
            case "endless", _:
                return
            case "abandoned", _:
                record["status"] = "error"
                return
            case "error", _:
                record["status"] = "error"
            case "ruin", _:
                record["status"], server["status"] = "error", "ERROR"
            case _, "live-migration":
                record["status"], server["host"] = "completed", record["dest_compute"]
            case _, "evacuation":
                record["status"], server["host"] = "done", target
                server["status"] = "SHUTOFF" if server["status"] == "SHUTOFF" else "ACTIVE"
            case _:
                record["status"], server["host"] = "finished", record["dest_compute"]
                server["status"] = "VERIFY_RESIZE"
        server["task"] = None

    # The API

    def __call__(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"].strip("/")
        query = dict(urllib.parse.parse_qsl(environ["QUERY_STRING"]))
        body = json.loads(read_body(environ) or "{}")
        if status := self.fault(f"{method} /{path}"):
            answer = {"error": {"message": "on demand"}}
        elif path in ("", "v2.1"):
            link = {"rel": "self", "href": f"http://{environ['HTTP_HOST']}/v2.1/"}
            versions = {"id": "v2.1", "min_version": "2.1", "version": "2.90", "status": "CURRENT"}
            status, answer = 200, {"version": versions | {"links": [link]}}
        else:
            answer = self._answer(path.split("/")[1:], query, body)
            status = 404 if answer is None else 200
        return reply(start_response, status, json.dumps(answer or {}).encode())

    def _answer(self, path, query, body):
        match path:
            case ["os-services"]:
                found = [s for s in self.services.values() if query.get("host") in (None, s["id"])]
                return {"services": found}
            case ["os-services", host]:
                self.services[host] |= body
                return {"service": self.services[host]}
            case ["os-hypervisors", "detail"]:
                return {"hypervisors": [self._hypervisor(host) for host in self.services]}
            case ["os-migrations"]:
                return {"migrations": [each for each in self.migrations if _is_of(each, query)]}
            case ["servers", "detail"]:
                shown = map(self._server, self.servers)
                return {"servers": [each for each in shown if each["status"] == query["status"]]}
            case ["servers", uuid, *_] if uuid not in self.servers:
                return None
            case ["servers", uuid]:
                return {"server": self._server(uuid)}
            case ["servers", uuid, "migrations"]:
                return {"migrations": [{"uuid": "m", "memory_remaining_bytes": 512 << 20}]}
            case ["servers", uuid, "action"]:
                self._act(uuid, body)
                return {}

    def _act(self, uuid, body):
        match body:
            case {"os-migrateLive": {"host": target, **others}}:
                assert "force" not in others
                self.begin_migration(uuid, target)
            case {"migrate": {"host": target}}:
                self.begin_migration(uuid, target, "migration")
            case {"evacuate": {"host": target, **others}}:
                assert not others and self.services[self.host_of(uuid)]["state"] == "down"
                self.begin_migration(uuid, target, "evacuation")
            case {"os-stop": None}:
                self.servers[uuid]["status"] = "SHUTOFF"
            case {"confirmResize": None}:
                self.servers[uuid]["status"] = "SHUTOFF"
                record = next(each for each in self.migrations if each["instance_uuid"] == uuid)
                record["status"] = "confirmed"

    def _server(self, uuid):
        server = self.servers[uuid]
        return {
            "id": uuid,
            "name": f"vm-{uuid}",
            "status": server["status"],
            "flavor": {"original_name": "small", "extra_specs": server["specs"]},
            "os-extended-volumes:volumes_attached": [],
            "OS-EXT-SRV-ATTR:host": server["host"],
            "OS-EXT-STS:task_state": server["task"],
            "fault": {"message": "Disk full"} if server["status"] == "ERROR" else None,
            "OS-EXT-STS:power_state": server.get("power_state", 1),
        }

    def _hypervisor(self, host):
        uuids = [uuid for uuid in self.servers if self.host_of(uuid) == host]
        servers = [{"uuid": uuid, "name": "instance-00000001"} for uuid in uuids]
        return {"id": f"node-{host}", "service": {"host": host}, "servers": servers}


def _is_of(record, query):
    if "host" in query:
        return query["host"] in (record["source_compute"], record["dest_compute"])
    return record["instance_uuid"] == query["instance_uuid"]
