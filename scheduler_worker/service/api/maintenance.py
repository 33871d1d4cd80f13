"""The calls with which `scheduler-manage` takes its turn to move servers, and keeps its runs."""

import bisect
from collections import Counter
from typing import Annotated, Any, get_args

import msgspec
from oslo_messaging import Target

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.model import limits
from scheduler_worker.model.maintenance import HostProgress, HostStage, StartedMove, Turn
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import Identifier, Name, Value
from scheduler_worker.service import maintenance
from scheduler_worker.service.api.nova_api import Context
from scheduler_worker.service.api.paging import read_page, within_message_limit
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache

Json = dict[str, Any]

_PAGE_SIZE = 1000

_Moves = Annotated[tuple[StartedMove, ...], msgspec.Meta(max_length=limits.MAX_MOVES_AT_ONCE)]
_Hosts = Annotated[list[Identifier], msgspec.Meta(min_length=1, max_length=limits.MAX_NODES)]
_Conditions = Annotated[list[Identifier], msgspec.Meta(max_length=limits.MAX_QUERY_TERMS)]


class _News(Value, frozen=True):
    host: Identifier
    state: HostStage
    reason: Annotated[str, msgspec.Meta(max_length=limits.MAX_MESSAGE_LENGTH)] = ""
    has_run: bool = False


class MaintenanceApi:
    """A `holder` is the id under which a command took the turn. Only that one may alter a run."""

    target = Target(namespace="worker", version="1.5")

    def __init__(self, scheduler: Scheduler, inspector: Inspector) -> None:
        self._committer = scheduler.committer
        self._inspector = inspector

    def take_turn(
        self,
        context: Context,
        holder: Any,
        description: Any,
        run: Any = None,
        gives_way: Any = False,
    ) -> Json:
        """Returns the turn. If its `holder` is not the caller's, another command has it."""
        wanted = Turn(
            parse(holder, Name, "holder"),
            parse(description, Identifier, "description"),
            None if run is None else parse(run, Name, "run"),
            gives_way=parse(gives_way, bool, "gives_way"),
        )
        return dict(plain(self._committer.run(maintenance.take_turn, wanted)))

    def renew_turn(self, context: Context, holder: Any, moves: Any = None) -> bool:
        """Returns whether another command is waiting for a turn that gives way.

        `moves`, if given, are all that the command has started and not seen to their end.
        """
        started = None if moves is None else parse(moves, _Moves, "moves")
        holder = parse(holder, Name, "holder")
        return self._committer.run(maintenance.renew_turn, holder, started).is_wanted

    def end_turn(self, context: Context, holder: Any) -> None:
        self._committer.run(maintenance.end_turn, parse(holder, Name, "holder"))

    def create_maintenance(
        self, context: Context, holder: Any, name: Any, hosts: Any, where: Any
    ) -> None:
        self._committer.run(
            maintenance.create_run,
            parse(holder, Name, "holder"),
            parse(name, Name, "name"),
            parse(hosts, _Hosts, "hosts"),
            parse(where, _Conditions, "where"),
        )

    def update_maintenance(self, context: Context, holder: Any, name: Any, hosts: Any) -> None:
        name = parse(name, Name, "name")
        news = [
            HostProgress(HostProgress.id_for(name, each.host), name, *msgspec.structs.astuple(each))
            for each in parse(hosts, list[_News], "hosts")
        ]
        holder = parse(holder, Name, "holder")
        self._committer.run(maintenance.note_progress, holder, name, news)

    def delete_maintenance(self, context: Context, name: Any) -> None:
        self._committer.run(maintenance.delete_run, parse(name, Name, "name"), [])

    def list_maintenance(self, context: Context) -> list[Json]:
        return self._inspector.look(_summaries)

    def show_maintenance(
        self, context: Context, name: Any, marker: Any = None, limit: Any = None
    ) -> list[Json]:
        """A page of the run's hosts."""
        page = read_page(marker, limit, _PAGE_SIZE)
        return within_message_limit(self._inspector.look(_hosts, parse(name, Name, "name"), *page))


def _summaries(cache: HostCache, now: float) -> list[Json]:
    turn, rows = cache.maintenance.turn, []
    for run in sorted(cache.maintenance.runs, key=lambda run: run.id):
        counts = Counter(cache.maintenance.progress(run, host).state for host in run.hosts)
        is_running = turn.run == run.id and turn.is_taken(now)
        rows.append(
            {"name": run.id, "where": list(run.where), "hosts": len(run.hosts)}
            | {state: counts[state] for state in get_args(HostStage)}
            | {"command": turn.description if is_running else None}
        )
    return rows


def _hosts(cache: HostCache, now: float, name: str, after: str, size: int) -> list[Json]:
    run = maintenance.run_named(name, cache)
    start = bisect.bisect_right(run.hosts, after)
    page = (cache.maintenance.progress(run, host) for host in run.hosts[start : start + size])
    return [
        {field: getattr(each, field) for field in _News.__struct_fields__} | {"marker": each.host}
        for each in page
    ]
