"""Serves /metrics and /healthz."""

import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from oslo_config import cfg
from prometheus_client import Gauge, MetricsHandler

from scheduler_worker.model.errors import ConfigError, OptionFault
from scheduler_worker.service.monitoring.metrics import PREFIX, Metrics

LOG = logging.getLogger(__name__)

_STOP_POLL_SECONDS = 0.1


def listen_address(conf: cfg.ConfigOpts) -> tuple[str, int] | None:
    """`[prometheus] listen`, or ConfigError. With no host before the colon, every address."""
    if not (text := conf.prometheus.listen):
        return None
    try:
        url = urlsplit(f"//{text}")
        if url.port is not None:
            return url.hostname or "", url.port
    except ValueError:
        pass
    raise ConfigError(OptionFault("prometheus", "listen", f"{text!r} is not host:port"))


def serve(
    conf: cfg.ConfigOpts, metrics: Metrics, problems: Callable[[], Sequence[str]]
) -> Callable[[], None]:
    """Start serving, if the options ask for it. Returns the function that stops it."""
    address = listen_address(conf)
    return MonitoringServer(address, metrics, problems).close if address else lambda: None


class MonitoringServer(socketserver.ThreadingTCPServer):
    """Serves from the moment that it is made. `problems` lists what is wrong with the worker."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(
        self, address: tuple[str, int], metrics: Metrics, problems: Callable[[], Sequence[str]]
    ) -> None:
        self.problems = problems
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            super().__init__(address, _Handler.factory(metrics.registry))
        except OSError as error:
            where = f"{address[0]}:{address[1]}"
            raise ConfigError(f"[prometheus] listen: cannot use {where}: {error}") from None
        Gauge(
            f"{PREFIX}_healthy", "1 if /healthz says ok, else 0.", registry=metrics.registry
        ).set_function(lambda: not problems())
        threading.Thread(
            target=self.serve_forever, args=[_STOP_POLL_SECONDS], name="monitoring", daemon=True
        ).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        LOG.debug("A monitoring request failed", exc_info=True)


class _Handler(MetricsHandler):
    server: MonitoringServer
    # Seconds for which a silent client keeps its thread.
    timeout = 10

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                super().do_GET()
            case "/healthz":
                problems = self.server.problems()
                status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
                self._reply(status, problems or ["ok"])
            case _:
                self._reply(HTTPStatus.NOT_FOUND, ["Try /metrics or /healthz."])

    def _reply(self, status: HTTPStatus, lines: Sequence[str]) -> None:
        body = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
