"""Three workers and sixteen callers, the faults that strike them, and the final count."""

import contextlib
import dataclasses
import functools
import random
import re
import signal
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from scheduler_worker.client import Client, Group, InvalidRequest, Publisher
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.storage.ledger import Ledger
from tests.faults.fleet import RACKS, Fleet, Placed, reserve_violations, violations
from tests.support.builders import load_conf
from tests.support.processes import Daemon
from tests.support.waiting import wait_until

WORKERS, CALLERS = 3, 16
LEDGER_TIMEOUT, CALL_TIMEOUT = 2, 5
# The promise needs each instance reported within a claim's life. While the broker runs, that
# takes a call, a slow build and a report, and a short claim leaves as long again for a busy
# machine. The broker's restart may take far longer.
SLOW_BUILD, REPORT_INTERVAL = 3, 1
SHORT_CLAIM_TTL, LONG_CLAIM_TTL = 20, 150
# It also needs no report to be under way for longer than this, be it in a paused worker's backlog.
STALE_AFTER = 60
# While hosts are switched off, workers forget a silent host after this long, in place of a day.
FORGET_AFTER, DAY = 10, 86_400
GROUPS = [
    *[None] * 4,
    Group("apart", "anti-affinity"),
    Group("racks", "anti-affinity", scope="rack"),
    Group("together", "affinity"),
]
# Two gigabytes each for three instances that are in different racks, and one each for three more.
STACK = {
    "members": [
        {"name": "db", "count": 3, "vcpus": 1, "memory_mb": 2048},
        {"name": "web", "count": 3, "vcpus": 1, "memory_mb": 1024},
    ],
    "rules": [{"members": ["db"], "policy": "anti-affinity", "scope": "rack"}],
}
PLACED_BETWEEN_FAULTS = 40
# The reserve is about one host in size. More than this, in gigabytes, counts as unfilled.
LARGEST_RESERVE = 12
# Callers that never rested would starve the servers that are starting again.
LONGEST_PAUSE = 0.2
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclasses.dataclass
class Outcome:
    faults: Counter
    answers: Counter
    violations: list
    # Gigabytes left when every caller had been refused the smallest instance.
    unfilled: int
    # What the workers logged about the instances that the violations name.
    clues: list

    @property
    def is_clean(self):
        return not self.violations and self.unfilled == 0

    def __str__(self):
        lines = [f"faults: {dict(self.faults)}", f"answers: {dict(self.answers)}"]
        lines += [*self.violations, *self.clues, f"{len(self.violations)} violations"]
        return "\n".join([*lines, f"{self.unfilled} GB left unfilled"])


class FaultRun:
    """With no `database` server, the workers share an SQLite file.

    With `reserve`, they keep room for one host to fail, and at the end one does.
    """

    def __init__(self, broker, database, directory, *, quorum=False, seed=0, reserve=False):
        self.reserve = reserve
        self.broker, self.database, self.directory, self.seed = broker, database, directory, seed
        self.random = random.Random(seed)
        url = database.create_database() if database else f"sqlite:///{directory}/ledger.sqlite"
        self.config = {
            "DEFAULT": {"transport_url": broker.url},
            "host_cache": {"warmup_time": 10, "stale_after": STALE_AFTER},
            "ledger": {
                "connection": url,
                "timeout": LEDGER_TIMEOUT,
                "claim_ttl": LONG_CLAIM_TTL,
            },
            "failover": {"scope": "host"} if reserve else {},
            "oslo_messaging_rabbit": {
                "rabbit_quorum_queue": quorum,
                "rabbit_transient_quorum_queue": quorum,
                "rabbit_interval_max": 1,
            },
        }
        self.faults, self.answers = Counter(), Counter()
        # What workers had forgotten of hosts that came back.
        self.losses = []
        self.calm = threading.Event()
        self.build_seconds = 0
        # Callers leave their instances on these hosts running.
        self.kept_hosts = ()
        # Between its look at the hold and its call, no host is disabled under the owner.
        self.owners_turn = threading.Lock()

    def run(self, seconds):
        """Strike with every fault in turn, for at least one round."""
        with contextlib.closing(Ledger(self.config["ledger"]["connection"])) as ledger:
            ledger.migrate()
        with contextlib.ExitStack() as stack:
            self.start(stack)
            callers = stack.enter_context(ThreadPoolExecutor(CALLERS + 2))
            stack.callback(self.calm.set)
            reporting = callers.submit(self.report_regularly)
            wait_until(self.create_hold, "the hold", ignore=(NoValidHost, SchedulerUnavailable))
            holding = callers.submit(self.use_hold)
            churning = callers.map(self.churn, range(CALLERS))
            ends_at = time.monotonic() + seconds
            while not self.faults or time.monotonic() < ends_at:
                self.strike_in_turn()
            self.calm.set()
            list(churning)
            reporting.result()
            refused_slots = holding.result()
            self.end_hold()
            self.settle()
            list(callers.map(self.fill, range(CALLERS)))
            unfilled = self.fleet.free_gigabytes()
            if self.reserve:
                unfilled = max(unfilled - LARGEST_RESERVE, 0)
                self.losses += [*reserve_violations(self.fleet.history), *self.lose_a_host(callers)]
        broken = [*violations(self.fleet.history), *refused_slots, *self.losses]
        clues = self.log_lines_about(broken)
        return Outcome(self.faults, self.answers, broken, unfilled, clues)

    def log_lines_about(self, broken):
        """A violation is rare, so its message must be enough to tell its cause."""
        named = set(UUID.findall(" ".join(broken)))
        lines = (line for worker in self.workers for line in worker.log.splitlines())
        return sorted(line for line in lines if named.intersection(UUID.findall(line)))

    def start(self, stack):
        self.client = stack.enter_context(Client(load_conf(self.config), timeout=CALL_TIMEOUT))
        publisher = stack.enter_context(Publisher(load_conf(self.config)))
        self.fleet = Fleet(publisher, describes_instances=self.reserve)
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
        # No worker restarts meanwhile: a new one would believe the reports that the others drop.
        with self.short_claims(), self.stepped_clocks():
            self.strike(self.freeze_a_worker, self.pause_a_worker)
            if self.database:
                self.strike(self.kill_database)
        self.strike(self.kill_a_worker, self.kill_broker, self.disable_a_host)
        with self.short_claims():
            self.strike(self.switch_hosts_off_for_days)
        self.wait_for_placements()

    def strike(self, *faults):
        for fault in faults:
            self.wait_for_placements()
            fault()
            self.faults[fault.__name__] += 1

    def wait_for_placements(self):
        enough = self.answers["placed"] + PLACED_BETWEEN_FAULTS
        wait_until(lambda: self.answers["placed"] >= enough, "placements to go on")

    def kill_a_worker(self):
        worker = self.random.choice(self.workers)
        worker.kill()
        worker.start()

    def freeze_a_worker(self):
        """Perhaps in a transaction, which a server must then end. SQLite blocks the others."""
        self.suspend_a_worker(2 * LEDGER_TIMEOUT)

    def pause_a_worker(self):
        """Its calls run after others have answered their retries, and before those are built."""
        self.build_seconds = SLOW_BUILD
        self.suspend_a_worker(CALL_TIMEOUT + SLOW_BUILD / 2)
        self.build_seconds = 0

    def suspend_a_worker(self, seconds):
        worker = self.random.choice(self.workers)
        worker.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        worker.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def short_claims(self):
        def is_in_force():
            lives = (each["expires_at"] - each["created_at"] for each in self.client.list_claims())
            return SHORT_CLAIM_TTL in map(round, lives)

        self.set_claim_ttl(SHORT_CLAIM_TTL)
        wait_until(is_in_force, "a short claim", ignore=SchedulerUnavailable)
        yield
        self.set_claim_ttl(LONG_CLAIM_TTL)

    def set_claim_ttl(self, seconds):
        for worker in self.workers:
            worker.reload({"ledger": {"claim_ttl": seconds}})

    @contextlib.contextmanager
    def stepped_clocks(self):
        """Some hosts' reports look old for longer than a claim lasts, while its instance runs."""
        hosts = self.random.sample(sorted(RACKS), len(RACKS) // 3)
        forwards, backwards = (60 * self.random.randint(2, 10) for _ in range(2))
        self.fleet.step_clocks(hosts, forwards)
        self.wait_for_placements()
        self.kept_hosts = hosts
        self.fleet.step_clocks(hosts, -backwards)
        expired_at = time.monotonic() + SHORT_CLAIM_TTL + SLOW_BUILD
        yield
        time.sleep(max(0, expired_at - time.monotonic()))
        self.wait_for_placements()
        self.kept_hosts = ()
        # The first stays behind, so that workers believe it again only once it is stale.
        self.fleet.step_clocks(hosts[1:], backwards)
        self.faults["step_clocks"] += 1

    def kill_database(self):
        self.database.kill()
        self.database.start()

    def kill_broker(self):
        self.broker.kill()
        self.broker.start()

    def disable_a_host(self):
        """The host has a free slot if any does, and workers believe its reports."""
        self.fleet.catch_clocks_up()
        with self.owners_turn:
            host = next((slot["host"] for slot in self.free_slots()), "host-0")
            self.fleet.disabled = {host}
            self.wait_for_state({host}, "disabled")
        self.wait_for_placements()
        with self.owners_turn:
            self.fleet.disabled = set()
            self.wait_for_state({host}, "up")

    def switch_hosts_off_for_days(self):
        """They are silent until every worker has forgotten them, and return as they were."""
        # Its members take no memory, so that only the group's rule can keep them off a host.
        group = Group(f"sleepers-{uuid.uuid4()}", "anti-affinity")
        (sleeper,) = wait_until(lambda: self.select(1, 0, group), "a member of the group")
        self.fleet.build(sleeper)
        held = wait_until(self.taken_slots, "a taken slot")
        self.kept_hosts = hosts = {sleeper.host, *list(held.values())[:2]}

        with self.hosts_forgotten(hosts):
            # By then the claim of every instance on them is past its end.
            time.sleep(SHORT_CLAIM_TTL)
            self.wait_for_placements()

        lost = (held.keys() & self.fleet.running_on(hosts)) - self.taken_slots().keys()
        self.losses += [f"{each} lost its slot while its host was off" for each in lost]
        # If this is placed, the audit finds two members on one host.
        intruders = self.select(1, 0, group, ignore_hosts=sorted(RACKS.keys() - {sleeper.host}))
        self.give_up(sleeper, *intruders)
        self.wait_for_placements()
        self.kept_hosts = ()

    @contextlib.contextmanager
    def hosts_forgotten(self, hosts):
        def has_no_open_claims():
            return not any(claim["host"] in hosts for claim in self.client.list_claims())

        # They are disabled first, as nothing is promised for a build that is never reported.
        with self.owners_turn:
            self.fleet.disabled = hosts
            self.wait_for_state(hosts, "disabled")
        wait_until(
            has_no_open_claims,
            "the last builds",
            timeout=2 * LONG_CLAIM_TTL,
            ignore=SchedulerUnavailable,
        )
        self.fleet.powered_off = hosts
        self.set_silence_limits(FORGET_AFTER, FORGET_AFTER)
        self.wait_for_state(hosts, "unknown")
        self.set_silence_limits(STALE_AFTER, DAY)
        yield
        with self.owners_turn:
            self.fleet.powered_off, self.fleet.disabled = set(), set()
            self.wait_for_state(hosts, "up")

    def set_silence_limits(self, stale_after, forget_after):
        for worker in self.workers:
            worker.reload(
                {"host_cache": {"stale_after": stale_after, "forget_after": forget_after}}
            )

    def wait_for_state(self, hosts, state):
        all_agree = functools.partial(self.all_see, hosts, state)
        wait_until(all_agree, f"{hosts} to be {state}", ignore=SchedulerUnavailable)

    def all_see(self, hosts, state):
        """Workers take calls in turn, so asking twice for each of them reaches them all."""
        for _ in range(2 * WORKERS):
            states = {node["host"]: node["state"] for node in self.client.list_hosts()}
            if any(states.get(host, "unknown") != state for host in hosts):
                return False
        return True

    # The owner of a hold

    def create_hold(self):
        with contextlib.suppress(InvalidRequest):  # a call whose answer was lost has made it
            self.client.create_hold("stack", stack=STACK, project_id="owner")
        return True

    def end_hold(self):
        with contextlib.suppress(InvalidRequest):
            self.persist(lambda: self.client.delete_hold("stack"))

    def free_slots(self):
        slots = self.persist(lambda: self.client.show_hold("stack"))["slots"]
        return [slot for slot in slots if slot["state"] == "free"]

    def taken_slots(self):
        """The host of each instance that has a slot."""
        slots = self.persist(lambda: self.client.show_hold("stack"))["slots"]
        return {slot["instance"]: slot["host"] for slot in slots if slot["state"] == "taken"}

    def use_hold(self):
        """Take slots and give them up. Returns the refusals of slots that showed as free."""
        choose, mine, refused = random.Random(self.seed), [], []
        while not self.calm.wait(choose.uniform(0, LONGEST_PAUSE)):
            with self.owners_turn:
                if free := self.free_slots():
                    slot = choose.choice(free)
                    mine += (placements := self.take(slot["member"]))
                    # A call that ran late may have taken it for an instance that has gone since.
                    if not placements and slot in self.free_slots():
                        refused.append(f"{slot} was refused to its owner")
                    for placed in placements:
                        self.fleet.build(placed, self.build_seconds)
            may_go = [placed for placed in mine if placed.host not in self.kept_hosts]
            if may_go and len(free) < 3:
                mine.remove(leaving := choose.choice(may_go))
                self.give_up(leaving)
        return refused

    def take(self, member):
        hints, is_db = {"hold": "stack", "member": member}, member == "db"
        # Only the audit is told of the rule.
        audited = Group("db", "anti-affinity", scope="rack") if is_db else None
        placements = self.select(1, 1 + is_db, audited, project_id="owner", hints=hints, group=None)
        self.answers["slots taken"] += len(placements)
        return placements

    # The hosts and the callers

    def report_regularly(self):
        while not self.calm.wait(REPORT_INTERVAL):
            self.fleet.publish()

    def churn(self, number):
        """Keep the fleet nearly full, while instances come and go."""
        choose, mine = random.Random(f"{self.seed}-{number}"), []
        while not self.calm.wait(choose.uniform(0, LONGEST_PAUSE)):
            count, gigabytes = choose.randint(1, 3), choose.randint(1, 3)
            placements = self.select(count, gigabytes, choose.choice(GROUPS))
            wanted = [placed for placed in placements if choose.random() < 0.8]
            self.act_on(placements, wanted)
            mine += wanted
            may_go = [placed for placed in mine if placed.host not in self.kept_hosts]
            if may_go and (not placements or len(mine) > 4):
                mine.remove(leaving := choose.choice(may_go))
                self.give_up(leaving)
        self.give_up(*mine[1:])

    def act_on(self, placements, wanted):
        """Build the wanted instances of a reply, and give up the others.

        During an outage a release may wait for longer than a claim lasts. So the releases come
        last, or the claim of an instance that has yet to be built would run out.
        """
        for placed in wanted:
            self.fleet.build(placed, self.build_seconds)
        self.give_up(*(placed for placed in placements if placed not in wanted))

    def give_up(self, *placements):
        """The audit must count none of them while a release waits, as their claims may run out."""
        for placed in placements:
            self.fleet.remove(placed)
        if uuids := [placed.uuid for placed in placements]:
            self.persist(lambda: self.client.release(uuids))

    def select(self, count, gigabytes, group=None, /, **more):
        uuids = [str(uuid.uuid4()) for _ in range(count)]
        size = {"vcpus": 1, "memory_mb": 1024 * gigabytes}
        request = size | {"instance_uuids": uuids, "group": group} | more
        try:
            chosen = self.persist(lambda: self.client.select(**request))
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
            counts = (answer.get("without_reserve", answer["instances"]) for answer in asked)
            return all(count == self.fleet.free_gigabytes() for count in counts)

        self.fleet.catch_clocks_up()
        with contextlib.suppress(TimeoutError):  # the count will show it
            # After a step of its host's clock, a deleted instance's claim may have to run out.
            longest = max(LONG_CLAIM_TTL, 2 * STALE_AFTER) + 30
            wait_until(workers_agree, timeout=longest, ignore=SchedulerUnavailable)

    def fill(self, number):
        while placements := self.select(1, 1):
            if self.reserve:
                self.fleet.build(*placements)

    def lose_a_host(self, callers):
        """A worker restarts, and the fullest host fails. Returns what was not evacuated."""
        self.kill_a_worker()
        # A hard affinity group is not protected.
        protected = [
            x for x in self.fleet.promised() if not (x.group and x.group.policy == "affinity")
        ]
        lost = max(RACKS, key=lambda host: sum(x.gigabytes for x in protected if x.host == host))
        self.fleet.disabled = {lost}
        wait_until(
            lambda: self.fleet.publish() or self.all_see({lost}, "disabled"),
            ignore=SchedulerUnavailable,
        )

        def evacuate(placed):
            self.fleet.history.append((-1, placed))
            move = {"instance_uuids": [placed.uuid], "ignore_hosts": [lost]}
            is_placed = self.select(1, placed.gigabytes, placed.group, **move)
            self.answers["evacuated"] += bool(is_placed)
            return not is_placed and f"{placed} could not be evacuated"

        return list(filter(None, callers.map(evacuate, (x for x in protected if x.host == lost))))
