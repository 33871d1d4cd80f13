"""The command `scheduler-manage simulate`."""

import argparse
import importlib.util
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker import conf as config
from scheduler_worker.bus.wire.instances import request_of
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.client.request import to_arguments
from scheduler_worker.cmd.config_check import log_findings
from scheduler_worker.cmd.manage import fleet_changes, fleet_flags
from scheduler_worker.cmd.manage.base import Arguments, Row, flat
from scheduler_worker.cmd.manage.inputs import lookalikes
from scheduler_worker.cmd.manage.inputs.requests import read_requests, to_keywords
from scheduler_worker.cmd.manage.inputs.tables import Entry
from scheduler_worker.cmd.manage.listing import Listing
from scheduler_worker.cmd.manage.snapshots import fleet_from
from scheduler_worker.cmd.manage.tables import fitted
from scheduler_worker.model.errors import ConfigError, InvalidRequest
from scheduler_worker.model.report import MEMORY_MB, Instance
from scheduler_worker.planning.simulation.replay import RESOURCES, Deletion, Event, Replay, Sample
from scheduler_worker.service.configuration import (
    cache_settings,
    failover_scope,
    load_engine,
    request_reader,
)
from scheduler_worker.state.snapshot import Snapshot

LOG = logging.getLogger(__name__)

_COLUMN_PREFIXES = dict(zip(RESOURCES, ("vcpus", "ram", "disk"), strict=True))
_CHART_FORMATS = (".png", ".svg", ".pdf")
# With `[failover] scope` set, these say how the reserve stands at the end.
_RESERVE_COLUMNS = "reserved_ram_mb", "short_instances", "unprotected_instances"


class Simulate(Listing):
    """Replay a file of requests on a fleet, under one config or several. Claims nothing."""

    columns: Sequence[str] = (
        "config",
        "placed",
        "refused",
        "first_refused_line",
        "hosts_in_use",
        *(
            f"{name}_{figure}_percent"
            for figure in ("used", "stranded")
            for name in _COLUMN_PREFIXES.values()
        ),
        "first_reason",
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "files",
            metavar="[FLEET]",
            action="append",
            help="Hosts as CSV, JSON or YAML, or a `host export`. By default, those of a worker.",
        )
        # With nargs="?", argparse would not let a flag stand between the two files.
        parser.add_argument(
            "files", metavar="REQUESTS", action="append", help="Requests as CSV, JSON or YAML."
        ).required = False
        parser.add_argument(
            "--compare",
            metavar="FILE",
            nargs="+",
            action="extend",
            help="Config files to compare. Each is laid over those of --config-file.",
        )
        parser.add_argument("--chart", metavar="FILE", help="Draw the runs as PNG, SVG or PDF.")
        parser.add_argument("--seed", type=int, default=0, help="For options that pick at random.")
        fleet_flags.add_flags(parser)

    def rows(self, args: Arguments) -> list[Row]:
        *fleet_files, requests_file = args.files
        if args.fleet and fleet_files:
            raise InvalidRequest("Give the fleet file once: either first, or after --fleet.")
        chart = load_chart_module(args.chart) if args.chart else None
        confs = self._confs(args.compare or [])
        as_it_is = fleet_from(self.app, next(iter(fleet_files), args.fleet))
        fleet = fleet_changes.apply(as_it_is, args, *confs.values())
        entries = read_requests(requests_file)
        if not entries:
            raise InvalidRequest(f"{requests_file}: has no requests")
        lookalikes.warn_of(_names(entries), checked=lookalikes.names_in(fleet))
        listed = dict(
            each for node in fleet.nodes for each in (node.report.instances or {}).items()
        )
        has_builds = any("open_claims" in entry.fields for entry in entries)
        if any(map(failover_scope, confs.values())):
            self.columns = (*self.columns[:-1], *_RESERVE_COLUMNS, self.columns[-1])
        rows, runs = list[Row](), {}
        for name, conf in confs.items():
            replay = _replay(conf, fleet, args.seed, has_builds)
            events = list(to_events(entries, request_reader(conf), listed))
            runs[name] = list(replay.run(events))
            rows.append({**_row(name, replay, runs[name][-1]), **_reserve_figures(name, replay)})
        if chart:
            chart.draw(runs, args.chart)
        return rows

    def lines(self, rows: Sequence[Row], width: int) -> Iterator[str]:
        """The configs stand side by side as columns. Their long reasons are in the summary."""
        figures = [[name, *(flat(row.get(name)) for row in rows)] for name in self.columns[:-1]]
        yield from fitted(figures, "<" + ">" * len(rows), width)
        yield ""

    def summary(self, rows: Sequence[Row]) -> Iterator[str]:
        for row in rows:
            if reason := row["first_reason"]:
                yield f"First refusal under {row['config']}: {reason}"
            else:
                yield f"Every request was placed under {row['config']}."

    def _confs(self, paths: Sequence[str]) -> dict[str, cfg.ConfigOpts]:
        """Loads each config to compare, keyed by the name that the output gives it."""
        checks = cache_settings, request_reader, load_engine
        if not paths:
            return {"result": self.app.load_config(*checks)}
        stems = [Path(path).stem for path in paths]
        names = stems if len(set(stems)) == len(set(paths)) else paths
        common = self.app.options.config_arguments
        return {
            name: config.load([*common, f"--config-file={path}"], *checks)
            for name, path in zip(names, paths, strict=True)
        }


def load_chart_module(path: str) -> ModuleType:
    """Imports the module that draws. Call it first, so that a bad --chart fails before the work."""
    if Path(path).suffix.lower() not in _CHART_FORMATS:
        raise InvalidRequest(f"--chart: the name must end in one of {', '.join(_CHART_FORMATS)}")
    if not (directory := Path(path).parent).is_dir():
        raise InvalidRequest(f"--chart: there is no directory {str(directory)!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--chart needs scheduler-worker[chart] installed")
    from scheduler_worker.planning.simulation import chart

    return chart


def _names(entries: Sequence[Entry]) -> Iterator[lookalikes.Name]:
    for entry in entries:
        for field in entry.fields.keys() & {"availability_zone", "group"}:
            yield field, entry.fields[field]


def _replay(conf: cfg.ConfigOpts, fleet: Snapshot, seed: int, has_builds: bool) -> Replay:
    engine = load_engine(conf, random.Random(seed))
    log_findings(conf, engine)
    cache = fleet.restore(replace(cache_settings(conf), claims_are_builds=has_builds))
    return Replay(engine, cache, fleet.taken_at)


def to_events(
    entries: Sequence[Entry], reader: RequestReader, listed: Mapping[str, Instance] = {}
) -> Iterator[Event]:
    """Yields the boots and deletions to replay. `listed` has the fleet's instances by UUID."""
    named: dict[str, Deletion] = {}
    for entry in entries:
        with entry.locating_errors():
            fields = entry.fields
            if "delete" in fields:
                name = fields["delete"]
                if name not in named and name not in listed:
                    raise InvalidRequest(
                        f"delete: no earlier request is named {name!r}, and no host lists it"
                    )
                deletion = named.get(name) or Deletion((name,), request_of(listed[name], reader))
                yield Event(entry.line, deletion)
                continue
            request = reader.read(**to_arguments(to_keywords(fields)))
            if "name" in fields:
                named[fields["name"]] = Deletion(request.instance_uuids)
            yield Event(entry.line, request, fields.get("open_claims"))


def _reserve_figures(name: str, replay: Replay) -> Row:
    if not (status := replay.reserve_status()):
        return {}
    if status.nodes_without_key:
        message = "%s: %d nodes have no %r, so each counts as failing alone."
        LOG.warning(message, name, status.nodes_without_key, status.scope)
    unprotected = status.unrebuildable + status.unknown
    figures = status.reserved.get(MEMORY_MB, 0), status.short_instances, unprotected
    return dict(zip(_RESERVE_COLUMNS, figures, strict=True))


def _row(name: str, replay: Replay, last: Sample) -> Row:
    line, reason = replay.first_refusal or (None, None)
    percentages = {
        f"{_COLUMN_PREFIXES[resource]}_{figure}_percent": round(100 * share, 1)
        for figure, shares in (("used", last.used), ("stranded", last.stranded))
        for resource, share in shares.items()
    }
    return (
        last._asdict()
        | percentages
        | {"config": name, "first_refused_line": line, "first_reason": reason}
    )
