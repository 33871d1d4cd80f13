"""Files in the manner of the deployment tools start a worker as they are."""

import json

import kombu
import pytest

from scheduler_worker.client import Client, Publisher
from tests.support.builders import load_conf, report
from tests.support.manage import manage
from tests.support.rabbitmq import KOLLA
from tests.support.waiting import wait_until

WITH_A_MISPLACED_OPTION = """
[DEFAULT]
cpu_allocation_ratio = 3.0
ram_allocation_ratio = 0.9

[scheduler]
discover_hosts_in_cells_interval = 60
workers = 2

[filter_scheduler]
enabled_filters = SameHostFilter,DifferentHostFilter,ComputeFilter,ImagePropertiesFilter
build_failure_weight_multiplier = 0
max_attempts = 7
"""
WITH_REMOVED_FILTERS = """
[filter_scheduler]
available_filters = nova.scheduler.filters.all_filters
enabled_filters = AvailabilityZoneFilter, RetryFilter, CoreFilter, RamFilter, DiskFilter,
    ComputeFilter, DifferentHostFilter, NUMATopologyFilter, PciPassthroughFilter

[pci]
alias = {"name": "nic", "vendor_id": "15b3", "product_id": "1018", "device_type": "type-VF"}
"""
LOGGING = """
[loggers]
keys = root, {logger}
[logger_root]
level = WARNING
handlers = nowhere
[logger_{logger}]
qualname = {logger}
level = INFO
handlers = file
[handlers]
keys = nowhere, file
[handler_nowhere]
class = logging.NullHandler
[handler_file]
class = FileHandler
args = ("{path}",)
[formatters]
keys =
"""


@pytest.mark.parametrize(
    "text", [WITH_A_MISPLACED_OPTION, WITH_REMOVED_FILTERS], ids=["misplaced", "removed"]
)
def test_the_worker_starts_and_obeys_the_file(text, start_worker, transport_url, tmp_path):
    path = tmp_path / "nova.conf"
    path.write_text(text)
    start_worker(args=["--config-file", path])
    with Publisher(transport_url) as publisher, Client(transport_url) as client:
        publisher.publish([report("best", instances=["neighbour"]), report("small", vcpus=2)])
        wait_until(lambda: client.status()["hosts"] == 2)
        (chosen,) = client.select(vcpus=1, memory_mb=512, hints={"different_host": "neighbour"})
    assert chosen.host == "small"


@pytest.mark.parametrize("has_streams", [True, False])
def test_programs_of_one_machine_share_no_queue_under_the_queue_manager(
    has_streams, start_daemon, transport_url, tmp_path
):
    config = {
        "DEFAULT": {"transport_url": transport_url, "host": "here", "use_journal": True},
        "oslo_concurrency": {"lock_path": tmp_path},
        "oslo_messaging_rabbit": KOLLA | {"rabbit_stream_fanout": has_streams},
        "agent": {"use_libvirt": False},
        "ledger": {"connection": f"sqlite:///{tmp_path}/ledger.sqlite"},
    }
    daemons = [
        start_daemon(command, config, wait=False, start_new_session=True)
        for command in ("scheduler-worker", "scheduler-worker", "scheduler-agent")
    ]
    for daemon in daemons:
        daemon.wait_ready()
    conf = load_conf(config)
    with Publisher(conf) as publisher, Client(conf) as client:
        for number in range(10):
            publisher.publish([report(f"host{number}")])

        def hosts_of_each_worker():
            return [worker["status"]["hosts"] for worker in client.status()["workers"]]

        wait_until(lambda: hosts_of_each_worker() == [11, 11], "both to hear every report")
    listed = manage("--config-file", daemons[0].config_path, "host", "list", "-f", "json")
    assert len(json.loads(listed.out)) == 11
    assert "Listening on topic" in daemons[0].log
    assert conf.oslo_messaging_rabbit.use_queue_manager


@pytest.mark.parametrize("logger", ["nova", "scheduler_worker", "neutron"])
def test_a_logging_file_that_discards_other_loggers_leaves_a_log(logger, start_worker, tmp_path):
    path, settings = tmp_path / "file.log", tmp_path / "logging.conf"
    settings.write_text(LOGGING.format(logger=logger, path=path))
    config = {"DEFAULT": {"log_config_append": settings}, "scheduler": {"max_atempts": 1}}

    worker = start_worker(config)

    assert (worker.log if logger == "neutron" else path.read_text()).count("max_atempts") == 1


def test_errors_are_published_on_the_clouds_own_broker(start_worker, transport_url):
    notifications = {"driver": "messagingv2", "topics": "news"}
    worker = start_worker(
        {"DEFAULT": {"publish_errors": True}, "oslo_messaging_notifications": notifications}
    )
    worker.reload({"scheduler": {"max_attempts": "many"}})
    with kombu.Connection(transport_url.replace("rabbit", "amqp", 1)) as connection:
        message = wait_until(
            lambda: connection.channel().basic_get("news.error"), ignore=connection.channel_errors
        )
    assert message.delivery_info["exchange"] == "nova"
    assert "Reload failed" in str(message.body)
