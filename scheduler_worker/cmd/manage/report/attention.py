"""Picks what needs attention now out of a survey, and says what to do about each."""

import shlex
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, get_args

from scheduler_worker.cmd.manage.hosts import is_overfull
from scheduler_worker.cmd.manage.maintenance.listing import tally
from scheduler_worker.cmd.manage.report.survey import Json, Survey
from scheduler_worker.model.text import counted, some_of

Level = Literal["urgent", "warning", "note"]

_HOSTS_IN_A_COMMAND = 3


class Finding(NamedTuple):
    level: Level
    headline: str
    detail: str = ""
    # These are the arguments of a `scheduler-manage` command that says more, and changes nothing.
    command: str = ""
    # The page's search for this finds the hosts concerned.
    search: str = ""


def findings(survey: Survey) -> list[Finding]:
    """The most pressing come first."""
    checks = _workers, _hosts, _failures, _groups, _room, _refusals, _maintenance, _unknowns
    found = [finding for check in checks for finding in check(survey)]
    return sorted(found, key=lambda each: get_args(Level).index(each.level))


def _workers(survey: Survey) -> Iterator[Finding]:
    if survey.live and (problems := survey.live.problems):
        yield Finding("urgent", "The scheduler has a problem.", " ".join(problems), "status")


def _hosts(survey: Survey) -> Iterator[Finding]:
    def those(is_meant: Callable[[Json], bool]) -> list[str]:
        return list(dict.fromkeys(row["host"] for row in survey.rows if is_meant(row)))

    if down := those(lambda row: row["state"] == "down"):
        instances = sum(row["instances"] for row in survey.rows if row["state"] == "down")
        can_evacuate = instances and len(down) <= _HOSTS_IN_A_COMMAND
        yield Finding(
            "urgent" if instances else "warning",
            f"{_are(down, 'host')} down, with {counted(instances, 'instance')}.",
            some_of(down),
            f"plan evacuate {shlex.join(down)}" if can_evacuate else "host list --state down",
            "state=down",
        )
    if stale := those(lambda row: row["state"] == "stale"):
        headline = f"There is no recent news of {counted(len(stale), 'host')}."
        yield Finding("warning", headline, some_of(stale), "host list --state stale", "state=stale")
    if hot := those(lambda row: row["is_hot"]):
        headline = f"{_are(hot, 'host')} hot, at over {survey.hot_percent:g}% CPU."
        yield Finding("warning", headline, some_of(hot), "plan relieve", "hot=yes")
    if over := those(is_overfull):
        headline = f"{_are(over, 'host')} filled beyond the allocation ratio."
        command = "host list --where overfull=yes"
        yield Finding("warning", headline, some_of(over), command, "overfull=yes")
    if disabled := [row for row in survey.rows if row["state"] == "disabled"]:
        reasons = list(dict.fromkeys(f"{x['host']} ({x['why_not_up']})" for x in disabled))
        headline, command = f"{_are(reasons, 'host')} disabled.", "host list --state disabled"
        yield Finding("note", headline, some_of(reasons, 3), command, "state=disabled")


def _failures(survey: Survey) -> Iterator[Finding]:
    scope, domains, tried, losses, _, outside = survey.survival
    command = survive_command(scope)
    is_short = bool(survey.reserve and survey.reserve.short_domains)
    effect = " The reserve is short, so hosts that those could use take no new instance." * (
        is_short and survey.is_reserve_kept
    )
    if losses:
        worst, names = losses[0], some_of([each.domain for each in losses])
        yield Finding(
            "urgent" if effect else "warning",
            f"{counted(len(losses), scope)} cannot be lost: {names}.",
            f"If {worst.domain} failed, {worst.total:,} of its "
            f"{counted(worst.running, 'instance')} could not be built again elsewhere.{effect}",
            command,
            f"{scope}={worst.domain}",
        )
    elif is_short and (reserve := survey.reserve):
        detail = (
            f"If {reserve.worst_domain} failed, there would be no room for "
            f"{reserve.short_instances:,} of its instances.{effect}"
        )
        yield Finding("urgent", "The reserve for failures is short.", detail, "plan repair")
    if tried < domains:
        headline = f"There was time to try the loss of only {tried:,} of {counted(domains, scope)}."
        yield Finding("warning", headline, command=command)
    if outside:
        headline = f"{_are(outside, 'host')} in no {scope}, and might not be safe to lose."
        yield Finding("warning", headline, some_of(outside), survive_command("host"))


def survive_command(scope: str) -> str:
    return f"survive --scope {shlex.quote(scope)}"


def _groups(survey: Survey) -> Iterator[Finding]:
    if names := [each.name or each.uuid for each in survey.misplaced]:
        headline = f"{_are(names, 'instance')} outside the zone that was asked for."
        yield Finding("warning", headline, some_of(names, 3), "plan repair")
    if ids := [each.group.id for each in survey.broken_groups]:
        headline = f"{_are(ids, 'server group')} broken."
        yield Finding("warning", headline, some_of(ids, 3), "plan repair")


def _room(survey: Survey) -> Iterator[Finding]:
    if full := [each["flavor"] for each in survey.room if not each["instances"]]:
        headline = f"There is no room for {counted(len(full), 'flavor')}."
        yield Finding("warning", headline, some_of(full))
    if short := [hold["name"] for hold in survey.holds if hold["short"]]:
        yield Finding(
            "warning", f"{_are(short, 'hold')} short of room.", some_of(short), "hold list"
        )


def _refusals(survey: Survey) -> Iterator[Finding]:
    if not (live := survey.live):
        return
    if live.failures:
        headline = f"{counted(live.failures, 'request')} failed lately, with no decision."
        yield Finding("warning", headline, command="history list --outcome failed")
    if live.refusals:
        count, commonest = sum(each.count for each in live.refusals), live.refusals[0]
        yield Finding(
            "warning",
            f"The scheduler has refused {counted(count, 'request')} lately.",
            f"Most often it was for {commonest.flavor}.",
            explain_command(commonest.latest),
        )


def explain_command(decision: Json) -> str:
    return f"explain --refused {shlex.quote(decision['instance_uuids'][0])}"


def _maintenance(survey: Survey) -> Iterator[Finding]:
    for run in survey.live.runs if survey.live else ():
        state = "is under way" if run["command"] else "has stopped before its end"
        yield Finding(
            "urgent" if run["failed"] else "note" if run["command"] else "warning",
            f"The maintenance run {run['name']} {state}.",
            tally([each["state"] for each in run["progress"]]),
            f"maintenance show {shlex.quote(run['name'])}",
        )


def _unknowns(survey: Survey) -> Iterator[Finding]:
    if survey.unknowns:
        headline = "Some facts are lacking, so groups and failures may be worse than shown."
        yield Finding("warning", headline, " ".join(survey.unknowns))


def _are(things: list[str], noun: str) -> str:
    return f"{counted(len(things), noun)} {'is' if len(things) == 1 else 'are'}"
