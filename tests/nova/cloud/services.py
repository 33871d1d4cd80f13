"""Become one of OpenStack's real services: `python -m ... SERVICE DIRECTORY [ARGUMENT...]`.

Nova's modules act on being imported, so each service imports its own, in its own order.
This runs in the environment of any release from Yoga on, where nothing of ours is installed.
"""

import importlib
import importlib.metadata
import os
import sys

from tests.nova.cloud.settings import PROJECT, USER
from tests.support.servers import LOOPBACK

_NOVA = int(importlib.metadata.version("nova").partition(".")[0])
# Before this, not all of Nova's services can do without eventlet.
_HAS_THREADS = _NOVA >= 34
_KEYSTONE_HEADERS = {
    "HTTP_X_USER_ID": USER,
    "HTTP_X_PROJECT_ID": PROJECT,
    "HTTP_X_ROLES": "admin,member,reader",
}


def _begin_at_first_write(connection, cursor, statement, parameters, context, many):
    """A SQLite transaction that reads first fails at once if another process has written since."""
    if connection.dialect.name == "sqlite":
        if statement == "BEGIN":
            return "SELECT 1", parameters
        writes = statement.startswith(("INSERT", "UPDATE", "DELETE", "SAVEPOINT"))
        if writes and not cursor.connection.in_transaction:
            cursor.execute("BEGIN IMMEDIATE")
    return statement, parameters


def _choose_concurrency():
    os.environ["OS_NOVA_DISABLE_EVENTLET_PATCHING"] = str(_HAS_THREADS)
    monkey_patch = importlib.import_module("nova.monkey_patch")  # up to Nova 31, this patches
    if _HAS_THREADS:
        monkey_patch.patch(backend="threading")
    elif _NOVA >= 32:
        monkey_patch.patch()


def _register_database_options():
    """Do before there are threads what oslo.db does when an engine first starts.

    Nova leaves one of these options out. At start-up, the thread that asks one cell then adds it
    while the main thread reads the section for the next cell, and the service may end.
    """
    from oslo_config import cfg
    from oslo_db import options

    cfg.CONF.register_opts(options.database_opts, "database")


def _add_config_files(paths):
    for path in paths:
        sys.argv += ["--config-file", path]


def _serve(application, port, processes=1):
    from tests.nova.cloud.web import WebServer

    server = WebServer(application, int(port))
    for _ in range(processes - 1):
        if not os.fork():
            break
    server.serve_forever()


def placement(port, processes=1):
    from placement import db_api, wsgi

    application = wsgi.init_application()
    db_api.get_placement_engine().dispose()  # processes must share no connection
    _serve(application, port, int(processes))


def api(port, has_keystone=False):
    from nova import config, objects
    from oslo_log import log

    objects.register_all()
    config.parse_args(sys.argv)
    log.setup(config.CONF, "nova")
    if has_keystone:
        from paste import deploy

        pipelines = f"config:{sys.prefix}/etc/nova/api-paste.ini"
        _serve(deploy.loadapp(pipelines, name="osapi_compute"), port)
    from nova.api import auth, compute_req_id, openstack
    from nova.api.openstack import compute

    application = compute_req_id.ComputeReqIdMiddleware(
        openstack.FaultWrapper(auth.NovaKeystoneContext(compute.APIRouterV21()))
    )

    def as_admin(environ, start_response):
        path = {"SCRIPT_NAME": "/v2.1", "PATH_INFO": environ["PATH_INFO"].removeprefix("/v2.1")}
        return application(environ | _KEYSTONE_HEADERS | path, start_response)

    if _HAS_THREADS:
        _serve(as_admin, port)
    else:
        import eventlet.wsgi

        eventlet.wsgi.server(eventlet.listen((LOOPBACK, int(port))), as_admin)


def manage(*commands):
    """Run nova-manage once for each command, importing it only once."""
    from nova.cmd import manage

    for command in commands:
        if os.fork() == 0:
            sys.argv += command.split()
            sys.exit(manage.main())
        if os.wait()[1]:
            sys.exit(f"nova-manage {command} failed")


def compute(*config_files):
    command = importlib.import_module("nova.cmd.compute")
    importlib.import_module("nova.objects").register_all()
    from nova.virt import fake

    from tests.nova.cloud.hypervisor import Hypervisor, PlainHypervisor

    # Nova loads drivers from its own package only.
    fake.Hypervisor, fake.PlainHypervisor = Hypervisor, PlainHypervisor
    _add_config_files(config_files)
    command.main()


def conductor(*config_files):
    _add_config_files(config_files)
    importlib.import_module("nova.cmd.conductor").main()


def scheduler():
    importlib.import_module("nova.cmd.scheduler").main()


def prepare(service, directory):
    """Set this process up, before any of the service's own code runs."""
    if service != "placement":
        _choose_concurrency()
        if _HAS_THREADS:
            _register_database_options()
    import sqlalchemy
    from oslo_utils import netutils

    os.environ["OS_PLACEMENT_CONFIG_DIR"] = directory
    netutils.get_my_ipv4 = netutils.get_my_ipv6 = lambda: LOOPBACK
    sqlalchemy.event.listen(
        sqlalchemy.engine.Engine, "before_cursor_execute", _begin_at_first_write, retval=True
    )
    sys.argv = [f"nova-{service}", "--config-file", os.path.join(directory, "nova.conf")]


def main(service, directory, *arguments):
    prepare(service, directory)
    services = (placement, api, manage, compute, conductor, scheduler)
    {run.__name__: run for run in services}[service](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
