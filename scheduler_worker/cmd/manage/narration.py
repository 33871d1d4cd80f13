"""Puts a worker's answers to `explain` and `why` into lines for people to read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from scheduler_worker.cmd.manage.tables import columns
from scheduler_worker.engine.filters.spelling import Suggestion, did_you_mean
from scheduler_worker.model.holds import kept_by
from scheduler_worker.model.text import some_of

Json = Mapping[str, Any]

_NAMED_HOSTS = 10


def narrate(explanation: Json) -> list[str]:
    """Returns the lines that `explain` prints."""
    sections = [
        _outcome(explanation),
        _steps(explanation["steps"]),
        _ranking(explanation["ranking"]),
        _nearest_misses(explanation["nearest_misses"]),
        _remedies(explanation),
        _holds(explanation),
        *(_verdict_on(node, explanation["ranking"]) for node in explanation["named"]),
        (f"No enabled plug-in is known to read the hint {h}." for h in explanation["unread_hints"]),
    ]
    return _paragraphs(sections)


def narrate_decision(decision: Json, asked: str) -> list[str]:
    """Returns the lines that `why` prints for a decision. `asked` is the id that was looked up."""
    hosts, uuids = decision["selected"], decision["instance_uuids"]
    outcome = f" on {some_of(hosts, _NAMED_HOSTS)}." if hosts else f": {decision['reason']}"
    heading = [
        f"{decision['time']}, request {decision['request_id'] or 'without an id'}",
        decision["outcome"].capitalize() + outcome,
    ]
    if len(hosts) > 1 and asked in uuids:
        at = uuids.index(asked)
        heading.append(f"This is instance {at + 1}, on {hosts[at]}. What follows is of the first.")
    if decision["is_shadow"]:
        heading.append("That was only a shadow's decision: nova-scheduler's may have differed.")
    return _paragraphs(
        [heading, _steps(decision["steps"]), _ranking(decision["ranking"]), _holds(decision)]
    )


def _paragraphs(sections: Iterable[Iterable[str]]) -> list[str]:
    paragraphs = [lines for section in sections if (lines := list(section))]
    return [line for lines in paragraphs for line in ("", *lines)][1:]


def _outcome(explanation: Json) -> Iterator[str]:
    if explanation["refusal"] is None:
        yield f"The request would be placed on {some_of(explanation['selected'], _NAMED_HOSTS)}."
    elif fitting := explanation["fitting"]:
        yield f"The request would be refused: there is room for only {fitting} of its instances."
        yield f"What follows is about instance {fitting + 1}."
    elif explanation["steps"]:
        suggestions = (Suggestion(**each) for each in explanation["suggestions"])
        yield f"The request would be refused.{did_you_mean(suggestions)}"
    else:
        yield f"The request would be refused: {explanation['refusal']}"
    if never := explanation.get("never_fits"):
        yield never


def _steps(steps: Sequence[Json]) -> Iterator[str]:
    if not steps:
        return
    rows = [("all", steps[0]["before"], "")]
    for step in steps:
        if removed := step["before"] - step["after"]:
            rows.append((step["name"], step["after"], f"-{removed}"))
    yield "Hosts left after each step that removed any:"
    yield from columns(rows, "<>>")


def _ranking(ranking: Sequence[Json]) -> Iterator[str]:
    if not ranking:
        return
    weighers = [
        name for name in ranking[0]["weights"] if any(node["weights"][name] for node in ranking)
    ]
    loads = ["load", "expected_load"] if any("load" in node for node in ranking) else []
    rows = [
        (
            _name(node),
            *(f"{node[name]:.0f}%" if name in node else "unknown" for name in loads),
            *(f"{x:.3f}" for x in (node["weight"], *map(node["weights"].get, weighers))),
        )
        for node in ranking
    ]
    headings = "host", *(name.removesuffix("_load") for name in loads), "weight", *weighers
    yield "Best hosts, with each weigher's share:"
    yield from columns([headings, *rows], "<" + ">" * len(headings[1:]), has_heading=True)


def _nearest_misses(misses: Sequence[Json]) -> Iterator[str]:
    if misses:
        yield "Nearest misses:"
        yield from (f"  {_miss(miss)}" for miss in misses)


def _remedies(explanation: Json) -> Iterator[str]:
    rows = [
        (each["step"], _miss(each["nearest"]) if each["nearest"] else each["requirement"])
        for each in explanation["relaxations"]
    ]
    if rows:
        yield "To make it fit, get past any one of these steps:"
        yield from columns(rows, "<<")
    elif explanation["nearest_misses"]:
        yield "Dropping a single constraint would not be enough."


def _holds(explanation: Json) -> Iterator[str]:
    if names := explanation.get("holds"):
        yield kept_by(names)


def _verdict_on(node: Json, ranking: Sequence[Json]) -> Iterator[str]:
    """Says why a node of the host that --host names is refused, or how it ranks."""
    if "reasons" in node:
        yield f"{_name(node)} is refused:"
        yield from (f"  {each['step']}: {each['reason']}" for each in node["reasons"])
        return
    yield f"{_name(node)} passes, and ranks {node['rank']} with weight {node['weight']:.3f}."
    if ranking and node["rank"] > 1:
        best = ranking[0]
        gaps = {name: best["weights"][name] - share for name, share in node["weights"].items()}
        losses = [f"{name} by {gap:.3f}" for name, gap in _largest_first(gaps) if gap > 0]
        how = f"on {', '.join(losses)}" if losses else "only in the tie-break"
        yield f"  It loses to {_name(best)} {how}."


def _largest_first(figures: Mapping[str, float]) -> list[tuple[str, float]]:
    return sorted(figures.items(), key=lambda item: -item[1])


def _miss(miss: Json) -> str:
    return f"{_name(miss)}: {'; '.join(each['reason'] for each in miss['reasons'])}"


def _name(node: Json) -> str:
    nodename = other_nodename(node["host"], node["nodename"])
    return f"{node['host']} ({nodename})" if nodename else str(node["host"])


def other_nodename(host: str, nodename: str) -> str | None:
    """Returns a node's own name only if that says more than its host's does."""
    return None if host in (nodename, nodename.partition(".")[0]) else nodename
