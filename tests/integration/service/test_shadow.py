"""A shadow on a real broker, beside a stand-in for nova-scheduler whose choices the tests make."""

import json
import signal

import oslo_messaging
import pytest

from scheduler_worker.bus.rpc.transport import open_transport
from scheduler_worker.client import Client, Group, InvalidRequest
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.service.shadow.copies import MAX_COPIES
from tests.support import wire
from tests.support.builders import new_uuids, report
from tests.support.manage import manage
from tests.support.site import AS_JSON, SMALL, envelope, status
from tests.support.waiting import wait_until

SHADOW = {"shadow": True}
QUORUM = {"rabbit_quorum_queue": True, "rabbit_transient_quorum_queue": True}


class Nova:
    """Answers every call. The hosts report each instance where the test says."""

    target = oslo_messaging.Target(version="4.5")

    def __init__(self, site, tmp_path, **sizes):
        self.site, self.calls = site, 0
        self.hosts = {name: report(name, memory_mb=size) for name, size in sizes.items()}
        self._files = "--config-file", tmp_path / "site.conf"
        self._client, self._publisher = site.client(), site.publisher()
        self._transport = open_transport(site.conf())
        target = oslo_messaging.Target(topic="scheduler", server="nova")
        self._server = oslo_messaging.get_rpc_server(self._transport, target, [self])
        self._server.start()

    def select_destinations(self, context, instance_uuids, **arguments):
        self.calls += 1
        return wire.result("boot") * len(instance_uuids)

    def update_aggregates(self, context, aggregates):
        pass

    def shadow(self, **sections):
        worker = self.site.worker(scheduler=SHADOW, **sections)
        self.publish(worker)
        return worker

    def publish(self, worker):
        self._publisher.publish(self.hosts.values())
        wait_until(
            lambda: self._used(worker) == sum(len(x["instances"]) for x in self.hosts.values())
        )

    def call(self, uuids, **request):
        self._client.select(**SMALL | request, instance_uuids=uuids)

    def build(self, uuids, hosts, memory_mb=1024):
        for uuid, name in zip(uuids, hosts, strict=True):
            host = self.hosts[name]
            host["instances"].append(uuid)
            host["memory_mb_used"] = host.get("memory_mb_used", 0) + memory_mb
        self._publisher.publish(self.hosts.values())

    def boot(self, *hosts, **request):
        uuids = new_uuids(len(hosts))
        self.call(uuids, **request)
        self.build(uuids, hosts, request.get("memory_mb", 1024))
        return uuids

    def run(self, *arguments):
        return manage(*self._files, *arguments)

    def report(self, unknown=0):
        def when_compared():
            found = json.loads(self.run("shadow", "report", "-f", "json").out)
            return (found["calls"], found["unknown"]) == (self.calls, unknown) and found

        return wait_until(when_compared)

    def close(self):
        self._server.stop()
        self._transport.cleanup()

    def _used(self, worker):
        if status(worker)["hosts"] == len(self.hosts):
            owner = worker.assembly.scheduler.owner
            return owner.run(lambda cache, now: cache.fleet.figures.num_instances.sum())
        return None


@pytest.fixture
def nova(request, site, tmp_path):
    site.options["oslo_messaging_rabbit"] |= getattr(request, "param", {})
    nova = Nova(site, tmp_path, a=8192, b=8192, c=4096)
    yield nova
    nova.close()


def verdicts(report):
    return [report[name] for name in ("same", "tied", "different")]


@pytest.mark.on_each_rabbitmq
@pytest.mark.parametrize("nova", [{}, QUORUM], indirect=True, ids=["classic", "quorum"])
def test_it_takes_no_call_and_follows_novas_choice(nova):
    worker = nova.shadow()
    for host, expected in ("b", [0, 1, 0]), ("a", [1, 1, 0]), ("c", [1, 1, 1]):
        (uuid,) = nova.boot(host)
        assert verdicts(report := nova.report()) == expected

    reason = "c ranks 3. It loses to a on RAMWeigher by 0.429."
    assert report["differences"] == [
        {"instance": uuid, "ours": "a", "theirs": "c", "reason": reason}
    ]
    assert report["decision_ms"]["median"] > 0
    assert "Placed on a.\nThat was only a shadow's decision" in nova.run("why", uuid).out
    assert nova.run("shadow", "report").out.endswith("1 of 3 calls differ.\n")
    assert "It places no servers." in nova.run("status").out
    assert status(worker)["claims"] == 0
    registry = worker.assembly.journal.metrics.registry
    labels = {"verdict": "tied"}
    assert registry.get_sample_value("scheduler_worker_shadow_verdicts_total", labels) == 1


def test_batches_races_late_copies_silence_and_a_restart(nova):
    worker = nova.shadow(filter_scheduler={"host_subset_size": 2, "io_ops_weight_multiplier": 0})
    nova.boot("c", "b")  # only c is not among the best two
    assert [each["theirs"] for each in nova.report()["differences"]] == ["c"]

    # The host has reported the instance, which fills it, before the copy comes.
    uuids = new_uuids(1)
    nova.build(uuids, ["a"], 8192)
    nova.publish(worker)
    nova.call(uuids, memory_mb=8192)
    assert verdicts(nova.report()) == [1, 0, 1]

    racers, apart = new_uuids(2), Group("db", "anti-affinity")
    for uuid in racers:
        nova.call([uuid], group=apart)
    for count, uuid in enumerate(racers):
        nova.build([uuid], ["b"])
        difference = nova.report(unknown=1 - count)["differences"][-1]
    assert (difference["instance"], difference["ours"]) == (racers[1], "c")
    assert difference["reason"].startswith("ServerGroupAntiAffinityFilter refuses b: ")
    assert "Nova broke the hard anti-affinity rule of server group db" in difference["reason"]

    nova.call(new_uuids(1), memory_mb=99_999)
    before = nova.report(unknown=1)
    nova.site.client().set_aggregate("heard", hosts=["a"])
    wait_until(lambda: status(worker)["aggregates"])
    with Client(nova.site.url, topic="scheduler-shadow") as client, pytest.raises(InvalidRequest):
        client.select(**SMALL)
    worker.stop()
    nova.shadow()
    after = nova.report(unknown=1)
    assert (verdicts(after), after["differences"]) == (verdicts(before), before["differences"])


def test_a_breach_is_named_though_we_chose_that_host_too_before_we_knew(nova):
    nova.shadow()
    racers, apart = new_uuids(2), Group("db", "anti-affinity")
    for uuid in racers:
        nova.call([uuid], group=apart)
    nova.report(unknown=2)
    for count, uuid in enumerate(racers):
        nova.build([uuid], ["a"])
        found = nova.report(unknown=1 - count)
    assert verdicts(found) == [1, 0, 1]
    assert "Nova broke the hard anti-affinity rule" in found["differences"][0]["reason"]


def test_a_paused_shadow_has_a_capped_queue_that_goes_with_it(site, rabbitmq, start_worker):
    worker, channel = start_worker({"scheduler": SHADOW}), site.channel()
    name = (
        f'{{resource, <<"{site.url.rpartition("/")[2]}">>, queue, <<"scheduler-shadow-copies">>}}'
    )

    def waiting():
        return rabbitmq.evaluate(
            f"case rabbit_amqqueue:lookup({name}) of"
            " {ok, Q} -> rabbit_amqqueue:info(Q, [messages_ready]); _ -> gone end."
        )

    worker.send_signal(signal.SIGSTOP)
    for _ in range(MAX_COPIES + 50):  # each is confirmed, or this raises
        message = channel.prepare_message(envelope("ping", "1.0", {}), **AS_JSON)
        channel.basic_publish_confirm(message, "nova", "scheduler")
    assert f"messages_ready, {MAX_COPIES}}}" in waiting()
    worker.kill()
    # The broker refuses the question if the queue goes between its look-up and its answer.
    wait_until(lambda: "gone" in waiting(), ignore=RuntimeError)


def test_it_keeps_off_a_serving_ledger_and_off_novas_queues(site):
    with pytest.raises(ConfigError, match="would take Nova's calls"):
        site.worker(scheduler=SHADOW, host_cache={"report_topic": "scheduler"})

    shadow = site.worker(scheduler=SHADOW)
    serving = site.worker()  # as at the switch, it takes the ledger over
    wait_until(lambda: "A shadow needs one of its own" in " ".join(shadow.problems()))
    assert serving.problems() == []
    with pytest.raises(ConfigError, match="A shadow needs one of its own"):
        site.worker(scheduler=SHADOW)
