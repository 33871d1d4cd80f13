"""Judges plans on fleets in plain dicts. It imports nothing of the product."""

import itertools
import math

SIZES = ("vcpus", "memory_mb")


class World:
    """`places` has the hosts that each instance takes room on: two while it moves."""

    def __init__(self, reports):
        self.hosts = {report["host"]: report for report in reports}
        self.entries = {each["uuid"]: each for report in reports for each in report["instances"]}
        self.places = {
            each["uuid"]: [report["host"]] for report in reports for each in report["instances"]
        }

    def request(self, uuid):
        return self.entries[uuid]["request"]

    def on(self, host):
        return [uuid for uuid, hosts in self.places.items() if host in hosts]

    def used(self, host, size):
        return sum(self.request(uuid)[size] for uuid in self.on(host))

    def domain(self, host, group):
        return self.hosts[host]["labels"][group["scope"]] if group.get("scope") else host

    def domains_of_others(self, uuid, group):
        return [
            {self.domain(host, group) for host in hosts}
            for other, hosts in self.places.items()
            if other != uuid and self.request(other).get("group", {}).get("id") == group["id"]
        ]

    def objection(self, uuid, request, host):
        """Why the host may not be given it. Empty if it may."""
        report = self.hosts[host]
        if not report.get("enabled", True) or host in self.places.get(uuid, ()):
            return "is disabled, or has it already"
        if any(self.used(host, size) + request[size] > report[size] for size in SIZES):
            return "is full"
        if request.get("availability_zone") not in (None, report["labels"]["availability_zone"]):
            return "is in another zone"
        if {spec.removeprefix("trait:") for spec in request.get("extra_specs", ())} - {
            *report["traits"]
        }:
            return "lacks a trait"
        if group := request.get("group"):
            others = self.domains_of_others(uuid, group)
            beside = sum(self.domain(host, group) in domains for domains in others)
            if group["policy"] == "affinity" and others and not beside:
                return "is away from the group"
            if group["policy"] == "anti-affinity" and beside >= group["max_server_per_host"]:
                return "has enough of the group"
        return ""

    def objection_to_move(self, uuid, target):
        source = self.hosts[self.places[uuid][0]]
        if self.entries[uuid].get("movable", True) is not True:
            return "cannot have it: it must stay"
        if self.hosts[target]["hypervisor_version"] < source["hypervisor_version"]:
            return "is older"
        return self.objection(uuid, self.request(uuid), target)

    def carry_out(self, plan, closed=()):
        """Each move must hold even if it is the last of its wave to start."""
        waves = [move["wave"] for move in plan["moves"]]
        assert waves == sorted(waves)
        for _, wave in itertools.groupby(plan["moves"], lambda move: move["wave"]):
            moves = [(move["instance"], move["from"], move["to"], move["reason"]) for move in wave]
            for uuid, source, target, reason in moves:
                assert self.places[uuid] == [source] and target not in closed and reason
                self.places[uuid].append(target)
            for uuid, _, target, _ in moves:
                self.places[uuid].pop()
                assert not (why := self.objection_to_move(uuid, target)), f"{uuid}: {target} {why}"
                self.places[uuid].append(target)
            self.places |= {uuid: [target] for uuid, _, target, _ in moves}

    def breaches(self):
        """The instances that are outside their zone, or in a domain that breaks their group."""
        for uuid, (host,) in self.places.items():
            request, zone = self.request(uuid), self.hosts[host]["labels"]["availability_zone"]
            group = request.get("group", {"id": "", "policy": ""})
            others = self.domains_of_others(uuid, group)
            beside = sum(self.domain(host, group) in domains for domains in others)
            if (
                request.get("availability_zone") not in (None, zone)
                or (group["policy"] == "affinity" and beside < len(others))
                or (group["policy"] == "anti-affinity" and beside >= group["max_server_per_host"])
            ):
                yield uuid

    def cheapest(self, is_met, closed=(), most=3):
        """By brute force, the fewest moves and then the least RAM that meet a goal, or None."""

        def least_ram(moves):
            if not moves:
                return 0 if is_met() else math.inf
            if sum(len(self.on(host)) for host in closed) > moves:
                return math.inf
            best = math.inf
            for uuid, target in itertools.product(self.entries, self.hosts.keys() - set(closed)):
                if not self.objection_to_move(uuid, target):
                    home, self.places[uuid] = self.places[uuid], [target]
                    best = min(best, self.request(uuid)["memory_mb"] + least_ram(moves - 1))
                    self.places[uuid] = home
            return best

        costs = ((moves, least_ram(moves)) for moves in range(most + 1))
        return next((cost for cost in costs if cost[1] < math.inf), None)

    def cost(self, plan):
        moved = [self.request(move["instance"])["memory_mb"] for move in plan["moves"]]
        return len(moved), sum(moved)

    def reports(self):
        return [
            report
            | {f"{size}_used": self.used(host, size) for size in SIZES}
            | {"instances": [self.entries[uuid] for uuid in self.on(host)]}
            for host, report in self.hosts.items()
        ]


def random_request(rng, groups):
    request = {"vcpus": rng.choice([1, 1, 2, 3]), "memory_mb": 1024 * rng.randint(1, 5)}
    for share, more in (
        (0.3, {"group": rng.choice(groups)}),
        (0.1, {"availability_zone": rng.choice(["east", "west"])}),
        (0.1, {"extra_specs": {"trait:CUSTOM_SSD": "required"}}),
    ):
        request |= more if rng.random() < share else {}
    return request


def random_world(rng, hosts, tries, careless=0.0):
    """`careless` is the share of instances that were placed with no regard for zone or group."""
    world = World(
        [
            {
                "host": f"h{number}",
                "vcpus": rng.choice([6, 8]),
                "cpu_allocation_ratio": 1,
                "memory_mb": 1024 * rng.choice([8, 10, 12]),
                "enabled": rng.random() > 0.03,
                "hypervisor_version": rng.choice([8, *[9] * 7]),
                "traits": ["CUSTOM_SSD"] * (rng.random() < 0.7),
                "labels": {
                    "rack": f"r{number // 2}",
                    "availability_zone": rng.choice(["east", "west"]),
                },
                "instances": [],
            }
            for number in range(hosts)
        ]
    )
    groups = [
        {
            "id": f"g{number}",
            "policy": rng.choice(["anti-affinity", "anti-affinity", "affinity"]),
            "max_server_per_host": rng.choice([1, 1, 2]),
            "scope": rng.choice([None, "rack"]),
        }
        for number in range(hosts // 2)
    ]
    for number in range(tries):
        uuid, request = f"vm{number}", random_request(rng, groups)
        judged = {size: request[size] for size in SIZES} if rng.random() < careless else request
        if not world.objection(uuid, judged, host := rng.choice(list(world.hosts))):
            world.entries[uuid] = {"uuid": uuid, "request": request, "movable": rng.random() > 0.05}
            world.places[uuid] = [host]
    return world, groups
