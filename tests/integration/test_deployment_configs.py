"""Files in the manner of the deployment tools start a worker as they are."""

import pytest

from scheduler_worker.client import Client, Publisher
from tests.support.builders import report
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
