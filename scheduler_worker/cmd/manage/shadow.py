"""The command `scheduler-manage shadow report`."""

import argparse
from collections.abc import Iterator

from scheduler_worker.cmd.manage.base import Arguments, Narrated, Row
from scheduler_worker.cmd.manage.history import add_since
from scheduler_worker.cmd.manage.tables import columns
from scheduler_worker.cmd.manage.workers import connect
from scheduler_worker.conf.history import shadow_topic

_DIFFERENCES_SHOWN = 20


class ShadowReport(Narrated):
    """Compare the shadow's decisions with nova-scheduler's, and say why they differ."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add_since(parser)

    def fields(self, args: Arguments) -> Row:
        with connect(self.app, topic_of=shadow_topic) as workers:
            return workers.shadow_report(args.since)

    def lines(self, args: Arguments) -> Iterator[str]:
        fields = self.fields(args)
        yield f"Calls: {fields['calls']}"
        verdicts = "same", "tied", "different", "unknown"
        yield from columns([(verdict, fields[verdict]) for verdict in verdicts], "<>")
        if times := fields["decision_ms"]:
            yield "Our decisions, in ms: " + ", ".join(f"{name} {x}" for name, x in times.items())
        if differences := fields["differences"]:
            yield ""
            yield "The latest differences (-f json has more):"
        for each in differences[-_DIFFERENCES_SHOWN:]:
            ours, theirs = each["ours"] or "refused", each["theirs"] or "refused"
            yield f"  {each['instance']}: ours {ours}, Nova's {theirs}"
            yield f"    {each['reason']}"
        yield ""
        yield fields["verdict"]
