"""Judges plans on fleets in plain dicts. It imports nothing of the product."""

import copy
import itertools
import math

SIZES = ("vcpus", "memory_mb")
HARD = ("anti-affinity", "anti-affinity", "affinity")
SOFT = ("soft-anti-affinity", "soft-anti-affinity", "soft-affinity")


class World:
    """`places` has the hosts that each instance takes room on: two while it moves."""

    def __init__(self, reports, may_cross_zones=False):
        self.may_cross_zones = may_cross_zones
        # Whether an instance may cross in any case, to the zone that it asked for.
        self.may_go_home = False
        # No move may take its target beyond this share of its size.
        self.max_fill = 1
        self.hosts = {report["host"]: report for report in reports}
        self.entries = {each["uuid"]: each for report in reports for each in report["instances"]}
        self.places = {
            each["uuid"]: [report["host"]] for report in reports for each in report["instances"]
        }

    def copy(self):
        twin = copy.copy(self)
        twin.places = copy.deepcopy(self.places)
        return twin

    def request(self, uuid):
        return self.entries[uuid]["request"]

    def on(self, host):
        return [uuid for uuid, hosts in self.places.items() if host in hosts]

    def used(self, host, size):
        return sum(self.request(uuid)[size] for uuid in self.on(host))

    def domain(self, host, group):
        """None if the host lacks the label. Under a soft policy it is then a domain by itself."""
        default = host if "soft" in group["policy"] else None
        return self.hosts[host]["labels"].get(group["scope"], default) if group["scope"] else host

    def zone(self, host):
        return self.hosts[host]["labels"]["availability_zone"]

    def is_up(self, host):
        return self.hosts[host].get("enabled", True) and not self.hosts[host].get("outage")

    def domains_of_others(self, uuid, group):
        return [
            {self.domain(host, group) for host in hosts}
            for other, hosts in self.places.items()
            if other != uuid and self.request(other).get("group", {}).get("id") == group["id"]
        ]

    def objection(self, uuid, request, host):
        """Why the host may not be given it. Empty if it may."""
        report = self.hosts[host]
        if not self.is_up(host) or host in self.places.get(uuid, ()):
            return "is disabled, or has it already"
        if any(self.used(host, size) + request[size] > report[size] for size in SIZES):
            return "is full"
        if request.get("availability_zone") not in (None, self.zone(host)):
            return "is in another zone"
        if {spec.removeprefix("trait:") for spec in request.get("extra_specs", ())} - {
            *report["traits"]
        }:
            return "lacks a trait"
        if group := request.get("group"):
            others = self.domains_of_others(uuid, group)
            beside = sum(self.domain(host, group) in domains for domains in others)
            if self.domain(host, group) is None:
                return "is in no domain"
            if group["policy"] == "affinity" and others and not beside:
                return "is away from the group"
            if group["policy"] == "anti-affinity" and beside >= group["max_server_per_host"]:
                return "has enough of the group"
        return ""

    def objection_to_move(self, uuid, target):
        source = self.hosts[self.places[uuid][0]]
        if self.entries[uuid].get("movable", True) is not True:
            return "cannot have it: it must stay"
        if source.get("outage"):
            return "cannot have it: its own host does not answer"
        goes_home = self.may_go_home and "availability_zone" in self.request(uuid)
        if self.zone(target) != self.zone(source["host"]) and not (
            self.may_cross_zones or goes_home
        ):
            return "is outside the zone that it is in"
        if self.hosts[target]["hypervisor_version"] < source["hypervisor_version"]:
            return "is older"
        request, sizes = self.request(uuid), self.hosts[target]
        if any(self.used(target, x) + request[x] > sizes[x] * self.max_fill for x in SIZES):
            return "would be too full"
        return self.objection(uuid, request, target)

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

    def carry_out_roll(self, plan, by, at_once):
        """Returns the hosts in the order of their rounds. A round's hosts are given nothing."""
        for each in plan["rounds"]:
            hosts = each["hosts"]
            assert 1 <= len(hosts) <= at_once
            assert not by or len({self.hosts[x]["labels"].get(by, x) for x in hosts}) == 1
            self.carry_out(each, closed=hosts)
            assert not any(self.on(x) or self.hosts[x].get("outage") for x in hosts)
        return [host for each in plan["rounds"] for host in each["hosts"]]

    def breaches(self):
        """The instances that are outside their zone, or in a domain that breaks their group."""
        for uuid, (host,) in self.places.items():
            request = self.request(uuid)
            group = request.get("group", {"id": "", "policy": "", "scope": None})
            others = self.domains_of_others(uuid, group)
            beside = sum(self.domain(host, group) in domains for domains in others)
            if (
                request.get("availability_zone") not in (None, self.zone(host))
                or self.domain(host, group) is None
                or (group["policy"] == "affinity" and beside < len(others))
                or (group["policy"] == "anti-affinity" and beside >= group["max_server_per_host"])
            ):
                yield uuid

    def strain(self):
        """How many pairs of instances are not as their soft policy would have them."""
        members = [(u, self.request(u).get("group"), host) for u, (host,) in self.places.items()]
        soft = [(group, host) for _, group, host in members if group and "soft" in group["policy"]]
        return sum(
            (self.domain(one, group) == self.domain(other, group)) == ("anti" in group["policy"])
            for (group, one), (its_group, other) in itertools.combinations(soft, 2)
            if group == its_group
        )

    def fits(self, request):
        return not all(self.objection("new", request, host) for host in self.hosts)

    def in_use(self):
        return [host for host in self.hosts if self.is_up(host) and self.on(host)]

    def load(self, host):
        return max(self.used(host, size) / self.hosts[host][size] for size in SIZES)

    def each_move(self, uuids, targets):
        """Makes each move that is allowed, and undoes it once the caller has had a look."""
        for uuid, target in itertools.product(uuids, targets):
            if not self.objection_to_move(uuid, target):
                home, self.places[uuid] = self.places[uuid], [target]
                try:
                    yield uuid, target
                finally:
                    self.places[uuid] = home

    def can_empty(self, host, targets=None):
        """Whether the targets, or else the other hosts in use, could take all that it runs."""
        moves = self.each_move(self.on(host)[:1], targets or self.in_use())
        return not self.on(host) or any(self.can_empty(host, targets) for _ in moves)

    def can_relieve(self, host):
        """Whether a move lowers its load, and leaves the target five points below where it was."""
        before, moves = self.load(host), self.each_move(self.on(host), self.hosts)
        return any(
            self.load(host) < before and self.load(target) < before - 0.05 - 1e-9
            for _, target in moves
        )

    def after_any(self, moves, closed=()):
        """Itself, as it is after each plan of that many moves or fewer."""
        yield self
        for _ in self.each_move(self.entries, self.hosts.keys() - set(closed)) if moves else ():
            yield from self.after_any(moves - 1, closed)

    def after_one_change(self, moves, may_change=True):
        """Itself, after these moves with one of them exchanged for any other off the same host."""
        if not moves:
            yield self
            return
        (uuid, target), *rest = moves
        for _ in self.each_move([uuid], [target]):
            yield from self.after_one_change(rest, may_change)
        for _ in self.each_move(self.on(*self.places[uuid]), self.hosts) if may_change else ():
            yield from self.after_one_change(rest, may_change=False)

    def cheapest(self, is_met, closed=(), most=3):
        """By brute force, the fewest moves and then the least RAM that meet a goal, or None."""

        def least_ram(moves):
            if not moves:
                return 0 if is_met() else math.inf
            if sum(len(self.on(host)) for host in closed) > moves:
                return math.inf
            steps = self.each_move(self.entries, self.hosts.keys() - set(closed))
            rams = (self.request(uuid)["memory_mb"] + least_ram(moves - 1) for uuid, _ in steps)
            return min(rams, default=math.inf)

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


def random_request(rng, groups, grouped=0.3):
    request = {"vcpus": rng.choice([1, 1, 2, 3]), "memory_mb": 1024 * rng.randint(1, 5)}
    for share, more in (
        (grouped, {"group": rng.choice(groups)}),
        (0.1, {"availability_zone": rng.choice(["east", "west"])}),
        (0.1, {"extra_specs": {"trait:CUSTOM_SSD": "required"}}),
    ):
        request |= more if rng.random() < share else {}
    return request


def _random_host(rng, number):
    has_rack = number == 0 or rng.random() < 0.9
    return {
        "host": f"h{number}",
        "vcpus": rng.choice([6, 8]),
        "cpu_allocation_ratio": 1,
        "memory_mb": 1024 * rng.choice([8, 10, 12]),
        "hypervisor_version": rng.choice([8, *[9] * 7]),
        "traits": ["CUSTOM_SSD"] * (rng.random() < 0.7),
        "labels": {"availability_zone": rng.choice(["east", "east", "east", "west"])}
        | ({"rack": f"r{number // 2}"} if has_rack else {}),
        "instances": [],
    }


def random_world(rng, hosts, tries, careless=0.0, policies=HARD, grouped=0.3):
    """`careless` is the share of instances that were placed with no regard for zone or group."""
    world = World([_random_host(rng, number) for number in range(hosts)], rng.random() < 0.4)
    groups = [
        {
            "id": f"g{number}",
            "policy": rng.choice(policies),
            "max_server_per_host": rng.choice([1, 1, 2]),
            "scope": rng.choice([None, "rack"]),
        }
        for number in range(hosts // 2)
    ]
    for number in range(tries):
        uuid, request = f"vm{number}", random_request(rng, groups, grouped)
        judged = {size: request[size] for size in SIZES} if rng.random() < careless else request
        if not world.objection(uuid, judged, host := rng.choice(list(world.hosts))):
            world.entries[uuid] = {"uuid": uuid, "request": request, "movable": rng.random() > 0.05}
            world.places[uuid] = [host]
    for report in world.hosts.values():
        if rng.random() < 0.05:
            report |= rng.choice([{"enabled": False}, {"outage": "down"}, {"outage": "stale"}])
    return world, groups
