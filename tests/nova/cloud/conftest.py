"""Each module has a cloud of its own, and starts only as much of it as it needs."""

import contextlib

import pytest

from tests.nova.cloud.cloud import Cloud
from tests.nova.cloud.seeding import Providers
from tests.nova.cloud.web import Proxy
from tests.support.rabbitmq import RabbitMQ


@pytest.fixture(scope="module")
def new_cloud(shared_server, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def create(config=None):
            url = stack.enter_context(shared_server(RabbitMQ).virtual_host())
            return stack.enter_context(Cloud(tmp_path_factory.mktemp("cloud"), url, config))

        yield create


@pytest.fixture
def providers(cloud):
    providers = Providers(cloud.placement)
    providers.clear()
    return providers


@pytest.fixture
def proxy(cloud):
    with Proxy(cloud.placement) as proxy:
        yield proxy
