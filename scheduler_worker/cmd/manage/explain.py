"""The command `scheduler-manage explain`."""

import argparse

from scheduler_worker.cmd.manage import placing
from scheduler_worker.cmd.manage.base import Arguments, Narrated, Row
from scheduler_worker.cmd.manage.decisions import id_of
from scheduler_worker.cmd.manage.fleet_flags import is_supposed
from scheduler_worker.cmd.manage.inputs.requests import missing_size
from scheduler_worker.cmd.manage.narration import narrate
from scheduler_worker.cmd.manage.questions import Question
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, connect


class Explain(Question, Narrated):
    """Say where a request would go and why, or why it cannot be placed. Claims nothing.

    With `--instance` and no sizes, the request is that instance's latest in the history. With
    credentials, the instance may then be given by its name.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--host", help="Also say why this host is refused, or loses.")
        placing.add_refused(parser)

    def lines(self, args: Arguments) -> list[str]:
        return narrate(self.fields(args))

    def fields(self, args: Arguments) -> Row:
        explanation = self._explanation(args)
        self.report_unknowns(explanation.get("doubts", ()))
        return explanation

    def _explanation(self, args: Arguments) -> Row:
        lacks_size = not placing.gives_a_request(args) and missing_size(
            placing.flagged_fields(args)
        )
        if args.refused:
            placing.check_refused_stands_alone(args)
            # A worker remembers its latest refusals, even if the history is off.
            if not is_supposed(args):
                id = id_of(self.app, args.refused)
                with connect(self.app, DECISION_SECONDS) as workers:
                    if explanation := workers.explain_refusal(id, args.host):
                        return explanation
            request = placing.refused_request(self.app, args.refused)
        elif args.instance_uuids and lacks_size:
            request = placing.stored_request(self.app, args)
        else:
            request = placing.request_from(args)
        with self.answerer(args) as answerer:
            return answerer.explain(host=args.host, **request)
