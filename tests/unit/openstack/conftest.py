import contextlib

import pytest

from tests.nova.cloud.web import WebServer
from tests.support.live_cloud import LiveCloud


@pytest.fixture
def live_cloud(tmp_path_factory, monkeypatch):
    """Makes a cloud of these hosts and servers, which the commands use from then on."""

    def make(hosts, **homes):
        class Connected:
            def __new__(cls, *_):
                return cloud.workers

        cloud = LiveCloud(tmp_path_factory.mktemp("live"), hosts, homes)
        stack.close()
        server = stack.enter_context(WebServer(cloud))
        monkeypatch.setenv("OS_AUTH_TYPE", "admin_token")
        monkeypatch.setenv("OS_ENDPOINT", f"{server.url}/v2.1")
        monkeypatch.setattr("scheduler_worker.openstack.compute.retry.time", cloud)
        monkeypatch.setattr("scheduler_worker.cmd.manage.workers.Workers", Connected)
        return cloud

    with contextlib.ExitStack() as stack:
        yield make
