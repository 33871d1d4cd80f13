"""The flags that say which fleet a question is about. `fleet_changes.py` acts on them."""

import argparse
from pathlib import Path

from scheduler_worker.cmd.manage.base import Arguments, counting_number, key_value
from scheduler_worker.cmd.manage.inputs.cells import decimal_number
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.value import LARGEST_FIGURE

NAMES = "--fleet, --add-hosts, --without or --ratio"


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("the fleet, and what-if changes to it")
    flags.add_argument(
        "--fleet", metavar="FILE", help="Hosts as for `simulate`, in place of a worker's."
    )
    for flag, metavar, kind, text in (
        ("--add-hosts", "N", counting_number, "Suppose N more hosts, which are empty."),
        ("--like", "HOST", str, "The host that those are copies of, in its rack and zone."),
        ("--into", "KEY=VALUE", key_value, "Put the new hosts elsewhere, as in rack=r31."),
        (
            "--without",
            "HOST|KEY=VALUE",
            str,
            "Suppose that these hosts are gone, together with their instances.",
        ),
        (
            "--ratio",
            "CLASS=RATIO",
            _ratio,
            "Suppose this allocation ratio on every host, whatever it reports, as in VCPU=8.",
        ),
    ):
        help = f"{text} May be repeated."
        flags.add_argument(flag, metavar=metavar, type=kind, action="append", default=[], help=help)


def has_changes(args: Arguments) -> bool:
    return bool(args.add_hosts or args.like or args.into or args.without or args.ratio)


def is_supposed(args: Arguments) -> bool:
    """Tells whether the question is about any other fleet than the real one, as it is now."""
    return bool(args.fleet) or has_changes(args)


def as_typed(args: Arguments) -> list[str]:
    """Returns the flags that put another question to the same fleet, with the file's bare name."""
    flags = [("--fleet", Path(args.fleet).name)] if args.fleet else []
    for count, name in zip(args.add_hosts, args.like, strict=True):
        flags += [("--add-hosts", str(count)), ("--like", name)]
    flags += [("--into", "=".join(each)) for each in args.into]
    flags += [("--without", each) for each in args.without]
    flags += [("--ratio", f"{resource}={ratio:g}") for resource, ratio in args.ratio]
    return [word for flag in flags for word in flag]


def _ratio(text: str) -> tuple[str, float]:
    resource, value = key_value(text)
    try:
        ratio = decimal_number(resource, value)
    except InvalidRequest as fault:
        raise argparse.ArgumentTypeError(str(fault)) from None
    if not 0 < ratio <= LARGEST_FIGURE:
        raise argparse.ArgumentTypeError(f"{resource}: {value} is out of range for a ratio")
    return resource.strip().upper(), ratio
