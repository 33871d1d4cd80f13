"""A private Prometheus with TLS and a password, and made-up exporters for it to scrape."""

import collections
import contextlib
import threading
import time

import requests
import yaml

from tests.nova.cloud.web import WebServer
from tests.support.certificates import certificate
from tests.support.servers import LOOPBACK, Server, find_program

PASSWORD = "pässwort-7"
_BCRYPT_OF_PASSWORD = "$2b$04$OlgvkVnkNjXH13dh916P5eB5fYYFv2WoSpWbWsLMqDopCtAnnd2ze"
SCRAPE_SECONDS = 0.2


class Exporters:
    """The series of node_exporter and of inovex's libvirt exporter, for some hosts.

    `guests_on(host)` returns the CPUs that each of the host's guests keeps busy, by UUID.
    """

    def __init__(self, cpus, guests_on):
        self.guests_on = guests_on
        # By host, the CPUs that its own processes keep busy, and that wait for a disk.
        self.own, self.waiting = collections.Counter(), collections.Counter()
        # The exporters of these hosts fail, or give the same counters for ever.
        self.down, self.frozen = set(), set()
        self._cpus = cpus
        self._lock = threading.Lock()
        self._scraped_at, self._seconds = {}, collections.defaultdict(lambda: 1e6)

    def __call__(self, environ, start_response):
        _, host, exporter = environ["PATH_INFO"].split("/")
        guests = self.guests_on(host)
        with self._lock:
            now = time.monotonic()
            elapsed = now - self._scraped_at.get((host, exporter), now)
            self._scraped_at[host, exporter] = now
            lines = list(getattr(self, f"_{exporter}")(host, guests, elapsed))
        status = "503 Down" if host in self.down else "200 OK"
        start_response(status, [("Content-Type", "text/plain; version=0.0.4")])
        return ["".join(f"{line}\n" for line in lines).encode()]

    def _node(self, host, guests, elapsed):
        busy, waiting = sum(guests.values()) + self.own[host], self.waiting[host]
        modes = {"user": busy, "iowait": waiting, "idle": self._cpus - busy - waiting}
        for mode, cpus in modes.items():
            self._seconds[host, mode] += 0 if host in self.frozen else elapsed * cpus / self._cpus
            for cpu in range(self._cpus):
                labels = f'cpu="{cpu}",mode="{mode}"'
                yield f"node_cpu_seconds_total{{{labels}}} {self._seconds[host, mode]}"

    def _libvirt(self, host, guests, elapsed):
        for uuid, cpus in guests.items():
            self._seconds[host, uuid] += elapsed * cpus
            domain = f'domain="instance-{uuid[-8:]}"'
            yield f'libvirt_domain_openstack_info{{{domain},instance_id="{uuid}",project_id="p"}} 1'
            seconds = self._seconds[host, uuid]
            yield f"libvirt_domain_info_cpu_time_seconds_total{{{domain}}} {seconds}"


class Prometheus(Server):
    """`jobs` are the entries of its `scrape_configs`."""

    def __init__(self, jobs):
        self._jobs = jobs
        super().__init__()

    @classmethod
    def of_worker(cls, address):
        return cls([{"job_name": "scheduler-worker", "static_configs": [{"targets": [address]}]}])

    def install(self):
        program, self._authority = find_program("prometheus"), certificate(self.directory, "ca")
        own = certificate(self.directory, "own", valid_for=f"IP:{LOOPBACK}", issuer=self._authority)
        every = f"{SCRAPE_SECONDS * 1000:.0f}ms"
        files = {
            "config.yml": {"global": {"scrape_interval": every}, "scrape_configs": self._jobs},
            "web.yml": {
                "tls_server_config": {"cert_file": str(own.path), "key_file": str(own.key_path)},
                "basic_auth_users": {"admin": _BCRYPT_OF_PASSWORD},
            },
        }
        for name, content in files.items():
            (self.directory / name).write_text(yaml.safe_dump(content))
        flags = "--config.file=config.yml --web.config.file=web.yml --storage.tsdb.path=data"
        return [program, *flags.split(), f"--web.listen-address={LOOPBACK}:{self.port}"], {}

    def options(self):
        """The bridge's `[load]`, on a scale of seconds and not of minutes."""
        return {
            "prometheus_url": f"https://{LOOPBACK}:{self.port}",
            "prometheus_username": "admin",
            "prometheus_password": PASSWORD,
            "prometheus_ca_file": self._authority.path,
            "average_over": 4,
            "poll_interval": 0.3,
            "hot_for": 1,
        }

    def is_ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return self._get("-/ready").ok
        return False

    def query(self, query):
        answer = self._get("api/v1/query", query=query).json()
        assert answer["status"] == "success", answer
        return answer["data"]["result"]

    def _get(self, path, **parameters):
        url, login = f"https://{LOOPBACK}:{self.port}/{path}", ("admin", PASSWORD.encode())
        return requests.get(url, parameters, auth=login, verify=self._authority.path)


@contextlib.contextmanager
def scraping(exporters, targets, every=SCRAPE_SECONDS):
    """`targets` has a (host, exporter, value of the label `instance`) for each thing to scrape."""
    with WebServer(exporters) as server:
        address = server.url.removeprefix("http://")
        jobs = [
            {
                "job_name": f"{exporter}-{number}",
                "metrics_path": f"/{host}/{exporter}",
                "scrape_interval": f"{every * 1000:.0f}ms",
                "static_configs": [{"targets": [address], "labels": {"instance": label}}],
            }
            for number, (host, exporter, label) in enumerate(targets)
        ]
        with Prometheus(jobs) as prometheus:
            yield prometheus


def as_in_kolla(host, address):
    return [(host, "node", f"{address}:9100"), (host, "libvirt", f"{address}:9177")]
