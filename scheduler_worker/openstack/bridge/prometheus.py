"""Instant queries to Prometheus's HTTP API."""

import math
import time
from http import HTTPStatus
from typing import Literal, NamedTuple

import msgspec
import requests
from oslo_config import cfg
from requests.auth import HTTPBasicAuth

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.limits import MAX_PROMETHEUS_BYTES
from scheduler_worker.model.text import abridged
from scheduler_worker.model.value import Value

_CHUNK_BYTES = 1 << 16
# The library's own messages may quote the URL, and so a password.
_FAILURES: dict[type[Exception], str] = {
    requests.exceptions.SSLError: "Prometheus fails TLS: check [load] prometheus_ca_file.",
    requests.Timeout: "Prometheus does not answer within [load] prometheus_timeout.",
    requests.ConnectionError: "Prometheus cannot be reached, or stops in the middle of an answer.",
    ValueError: "[load] prometheus_url is not like https://prometheus.example:9091.",
    requests.RequestException: "Prometheus gives a broken answer.",
    OSError: "[load] prometheus_ca_file cannot be read.",
}


class Series(NamedTuple):
    # This is the label `instance`, which names the exporter's host and not a server.
    target: str
    # This is the label `instance_id`, which has a server's UUID.
    uuid: str
    value: float


class _Labels(Value, frozen=True):
    instance: str = ""
    instance_id: str = ""


class _Sample(Value, frozen=True):
    metric: _Labels
    value: tuple[float, float]


class _Vector(Value, frozen=True, rename="camel"):
    result_type: Literal["vector"]
    result: list[_Sample]


class _Answer(Value, frozen=True):
    data: _Vector | None = None
    error: str = ""


class Prometheus:
    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._options = options = conf.load
        user, password = options.prometheus_username, options.prometheus_password
        # Given as text, they would be sent in Latin-1.
        login = HTTPBasicAuth((user or "").encode(), (password or "").encode())
        self._auth = login if user or password else None

    def query(self, option: str, seconds_ago: float = 0) -> list[Series]:
        """Runs the query that the option holds. Raises SchedulerUnavailable, which says why."""
        query = self._options[option].replace("<window>", str(self._options.average_over))
        # With no time, Prometheus goes by its own clock, as its samples do.
        moment = {"time": f"{time.time() - seconds_ago:.3f}"} if seconds_ago else {}
        try:
            status, body = self._get({"query": query} | moment)
        except tuple(_FAILURES) as error:
            fault = next(text for kind, text in _FAILURES.items() if isinstance(error, kind))
            raise SchedulerUnavailable(fault) from None
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise SchedulerUnavailable(
                "Prometheus refuses the login: check [load] prometheus_username and its password."
            )
        try:
            answer = msgspec.json.decode(body, type=_Answer, strict=False)
        except msgspec.DecodeError:
            answer = _Answer()
        if answer.data is None:
            what = abridged(answer.error, 300) or f"status {status}, and no vector of samples"
            raise SchedulerUnavailable(f"Prometheus answers [load] {option} with: {what}.")
        samples = ((each.metric, each.value[1]) for each in answer.data.result)
        return [Series(x.instance, x.instance_id, y) for x, y in samples if math.isfinite(y)]

    def _get(self, parameters: dict[str, str]) -> tuple[int, bytearray]:
        options, body = self._options, bytearray()
        deadline = time.monotonic() + options.prometheus_timeout
        with requests.get(
            f"{options.prometheus_url.rstrip('/')}/api/v1/query",
            params=parameters | {"timeout": f"{options.prometheus_timeout:g}"},
            auth=self._auth,
            verify=options.prometheus_ca_file or True,
            timeout=options.prometheus_timeout,
            stream=True,
        ) as response:
            for chunk in response.iter_content(_CHUNK_BYTES):
                body += chunk
                if time.monotonic() > deadline:
                    raise requests.Timeout
                if len(body) > MAX_PROMETHEUS_BYTES:
                    limit = f"{MAX_PROMETHEUS_BYTES >> 20} MiB"
                    raise SchedulerUnavailable(f"Prometheus answers with over {limit}.")
        return response.status_code, body
