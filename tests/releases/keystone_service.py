"""Become Keystone: `python -m ... DIRECTORY PORT SHORT_LIVED_PORT SECONDS`.

This runs in Keystone's own environment. It makes its database and its administrator first. A second
process, on SHORT_LIVED_PORT, is the same Keystone but for its tokens, which last SECONDS.
"""

import os
import sys

from oslo_utils import netutils

from tests.nova.cloud.web import WebServer
from tests.support.servers import LOOPBACK

PASSWORD = "correct-horse"
REGION = "RegionOne"


def _set_up(config_file, url):
    from keystone.cmd import manage

    owner = f"--keystone-user {os.getuid()} --keystone-group {os.getgid()}"
    administrator = f"--bootstrap-password {PASSWORD} --bootstrap-region-id {REGION}"
    urls = f"--bootstrap-public-url {url} --bootstrap-internal-url {url}"
    for command in "db_sync", f"fernet_setup {owner}", f"bootstrap {administrator} {urls}":
        if os.fork() == 0:
            sys.argv = ["keystone-manage", "--config-file", config_file, *command.split()]
            sys.exit(manage.main())
        if os.wait()[1]:
            sys.exit(f"keystone-manage {command} failed")


def main(directory, port, short_lived_port, seconds):
    netutils.get_my_ipv4 = netutils.get_my_ipv6 = lambda: LOOPBACK
    config_file = os.path.join(directory, "keystone.conf")
    _set_up(config_file, f"http://{LOOPBACK}:{port}/v3")
    from keystone.server import wsgi

    sys.argv = ["keystone"]
    os.environ["OS_KEYSTONE_CONFIG_FILES"] = config_file
    if os.fork() == 0:
        port, os.environ["OS_TOKEN__EXPIRATION"] = short_lived_port, seconds
    WebServer(wsgi.initialize_public_application(), int(port)).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
