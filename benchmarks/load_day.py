"""A day of CPU traces on a made-up fleet, which a balancer is given every five minutes.

LOAD_DATA names `GCD_VMs.tar.gz`, which has CPU use from Google's cluster trace of 2011 (CC BY 4.0),
as prepared by github.com/HiPro-IT. Without it, the traces are made up.
"""

import collections
import dataclasses
import functools
import os
import random
import tarfile
from typing import NamedTuple

import numpy as np

from benchmarks.workload import some_uuid

SAMPLES, SAMPLE_SECONDS = 288, 300
CORES, RATIO, HOST_MB, MB_PER_VCPU = 32, 4, 262144, 2048
SIZES = 2, 2, 4, 4, 8
HOT = 0.8


@functools.cache
def traces():
    """The share of its vCPUs that each trace keeps busy, at each sample."""
    if not (path := os.environ.get("LOAD_DATA")):
        return _made_up_traces()
    with tarfile.open(path) as tar:
        files = (tar.extractfile(member) for member in tar if member.isfile())
        return np.array([np.loadtxt(file, usecols=0) for file in files]) / 100


def _made_up_traces(count=1600):
    """Each has a level of its own, a daily wave, and bursts that fade within an hour or so."""
    rng = np.random.default_rng(0)
    bursts = np.zeros((count, SAMPLES))
    for sample in range(1, SAMPLES):
        bursts[:, sample] = 0.9 * bursts[:, sample - 1] + rng.normal(0, 0.1, count)
    phases = rng.normal(0, 1, (count, 1)) + np.linspace(0, 2 * np.pi, SAMPLES)
    levels = rng.lognormal(-1.7, 0.55, (count, 1))
    return np.clip(levels * (1 + 0.15 * np.sin(phases)) * np.exp(bursts), 0.05, 0.9)


@dataclasses.dataclass(eq=False)
class Server:
    uuid: str
    vcpus: int
    # These are its busy CPUs at each sample.
    cpus: np.ndarray
    host: int = -1
    # A group is a pair of an id and a policy.
    group: tuple[str, str] | None = None


class Outcome(NamedTuple):
    # These are the busy CPUs above the line, summed over hosts and samples.
    overload: float
    moves: int
    # So many of the moves break the policy of a server group.
    refused: int


class Day:
    """The servers are spread by vCPUs, as Nova's weighers would, until the day has `mean_load`."""

    def __init__(self, hosts, mean_load, seed):
        self.rng, self.hosts = random.Random(seed), hosts
        self.on = [[] for _ in range(hosts)]
        self._groups = collections.defaultdict(list)
        given, total = np.zeros(hosts), 0
        while total < mean_load * CORES * hosts:
            server = self.new_server()
            self.put(server, int(given.argmin()))
            given[server.host] += server.vcpus
            total += server.cpus.mean()
        self._form_groups(random.Random(seed))

    @property
    def servers(self):
        return [server for servers in self.on for server in servers]

    def new_server(self):
        vcpus, trace = self.rng.choice(SIZES), self.rng.randrange(len(traces()))
        return Server(some_uuid(self.rng), vcpus, vcpus * traces()[trace])

    def put(self, server, host):
        """Moves the server to the host or, with -1, deletes it."""
        if server.host >= 0:
            self.on[server.host].remove(server)
        if host >= 0:
            self.on[host].append(server)
        server.host = host

    def busy(self, sample):
        return np.array([sum(server.cpus[sample] for server in each) for each in self.on])

    def replay(self, balance, before_sample=lambda sample: None):
        """`balance(sample)` returns moves. It acts after the sample's overload has been counted."""
        overload = moves = refused = 0
        for sample in range(SAMPLES):
            before_sample(sample)
            overload += np.maximum(self.busy(sample) - HOT * CORES, 0).sum()
            for server, target in balance(sample):
                moves += 1
                refused += self._breaks_its_group(server, target)
                self.put(server, target)
                assert sum(each.vcpus for each in self.on[target]) <= RATIO * CORES
        return Outcome(float(overload), moves, refused)

    def _form_groups(self, rng):
        """A fifth of the servers are in groups of three, and one group in four keeps together."""
        for number in range(len(self.servers) // 15):
            policy = "anti-affinity" if number % 4 else "affinity"
            hosts = rng.sample(self.on, 3) if number % 4 else [rng.choice(self.on)] * 3
            for servers in hosts:
                if free := [server for server in servers if not server.group]:
                    member = rng.choice(free)
                    member.group = f"group-{number}", policy
                    self._groups[member.group].append(member)

    def _breaks_its_group(self, server, target):
        if not server.group:
            return False
        is_beside_one = any(each.host == target for each in self._groups[server.group])
        return is_beside_one != (server.group[1] == "affinity")
