"""Small builders of messages, and a scheduler to send them to with no broker between."""

import functools
import itertools
import json
import random
import tempfile
from pathlib import Path

from scheduler_worker import conf as options
from scheduler_worker.bus.wire.fanouts import read_aggregate
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.guard import applicable
from scheduler_worker.engine.ranking import Ranking
from scheduler_worker.model.clock import Clock as WorkerClock
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.service import configuration
from scheduler_worker.service.holds.upkeep import HoldUpkeep
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.monitoring.journal import Journal
from scheduler_worker.service.nova.setup import placement_claims
from scheduler_worker.service.observers import Observers
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.service.select import Selector
from scheduler_worker.state.draft import Draft
from scheduler_worker.storage.ledger import Ledger
from tests.support.processes import write_config

_serial = itertools.count(1)


def new_uuids(count):
    return [f"00000000-0000-4000-8000-{next(_serial):012x}" for _ in range(count)]


def report(host, **fields):
    """An empty host with 16 vCPUs, 16 GB of RAM and 1,000 GB of disk."""
    return {
        "host": host,
        "vcpus": 16,
        "memory_mb": 16384,
        "local_gb": 1000,
        "instances": [],
        **fields,
    }


def spec(
    vcpus=1,
    memory_mb=1024,
    root_gb=10,
    extra_specs=None,
    flavor=None,
    image=None,
    image_id=None,
    **fields,
):
    """A RequestSpec in plain dicts. `image` is its properties."""
    sizes = {"vcpus": vcpus, "memory_mb": memory_mb, "root_gb": root_gb}
    return {
        "flavor": {"id": 1, **sizes, "extra_specs": extra_specs or {}, **(flavor or {})},
        "image": {"id": image_id, "properties": image or {}},
        "project_id": "project",
        **fields,
    }


def group(policy, uuid="group", **fields):
    return {"uuid": uuid, "policy": policy, **fields}


def load_conf(sections=None, *checks):
    """Options as read from a config file with these sections."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "test.conf")
        write_config(path, sections or {})
        return options.load(["--config-file", str(path)], *checks)


def seeded_configuration(conf):
    """Its engines break ties in the same way in each run."""
    engines = (configuration.whole_engine(conf, random.Random(0)) for _ in range(2))
    return configuration.Configuration(*engines, configuration.cache_settings(conf))


class Clock:
    def __init__(self, now=1_800_000_000.0):
        self.now = now
        self._steps = 0

    def __call__(self):
        return self.now

    def step(self, seconds):
        """Set it wrong, with no time passing."""
        self.now += seconds
        self._steps += seconds

    def steady(self):
        return self.now - self._steps


class Service:
    """What a worker puts around its scheduler, with no history and no notifications."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.inspector = Inspector(scheduler)
        self.upkeep = HoldUpkeep(scheduler, self.inspector)

    @classmethod
    def of(cls, scheduler):
        """A scheduler must have only one."""
        return vars(scheduler).get("service") or vars(scheduler).setdefault(
            "service", cls(scheduler)
        )

    def selector(self, placement=None):
        observers = Observers(Journal(self.scheduler, self.inspector))
        return Selector(self.scheduler, self.upkeep, observers, placement)

    def keep_up(self):
        self.scheduler.sync()
        self.upkeep.do_round()
        self.scheduler.reserve.do_round()


class Cloud:
    """A real scheduler on a clock that stands still.

    Keyword arguments are options of `[filter_scheduler]`; `config` holds any other sections.
    """

    def __init__(self, *reports, config=None, ledger_url="sqlite://", clock=None, **filter_options):
        sections = dict(config or {})
        sections["filter_scheduler"] = sections.get("filter_scheduler", {}) | filter_options
        self.conf = load_conf(sections)
        self.clock = clock or Clock()
        self.reader = configuration.request_reader(self.conf)
        ledger = Ledger(ledger_url)
        ledger.migrate()
        self.scheduler = Scheduler(
            seeded_configuration(self.conf),
            ledger,
            lambda asker, asked_at: self.on_asking_bridges(asker, asked_at),
            clock=WorkerClock(lambda: self.clock(), lambda: self.clock.steady()),
        )
        self._cache = self.scheduler.owner.run(lambda cache, now: cache)
        self.report(*reports)

    def on_asking_bridges(self, asker, asked_at):
        """No bridge answers, unless a test puts one here."""

    @functools.cached_property
    def selector(self):
        """The whole path of a call, with no history and no notifications."""
        return Service.of(self.scheduler).selector(placement_claims(self.conf, self.scheduler))

    @property
    def cache(self):
        """A test may touch it whenever the owner has nothing to do."""
        self.scheduler.owner.wait_for_earlier_work()
        return self._cache

    def report(self, *reports):
        read = [read_report(json.loads(json.dumps(each)), None) for each in reports]
        self.scheduler.owner.run(
            lambda cache, now: [cache.apply_report(each, now) for each in read]
        )

    def aggregate(self, name, hosts, **metadata):
        value = {"name": name, "uuid": name, "hosts": list(hosts), "metadata": metadata}
        self.scheduler.owner.run(
            lambda cache, now: cache.aggregates.update(read_aggregate(value), now)
        )

    def wait(self, seconds):
        self.clock.now += seconds
        Service.of(self.scheduler).keep_up()

    def node(self, name):
        (node,) = self.cache.fleet.named(name)
        return node

    def request(self, count=1, uuids=None, alternates=False, **fields):
        """Other keyword arguments are those of `spec`."""
        return self.reader.read(spec(**fields), uuids or new_uuids(count), alternates)

    def decide(self, *args, **fields):
        request = self.request(*args, **fields)
        return (self.selector if request.hint("hold") else self.scheduler).select(request)

    def select(self, *args, **fields):
        """Claims, and returns the node name of each instance."""
        return [first.node for first, *_ in self.decide(*args, **fields).selections]

    def refusal(self, *args, **fields):
        try:
            placed = self.select(*args, **fields)
        except NoValidHost as error:
            return error.reason
        raise AssertionError(f"placed on {placed}")

    def passing(self, **fields):
        """The names of the nodes that pass every step, sorted. Claims nothing."""
        return sorted(self.weights(**fields))

    def weights(self, **fields):
        """The score of each node that passes. Claims nothing."""
        request, driver = self.request(**fields), self.scheduler.engine.driver
        with Booking(Draft(self.cache, self.clock()), request) as attempt:
            search = attempt.search()
            chain = driver.chain(request)
            chain.narrow(search)
            chain.shortlist(search)
            ranking = Ranking.of(applicable(driver.weighers, request), search)
        names = [self.cache.fleet.nodes[row].nodename for row in ranking.rows]
        return dict(zip(names, ranking.scores.tolist(), strict=True))

    def why_not(self, name, **fields):
        """The first step that refuses the node, and its reason."""
        request, driver, node = (
            self.request(**fields),
            self.scheduler.engine.driver,
            self.node(name),
        )
        with Booking(Draft(self.cache, self.clock()), request) as attempt:
            search = attempt.search()
            for step in driver.chain(request).steps:
                mask = step.mask(search)
                if not mask[node.row]:
                    return f"{step.name}: {step.why_not(node, search)}"
                search.candidates = search.candidates & mask
        raise AssertionError(f"{name} passes")


def instance(uuid, memory_mb=1024, vcpus=1, entry=None, **request):
    """An entry of a report's `instances`. `entry` has its fields other than the request."""
    return {"uuid": uuid, "request": {"vcpus": vcpus, "memory_mb": memory_mb, **request}} | (
        entry or {}
    )


def running(host, *instances, **fields):
    """A report whose used figures are those of these instances."""
    requests = [each["request"] for each in instances if isinstance(each, dict)]
    sizes = {"vcpus": "vcpus_used", "memory_mb": "memory_mb_used", "root_gb": "local_gb_used"}
    used = {name: sum(each.get(size, 0) for each in requests) for size, name in sizes.items()}
    return report(host, instances=list(instances), **used | fields)
