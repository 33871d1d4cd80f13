"""Fills in the page's template, and writes it to a file."""

import argparse
import base64
import hashlib
import importlib.resources
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from scheduler_worker.cmd.manage.flavors import room_in_words, size_in_words
from scheduler_worker.cmd.manage.listing import to_the_second
from scheduler_worker.cmd.manage.maintenance.listing import tally
from scheduler_worker.cmd.manage.report import attention, hosts
from scheduler_worker.cmd.manage.report.survey import Survey
from scheduler_worker.engine.filters.breaches import Standing
from scheduler_worker.model import progress
from scheduler_worker.model.amounts import all_needed
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.report import DISK_GB, HOST_STATES, MEMORY_MB
from scheduler_worker.model.text import counted, printable, some_of

_TEMPLATES = importlib.resources.files(__package__) / "templates"
# These commands can be asked about a fleet file, or about a fleet as it might be.
_TAKE_FLEET_FLAGS = "plan", "survive", "explain", "host list", "group list"


class Origin(NamedTuple):
    """Where the fleet came from. By default, it is a worker's, unchanged."""

    file: str = ""
    # This sentence says what was changed.
    what_if: str = ""
    flags: Sequence[str] = ()

    def command(self, arguments: str) -> str:
        """Returns a command that asks about the same fleet, or "" if there is none."""
        if self.flags and arguments.startswith(_TAKE_FLEET_FLAGS):
            return f"scheduler-manage {arguments} {shlex.join(self.flags)}"
        return "" if self.file else f"scheduler-manage {arguments}"


def path_for(text: str) -> Path:
    """Checks the name before the work is done, and so that a slip overwrites no other file."""
    if (path := Path(text)).suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .html")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no directory {str(path.parent)!r}")
    return path


def write(path: Path, survey: Survey, origin: Origin) -> None:
    template, style, script = (
        (_TEMPLATES / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    with progress.task("Writing the page"):
        html = (
            _environment()
            .from_string(template)
            .render(
                survey=survey,
                origin=origin,
                findings=attention.findings(survey),
                data=hosts.packed(survey),
                style=style,
                script=script,
                # The browser is told to run this script, and no other.
                script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            )
        )
    try:
        path.write_text(html, "utf-8")
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_spelt_out,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {"HOST_STATES": HOST_STATES, "size_in_words": size_in_words}
    environment.filters |= {
        "number": "{:,.0f}".format,
        "utc": lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC",
    }
    for each in (
        *(counted, some_of, all_needed, amount, tally, room_in_words, to_the_second),
        *(hosts_concerned, attention.explain_command, attention.survive_command),
    ):
        environment.filters[each.__name__] = each
    return environment


def amount(figure: float, resource: str) -> str:
    """Words the total of a whole cloud, in a unit that keeps it short."""
    if resource not in (MEMORY_MB, DISK_GB):
        return f"{figure:,.0f}"
    gib = figure / 1024 if resource == MEMORY_MB else figure
    return f"{gib:,.0f} GiB" if gib < 10_000 else f"{gib / 1024:,.1f} TiB"


def hosts_concerned(standing: Standing) -> list[str]:
    return sorted({node.host for uuid in standing.suspects for node in standing.members[uuid]})


def _spelt_out(value: Any) -> Any:
    """Control characters could reorder the text around a name. What is marked as safe is ours."""
    return printable(value) if type(value) is str else value
