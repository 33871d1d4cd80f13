"""Runs the Python examples of docs/develop/client.rst against a worker process."""

import contextlib
from types import SimpleNamespace

import pytest

from tests.support import manual
from tests.support.waiting import wait_until

# If the page gains an example, this fails until a test runs it.
SELECTING, PUBLISHING = (block.text for block in manual.blocks("develop/client", "python"))

# The first rack has the most free RAM, so only the group's rule takes instances elsewhere.
MACHINES = [
    SimpleNamespace(name="a1", rack="a", memory_used=0, guest_uuids=[]),
    SimpleNamespace(name="a2", rack="a", memory_used=0, guest_uuids=[]),
    SimpleNamespace(name="b1", rack="b", memory_used=65536, guest_uuids=["vm-1"]),
    SimpleNamespace(name="c1", rack="c", memory_used=65536, guest_uuids=["vm-2"]),
]


@pytest.fixture
def start_publishing(transport_url):
    with contextlib.ExitStack() as stack:

        def start():
            names = {"transport_url": transport_url, "inventory": lambda: MACHINES}
            exec(PUBLISHING, names)
            stack.callback(names["publisher"].close)

        yield start


def wait_for_the_machines(client):
    wait_until(lambda: client.status()["hosts_up"] == len(MACHINES), "the reports")


def test_the_publisher_reports_to_a_worker_that_starts_after_it(
    start_publishing, start_worker, client
):
    start_publishing()
    start_worker()

    wait_for_the_machines(client)
    assert client.capacity(vcpus=1, memory_mb=65536)["instances"] == 4 + 4 + 3 + 3


def test_the_client_spreads_over_racks_and_releases_what_it_cannot_build(
    start_publishing, start_worker, client, transport_url
):
    start_worker()
    start_publishing()
    wait_for_the_machines(client)
    tried = {}

    def build(instance_uuid, host):
        tried[host] = instance_uuid
        return host != "b1"

    exec(SELECTING, {"transport_url": transport_url, "build": build})

    assert sorted(host[0] for host in tried) == ["a", "b", "c"]
    del tried["b1"]
    assert {claim["host"]: claim["instance_uuid"] for claim in client.list_claims()} == tried
