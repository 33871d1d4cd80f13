"""The verdicts, kept beside the history so that a restart loses none."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import msgspec
import sqlalchemy as sa
from oslo_messaging import Target
from prometheus_client import CollectorRegistry, Counter

from scheduler_worker.model.parsing import parse
from scheduler_worker.model.text import counted
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.service.monitoring.metrics import PREFIX
from scheduler_worker.service.shadow.call import Call
from scheduler_worker.service.shadow.differences import Difference
from scheduler_worker.service.shadow.judge import Verdict
from scheduler_worker.storage.history.archive import ROW_BYTES, Archive
from scheduler_worker.storage.ledger import LedgerUnavailable

KEEP_SECONDS = 30 * 86_400
# A report lists only this many differences, the latest.
MAX_DIFFERENCES = 1_000
_TIMED_CALLS = 10_000
# The verdicts get this share of the history's room.
_SHARE_OF_ROOM = 1 / 16

_table = sa.table(
    "scheduler_comparisons", *map(sa.column, ("id", "time", "verdict", "seconds", "differences"))
)


class Tally:
    def __init__(self, archive: Archive, registry: CollectorRegistry) -> None:
        self._archive = archive
        self._calls = Counter(f"{PREFIX}_shadow_calls", "Calls copied.", registry=registry)
        verdicts = Counter(
            f"{PREFIX}_shadow_verdicts", "Calls compared.", ["verdict"], registry=registry
        )
        self._verdicts = {verdict: verdicts.labels(verdict) for verdict in get_args(Verdict)}
        self._throttle = Throttle()
        self._bytes_since_trim = math.inf

    def open(self, call: Call) -> None:
        self._calls.inc()
        self._write(
            2 * ROW_BYTES,
            sa.insert(_table).values(id=call.id, time=call.copied_at, verdict="unknown"),
            drops_old=True,
        )

    def close(self, call: Call, verdict: Verdict, differences: Sequence[Difference] = ()) -> None:
        self._verdicts[verdict].inc()
        body = msgspec.json.encode(differences[-MAX_DIFFERENCES:]) if differences else None
        update = sa.update(_table).values(verdict=verdict, seconds=call.seconds, differences=body)
        self._write(len(body or ""), update.where(_table.c.id == call.id))

    def _write(self, size: int, statement: sa.Executable, drops_old: bool = False) -> None:
        try:
            statements = [statement]
            if drops_old:
                oldest = self._archive.certain_time() - KEEP_SECONDS
                statements.append(sa.delete(_table).where(_table.c.time < oldest))
            budget = self._archive.allowance() * _SHARE_OF_ROOM
            if self._bytes_since_trim > budget / 8:
                self._trim(budget)
            self._bytes_since_trim += size
            with self._archive.writing(size) as connection:
                for each in statements:
                    connection.execute(each)
        except LedgerUnavailable as error:
            self._throttle.warn(
                str(error), "The shadow could not store a comparison: %s", error.for_operators()
            )

    def _trim(self, budget: float) -> None:
        """Drop the oldest verdicts, if all of them take more bytes than this."""
        size = 2 * ROW_BYTES + sa.func.coalesce(sa.func.length(_table.c.differences), 0)
        since_then = sa.func.sum(size).over(order_by=_table.c.time.desc())
        totals = sa.select(_table.c.time, since_then.label("size")).subquery()
        with self._archive.writing() as connection:
            last = connection.scalar(
                sa.select(sa.func.max(totals.c.time)).where(totals.c.size > budget)
            )
            if last is not None:
                connection.execute(sa.delete(_table).where(_table.c.time <= last))
        self._bytes_since_trim = 0


class ShadowApi:
    target = Target(namespace="worker", version="1.1")

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def shadow_report(self, context: object, since: Any = None) -> dict[str, Any]:
        _, time, verdict, seconds, differences = _table.c
        is_wanted = time >= parse(since or 0, float, "since")

        def latest(column: sa.ColumnElement[Any], count: int) -> list[Any]:
            statement = sa.select(column).where(is_wanted, column.is_not(None))
            return list(connection.scalars(statement.order_by(time.desc()).limit(count)))

        with self._archive.reading() as connection:
            counting = sa.select(verdict, sa.func.count()).where(is_wanted).group_by(verdict)
            counts = dict.fromkeys(get_args(Verdict), 0)
            counts.update((name, count) for name, count in connection.execute(counting))
            bodies, times = latest(differences, MAX_DIFFERENCES), latest(seconds, _TIMED_CALLS)
        found = [each for body in reversed(bodies) for each in msgspec.json.decode(body)]
        return {
            "calls": sum(counts.values()),
            **counts,
            "differences": found[-MAX_DIFFERENCES:],
            "decision_ms": _milliseconds(sorted(times)),
            "verdict": _in_words(**counts),
        }


def _milliseconds(times: list[float]) -> dict[str, float]:
    shares = {"median": 0.5, "p99": 0.99, "longest": 1} if times else {}
    at = {name: min(int(share * len(times)), len(times) - 1) for name, share in shares.items()}
    return {name: round(1000 * times[index], 2) for name, index in at.items()}


def _in_words(same: int, tied: int, different: int, unknown: int) -> str:
    if not (compared := same + tied + different):
        why = (
            "Nova's answers are not known: is the bridge running?"
            if unknown
            else "no call has been compared yet."
        )
        return f"Too early to tell: {why}"
    if different:
        return f"Read the differences before you switch: {different} of {compared} calls differ."
    calls = counted(compared, "call")
    return f"No difference in {calls}: Nova chose only what this worker could have."
