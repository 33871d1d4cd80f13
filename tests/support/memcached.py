"""A private memcached."""

import os

from tests.support.servers import LOOPBACK, Server, find_program, is_listening


class Memcached(Server):
    def install(self):
        account = ["--user=root"] if os.geteuid() == 0 else []
        return [find_program("memcached"), "-l", LOOPBACK, "-p", self.port, *account], {}

    def is_ready(self):
        return is_listening(self.port)

    def cache_options(self):
        """Nova's `[cache]`."""
        servers = f"{LOOPBACK}:{self.port}"
        return {"enabled": True, "backend": "oslo_cache.memcache_pool", "memcache_servers": servers}
