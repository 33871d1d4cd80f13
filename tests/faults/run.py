"""Three workers and sixteen callers, the faults that strike them, and the final count."""

import contextlib
import dataclasses
import random
import signal
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from scheduler_worker.client import Client, Group, Publisher
from scheduler_worker.ledger import Ledger
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from tests.faults.fleet import Fleet, Placed, violations
from tests.support.builders import load_conf
from tests.support.processes import Daemon
from tests.support.waiting import wait_until

WORKERS, CALLERS = 3, 16
LEDGER_TIMEOUT = 2
GROUPS = [
    *[None] * 4,
    Group("apart", "anti-affinity"),
    Group("racks", "anti-affinity", scope="rack"),
    Group("together", "affinity"),
]
PLACED_BETWEEN_FAULTS = 40
# Callers that never rested would starve the servers that are starting again.
LONGEST_PAUSE = 0.2


@dataclasses.dataclass
class Outcome:
    faults: Counter
    answers: Counter
    violations: list
    # Gigabytes left when every caller had been refused the smallest instance.
    unfilled: int

    @property
    def is_clean(self):
        return not self.violations and self.unfilled == 0

    def __str__(self):
        lines = [f"faults: {dict(self.faults)}", f"answers: {dict(self.answers)}"]
        lines += [*self.violations, f"{len(self.violations)} violations"]
        return "\n".join([*lines, f"{self.unfilled} GB left unfilled"])


class FaultRun:
    def __init__(self, broker, database, directory, *, quorum=False, seed=0):
        self.broker, self.database, self.directory, self.seed = broker, database, directory, seed
        self.random = random.Random(seed)
        self.config = {
            "DEFAULT": {"transport_url": broker.url},
            "host_cache": {"warmup_time": 10},
            "ledger": {
                "connection": database.create_database(),
                "timeout": LEDGER_TIMEOUT,
                "claim_ttl": 3600,
            },
            "oslo_messaging_rabbit": {
                "rabbit_quorum_queue": quorum,
                "rabbit_transient_quorum_queue": quorum,
                "rabbit_interval_max": 1,
            },
        }
        self.faults, self.answers = Counter(), Counter()
        self.calm = threading.Event()

    def run(self, seconds):
        """Strike with every fault in turn, for at least one round."""
        with contextlib.closing(Ledger(self.config["ledger"]["connection"])) as ledger:
            ledger.migrate()
        with contextlib.ExitStack() as stack:
            self.start(stack)
            callers = stack.enter_context(ThreadPoolExecutor(CALLERS))
            stack.callback(self.calm.set)
            churning = callers.map(self.churn, range(CALLERS))
            ends_at = time.monotonic() + seconds
            while not self.faults or time.monotonic() < ends_at:
                self.strike_in_turn()
            self.calm.set()
            list(churning)
            self.settle()
            list(callers.map(self.fill, range(CALLERS)))
        broken = list(violations(self.fleet.history))
        return Outcome(self.faults, self.answers, broken, self.fleet.free_gigabytes())

    def start(self, stack):
        self.client = stack.enter_context(Client(load_conf(self.config), timeout=5))
        publisher = stack.enter_context(Publisher(load_conf(self.config)))
        self.fleet = Fleet(publisher)
        publisher.on_resync(self.fleet.publish)
        self.workers = [
            Daemon("scheduler-worker", self.directory / f"worker-{n}", self.broker.url, self.config)
            for n in range(WORKERS)
        ]
        for worker in self.workers:
            stack.callback(worker.close)
            worker.start(wait=False)
        for worker in self.workers:
            worker.wait_ready()

    # The faults

    def strike_in_turn(self):
        for fault in self.kill_a_worker, self.freeze_a_worker, self.kill_database, self.kill_broker:
            self.wait_for_placements()
            fault()
            self.faults[fault.__name__] += 1
        self.wait_for_placements()

    def wait_for_placements(self):
        enough = self.answers["placed"] + PLACED_BETWEEN_FAULTS
        wait_until(lambda: self.answers["placed"] >= enough, "placements to go on")

    def kill_a_worker(self):
        worker = self.random.choice(self.workers)
        worker.kill()
        worker.start()

    def freeze_a_worker(self):
        """Perhaps in the middle of its turn, which the database must then end."""
        worker = self.random.choice(self.workers)
        worker.send_signal(signal.SIGSTOP)
        time.sleep(2 * LEDGER_TIMEOUT)
        worker.send_signal(signal.SIGCONT)

    def kill_database(self):
        self.database.kill()
        self.database.start()

    def kill_broker(self):
        self.broker.kill()
        self.broker.start()

    # The callers

    def churn(self, number):
        """Keep the fleet nearly full, while instances come and go."""
        choose, mine = random.Random(f"{self.seed}-{number}"), []
        while not self.calm.wait(choose.uniform(0, LONGEST_PAUSE)):
            count, gigabytes = choose.randint(1, 3), choose.randint(1, 3)
            placements = self.select(count, gigabytes, choose.choice(GROUPS))
            for placed in placements:
                if choose.random() < 0.8:
                    self.fleet.build(placed)
                    mine.append(placed)
                else:
                    self.give_up(placed)
            if mine and (not placements or len(mine) > 4):
                self.give_up(mine.pop(choose.randrange(len(mine))))
        for placed in mine[1:]:
            self.give_up(placed)

    def give_up(self, placed):
        self.fleet.remove(placed)
        self.persist(lambda: self.client.release(placed.uuid))

    def select(self, count, gigabytes, group=None):
        uuids = [str(uuid.uuid4()) for _ in range(count)]
        request = {"vcpus": 1, "memory_mb": 1024 * gigabytes, "group": group}
        try:
            chosen = self.persist(lambda: self.client.select(instance_uuids=uuids, **request))
        except NoValidHost:
            self.answers["no valid host"] += 1
            return []
        placements = [Placed(each.instance_uuid, each.host, gigabytes, group) for each in chosen]
        self.fleet.promise(placements)
        self.answers["placed"] += 1
        return placements

    def persist(self, call):
        """Send the same call until a worker answers it."""

        def attempt():
            try:
                return [call()]
            except SchedulerUnavailable:
                self.answers["unavailable or silent"] += 1
                time.sleep(LONGEST_PAUSE)

        return wait_until(attempt, "an answer", timeout=180)[0]

    # The final count

    def settle(self):
        """End the claims of calls that ran after their callers had given up on them."""

        def workers_agree():
            self.fleet.publish()
            if strays := [claim["instance_uuid"] for claim in self.client.list_claims()]:
                self.client.release(strays)
            asked = (self.client.capacity(vcpus=1, memory_mb=1024) for _ in range(2 * WORKERS))
            return all(answer["instances"] == self.fleet.free_gigabytes() for answer in asked)

        with contextlib.suppress(TimeoutError):  # the count will show it
            wait_until(workers_agree, ignore=SchedulerUnavailable)

    def fill(self, number):
        while self.select(1, 1):
            pass
