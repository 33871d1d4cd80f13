"""The cases of `every_command`: at least one for each command and each call of the client."""

import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import untuned_fleet, workload
from benchmarks.scene import PLACED, PLAIN_HOLD, REFUSED, RUN, SMALL, STACK, STACK_HOLD, TOO_LARGE
from scheduler_worker.client import Client, Group, Publisher
from scheduler_worker.cmd.manage import COMMANDS
from tests.support.waiting import wait_until

HOST, DOWN = map(workload.host_name, (untuned_fleet.ORDINARY, untuned_fleet.DOWN))
# A case that makes a hold, an aggregate, a run or a host gives it this name, and removes it again.
TRIAL = "trial"


def _nothing(scene):
    pass


class Command(NamedTuple):
    """A run of `scheduler-manage`. Only the run is measured, and not `before` or `after`."""

    subject: str
    # `{instances}` stands for the scene's. A file's name is that of one in the scene's folder.
    arguments: str = ""
    # The run has failed unless its output matches this pattern.
    prints: str = ""
    variant: str = ""
    # An exit status of 1 may be an answer, such as that a goal cannot be reached in full.
    may_say_no: bool = False
    before: Callable = _nothing
    after: Callable = _nothing


class Call(NamedTuple):
    """A call of the Python client. It has failed if `act` raises, or returns something false."""

    subject: str
    act: Callable
    variant: str = ""
    before: Callable = _nothing
    after: Callable = _nothing


def name_of(case):
    return f"{case.subject}, {case.variant}" if case.variant else case.subject


def subjects():
    """Returns every command, and every public method of the client."""
    methods = [
        f"{kind.__name__}.{name}"
        for kind in (Client, Publisher)
        for name in dir(kind)
        if not name.startswith("_")
    ]
    return [*COMMANDS, *methods]


def _new_instances(count):
    def before(scene):
        scene.instances = [str(uuid.uuid4()) for _ in range(count)]

    return before


def _claim(scene):
    _new_instances(10)(scene)
    scene.client.select(instance_uuids=scene.instances, **SMALL)


def _release(scene):
    scene.client.release(scene.instances)


def _hold(scene):
    return scene.client.create_hold(TRIAL, count=20, **SMALL)


def _delete_hold(scene):
    scene.client.delete_hold(TRIAL)
    return True


def _once_applied(condition):
    """A cast has no answer, so its case lasts until the worker shows the effect."""
    while not condition():
        time.sleep(0.02)
    return True


def _shown(scene, host=HOST):
    return scene.client.show_host(host)[0]


def _is_in_aggregate(scene):
    return TRIAL in str(_shown(scene)["aggregates"])


def _set_aggregate(scene):
    scene.client.set_aggregate(TRIAL, hosts=[HOST], metadata={"ssd": "true"})
    return _once_applied(lambda: _is_in_aggregate(scene))


def _delete_aggregate(scene):
    scene.client.delete_aggregate(TRIAL)
    return _once_applied(lambda: not _is_in_aggregate(scene))


def _sync_aggregates(scene):
    scene.publisher.sync_aggregates(
        [*workload.racks(scene.hosts), {"name": TRIAL, "hosts": [HOST]}]
    )
    return _once_applied(lambda: _is_in_aggregate(scene))


def _add_host(scene):
    scene.publisher.publish({"host": TRIAL, "vcpus": 1, "memory_mb": 1})
    wait_until(lambda: scene.client.status()["hosts"] > scene.hosts)


def _remove_host(scene):
    scene.publisher.remove_nodes([(TRIAL, TRIAL)])
    return _once_applied(lambda: scene.client.status()["hosts"] == scene.hosts)


def _make_reports(scene):
    """Each host has replaced an instance. The last has a metric by which to know its report."""
    serial = time.monotonic_ns() % 10**6
    scene.entries = [
        untuned_fleet.report(index, serial) | {"timestamp": None} for index in range(scene.hosts)
    ]
    scene.entries[-1]["metrics"] = {"serial": serial}


def _publish(scene):
    last = scene.entries[-1]
    scene.publisher.publish(scene.entries)
    return _once_applied(
        lambda: _shown(scene, last["host"])["report"].get("metrics") == last["metrics"]
    )


def _make_first_reports(scene):
    scene.publisher = scene.enter_context(Publisher(scene.url))
    _make_reports(scene)


def _make_later_reports(scene):
    """A publisher that listens sends only what has changed, as the bridge and the agent do."""
    if not scene.entries:
        scene.publisher.on_resync(lambda: None, name=TRIAL)
    _make_reports(scene)
    _publish(scene)
    _make_reports(scene)


def _make_loads(scene):
    """The last host's load differs from what the worker has, so that its arrival shows."""
    reports = map(untuned_fleet.report, range(scene.hosts))
    scene.entries = scene.entries or [{"host": x["host"], "load": x["load"]} for x in reports]
    last = scene.entries[-1]
    last["load"]["cpu"] = 1 + _shown(scene, last["host"])["measured"]["cpu"] % 7


def _publish_load(scene):
    last = scene.entries[-1]
    scene.publisher.publish_load(scene.entries)
    return _once_applied(
        lambda: _shown(scene, last["host"])["measured"]["cpu"] == last["load"]["cpu"]
    )


def _select_many(scene):
    requests = [SMALL | {"instance_uuids": [each]} for each in scene.instances]
    return all("selections" in each for each in scene.client.select_many(requests))


def _select_apart(scene):
    apart = Group(scene.instances[0], "anti-affinity")
    return scene.client.select(instance_uuids=scene.instances, group=apart, **SMALL)


def _plan(goal, arguments=""):
    return Command(f"plan {goal}", arguments, r"(\d+|No) moves?", may_say_no=True)


_SMALL = "--vcpus 2 --ram 4096 --disk 20"
_PINNED = "--vcpus 4 --ram 8192 --property hw:cpu_policy=dedicated --property hw:mem_page_size=2MB"
_MORE_HOSTS = f"--add-hosts 20 --like {HOST}"

# The history is read first, before other cases add to it. Reports, which alter the fleet, are last.
CASES = [
    Command("history list", prints=PLACED),
    Command("history export", prints="memory_mb"),
    Command("why", PLACED, "cn-"),
    Command("status", prints="first"),
    Command("config check"),
    Command("db sync"),
    Command("demo", "--html demo.html", "demo.html"),
    Command("host list", prints=HOST),
    Command("host list", "-f json", HOST, "as JSON"),
    Command("host list", "--where rack=r1", HOST, "one rack"),
    Command("host list", "--fleet fleet.json", HOST, "from a file"),
    Command("host show", HOST, HOST),
    Command("host export", prints=HOST),
    Command("aggregate list", prints="rack-1"),
    Command("aggregate set", f"{TRIAL} --host {HOST}", after=_delete_aggregate),
    Command("aggregate delete", TRIAL, before=_set_aggregate),
    Command("group list", prints=untuned_fleet.GROUP, may_say_no=True),
    Command("group show", untuned_fleet.GROUP, HOST),
    Command("claim list", prints=PLACED),
    Command("claim release", "{instances}", before=_claim),
    Command(
        "instance forget", "{instances}", before=_claim, after=_release, may_say_no=True, prints="."
    ),
    Command(
        "select",
        f"{_SMALL} --instance {{instances}}",
        "cn-",
        before=_new_instances(1),
        after=_release,
    ),
    Command("explain", _SMALL, "cn-"),
    Command("explain", f"--refused {REFUSED}", "RAM", "a refusal"),
    Command("capacity", _SMALL, "zone-1"),
    Command("capacity", _PINNED, "zone-1", "pinned"),
    Command("capacity", "--flavors flavors.json", "m1.large", "12 flavors"),
    Command("capacity", f"--flavors flavors.json {_MORE_HOSTS}", "m1.large", "what if"),
    Command("hold create", f"{TRIAL} --count 20 {_SMALL}", TRIAL, after=_delete_hold),
    Command("hold create", f"{TRIAL} --stack stack.json", TRIAL, "a stack", after=_delete_hold),
    Command("hold set", f"{TRIAL} --count 40", TRIAL, before=_hold, after=_delete_hold),
    Command("hold list", prints=PLAIN_HOLD),
    Command("hold show", STACK_HOLD, "cn-"),
    Command("hold delete", TRIAL, before=_hold),
    Command("maintenance list", prints=RUN),
    Command("maintenance show", RUN, HOST),
    Command("maintenance delete", TRIAL, before=lambda scene: scene.store_run(TRIAL)),
    Command("simulate", "requests.csv", "placed"),
    Command("report", "--html report.html", "Wrote"),
    Command("survive", prints="host", may_say_no=True),
    Command("survive", "--scope rack", "rack", "racks", may_say_no=True),
    _plan("drain", HOST),
    _plan("evacuate", DOWN),
    _plan("relieve"),
    _plan("repair"),
    _plan("room", "--vcpus 32 --ram 393216"),
    _plan("balance"),
    _plan("consolidate"),
    _plan("roll", "--by rack"),
    Call("Client.status", lambda scene: scene.client.status()),
    Call("Client.why", lambda scene: scene.client.why(PLACED)["decisions"]),
    Call("Client.list_hosts", lambda scene: len(scene.client.list_hosts()) == scene.hosts),
    Call("Client.show_host", _shown),
    Call("Client.list_claims", lambda scene: scene.client.list_claims()),
    Call("Client.list_aggregates", lambda scene: scene.client.list_aggregates()),
    Call("Client.set_aggregate", _set_aggregate, after=_delete_aggregate),
    Call("Client.delete_aggregate", _delete_aggregate, before=_set_aggregate),
    Call("Client.select", _select_apart, before=_new_instances(3), after=_release),
    Call("Client.select_many", _select_many, before=_new_instances(100), after=_release),
    Call("Client.release", lambda scene: scene.client.release(scene.instances), before=_claim),
    Call(
        "Client.renew",
        lambda scene: scene.client.renew(scene.instances),
        before=_claim,
        after=_release,
    ),
    Call(
        "Client.forget",
        lambda scene: scene.client.forget(scene.instances),
        before=_claim,
        after=_release,
    ),
    Call("Client.explain", lambda scene: scene.client.explain(**SMALL)["selected"]),
    Call("Client.explain", lambda scene: scene.client.explain(**TOO_LARGE)["refusal"], "a refusal"),
    Call("Client.capacity", lambda scene: scene.client.capacity(**SMALL)["instances"]),
    Call("Client.create_hold", _hold, after=_delete_hold),
    Call(
        "Client.create_hold",
        lambda scene: scene.client.create_hold(TRIAL, stack=STACK),
        "a stack",
        after=_delete_hold,
    ),
    Call(
        "Client.set_hold",
        lambda scene: scene.client.set_hold(TRIAL, count=40),
        before=_hold,
        after=_delete_hold,
    ),
    Call("Client.list_holds", lambda scene: scene.client.list_holds()),
    Call("Client.show_hold", lambda scene: scene.client.show_hold(STACK_HOLD)),
    Call("Client.delete_hold", _delete_hold, before=_hold),
    Call("Publisher.sync_aggregates", _sync_aggregates, after=_delete_aggregate),
    Call("Publisher.remove_nodes", _remove_host, before=_add_host),
    Call("Publisher.publish_load", _publish_load, before=_make_loads),
    Call("Publisher.publish", _publish, before=_make_first_reports),
    Call("Publisher.publish", _publish, "a minute later", before=_make_later_reports),
]

WITHOUT_A_CASE = {
    "maintenance run": "It needs a real Nova. `plan roll` times its planning.",
    "plan apply": "It needs a real Nova, and reads nothing of the fleet.",
    "shadow report": "It needs a shadow worker beside a real nova-scheduler.",
    "Client.close": "It only closes a connection to the broker.",
    "Publisher.close": "It only closes a connection to the broker.",
    "Publisher.on_resync": "It only starts a listener. Its callback is a `Publisher.publish`.",
}
