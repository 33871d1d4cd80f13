"""The commands that only the practice cloud has, and its stand-ins for systemd's.

Each is a script that posts its words to this process, whose children the services are.
"""

import argparse
import contextlib
import sys
import threading
from multiprocessing.connection import Listener

from tests.practice.cloud import HOSTS
from tests.practice.controller import quoted, write_program
from tests.practice.units import Refused

_NO_EFFECT = "daemon-reload", "enable", "disable", "mask", "unmask"
_CALLER = """
import sys
from multiprocessing.connection import Client

try:
    cloud = Client(sys.argv[1])
except OSError:
    sys.exit("The practice cloud is not running. Start it with tools/practice-cloud.")
cloud.send(sys.argv[2:])
output, failure = cloud.recv()
print(output, end="")
sys.exit(failure)
"""


class _Parser(argparse.ArgumentParser):
    """Answers the caller, where argparse would print in this process and end it."""

    def error(self, message):
        raise Refused(f"{self.format_usage()}{message}")

    def print_help(self, file=None):
        raise Refused(self.format_help())


def systemctl(cloud, words):
    parser = _Parser("systemctl")
    parser.add_argument(
        "verb", choices=["start", "stop", "restart", "reload", "is-active", *_NO_EFFECT]
    )
    parser.add_argument("units", nargs="*")
    parser.add_argument("--now", action="store_true")
    given = parser.parse_intermixed_args(words)
    verb = {"enable": "start", "disable": "stop"}.get(given.verb) if given.now else given.verb
    if verb == "is-active":
        if not all(map(cloud.units.is_active, given.units)):
            raise Refused("inactive")
        return "active\n"
    if verb not in _NO_EFFECT:
        for unit in given.units:
            getattr(cloud.units, verb)(unit)
    return ""


def journalctl(cloud, words):
    parser = _Parser("journalctl")
    parser.add_argument("-u", "--unit", required=True)
    return cloud.units.log(parser.parse_args(words).unit)


def practice(cloud, words):
    parser = _Parser("practice")
    verbs = parser.add_subparsers(dest="verb", required=True)
    for verb in "power-off", "power-on":
        verbs.add_parser(verb).add_argument("host", choices=HOSTS)
    verbs.add_parser("busy").add_argument("servers", nargs="*")
    verbs.add_parser("reset").add_argument("--switched", action="store_true")
    given = parser.parse_args(words)
    match given.verb:
        case "power-off":
            cloud.services[given.host].kill()
        case "power-on":
            cloud.services[given.host].start()
        case "busy":
            names = {each["name"] for each in cloud.nova("GET", "/servers")["servers"]}
            if unknown := set(given.servers) - names:
                raise Refused(f"There is no server named {', '.join(sorted(unknown))}.")
            cloud.busy = set(given.servers)
        case "reset":
            cloud.reset(given.switched)
    return ""


COMMANDS = {command.__name__: command for command in (systemctl, journalctl, practice)}


@contextlib.contextmanager
def serving(cloud):
    """Put the commands in the cloud's `bin`, and answer them."""

    def answer(connection):
        with connection:
            name, *words = connection.recv()
            try:
                connection.send((COMMANDS[name](cloud, words), None))
            except Exception as error:
                connection.send(("", str(error)))

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=answer, args=[listener.accept()], daemon=True).start()

    with Listener(family="AF_UNIX") as listener:
        caller = f"{quoted(sys.executable)} -c {quoted(_CALLER)} {quoted(listener.address)}"
        for name in COMMANDS:
            write_program(cloud.root / "bin" / name, f'exec {caller} {name} "$@"')
        threading.Thread(target=accept, daemon=True).start()
        yield
