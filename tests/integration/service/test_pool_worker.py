"""Spares and placement rules in a real worker: its files, reloads and restarts."""

import json

import pytest

from scheduler_worker.client import Client, NoValidHost, Publisher
from tests.support.domains import POOL_FILTERS, RULE_FILTERS, of_type, profile, racked
from tests.support.waiting import wait_until

RULE = {"name": "mine", "type": "exclusivity", "level": "rack"}
HOSTS = [racked("a", "r1"), racked("b", "r1"), racked("c", "r2")]


def test_types_and_owners_outlast_a_broken_reload_and_a_kill(start_worker, transport_url, tmp_path):
    rules, types = tmp_path / "rules.json", tmp_path / "types.json"
    good = {
        rules: [RULE],
        types: {host: dict.fromkeys(("gv", "nv"), profile(8, 8192, 100)) for host in "abc"},
    }
    for path, content in good.items():
        path.write_text(json.dumps(content))
    worker = start_worker(
        {
            "filter_scheduler": {"enabled_filters": [*POOL_FILTERS, *RULE_FILTERS]},
            "dynamic_aggregates": {"rules_file": rules, "host_types_file": types},
        }
    )

    with Client(transport_url) as client, Publisher(transport_url) as publisher:

        def publish():
            publisher.publish(HOSTS)
            wait_until(lambda: client.status()["hosts"] == len(HOSTS))

        def ask(call, host_type, rule=""):
            hints = {"valet_groups": rule}
            return call(vcpus=1, memory_mb=1024, extra_specs=of_type(host_type), hints=hints)

        def where_each_would_go():
            requests = [("gv", "mine"), ("nv", "mine"), ("gv", "")]
            return [ask(client.explain, *request)["selected"] for request in requests]

        publish()
        assert ask(client.capacity, "gv")["instances"] == 24
        assert ask(client.select, "gv", "mine")[0].host == "a"
        assert where_each_would_go() == [["a"], ["b"], ["c"]]
        with pytest.raises(NoValidHost, match="Unknown placement rule 'yours'"):
            ask(client.select, "gv", "yours")

        for path, broken, fault in (
            (rules, [RULE | {"level": "row"}], "rule 1 ('mine'): Invalid enum value 'row'"),
            (types, {"a": {"gv": []}}, "host 'a': type 'gv' has no profile"),
        ):
            path.write_text(json.dumps(broken))
            worker.reload({})
            worker.wait_for_log(f"keeping the old settings: {path}: {fault}")
            assert where_each_would_go() == [["a"], ["b"], ["c"]]
            path.write_text(json.dumps(good[path]))

        worker.kill()
        worker.start()
        publish()
        assert where_each_would_go() == [["a"], ["b"], ["c"]]
