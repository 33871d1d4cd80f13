"""The public client, on the test's own broker."""

import pytest

from scheduler_worker.client import Client, Publisher


@pytest.fixture
def client(transport_url):
    with Client(transport_url) as client:
        yield client


@pytest.fixture
def publisher(transport_url):
    with Publisher(transport_url) as publisher:
        yield publisher
