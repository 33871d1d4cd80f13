"""Start the practice cloud in build/practice, and keep it running until Ctrl-C."""

import argparse
import contextlib
import fcntl
import os
import shutil
import signal
import sys

from tests.practice.cloud import PracticeCloud
from tests.practice.commands import serving
from tests.support.project import TOP
from tests.support.servers import NotInstalled, find_program

ROOT = TOP / "build/practice"


def main():
    parser = argparse.ArgumentParser("tools/practice-cloud", description=__doc__)
    parser.add_argument(
        "--switched",
        action="store_true",
        help="Start with scheduler-nova in nova-scheduler's place.",
    )
    is_switched = parser.parse_args().switched
    for each in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(each, signal.default_int_handler)
    # oslo.config and the SDK read these, so those of a real cloud would reach our services.
    for name in [name for name in os.environ if name.startswith("OS_")]:
        del os.environ[name]
    ROOT.parent.mkdir(exist_ok=True)
    with open(ROOT.with_suffix(".lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("A practice cloud is already running from this checkout.")
        shutil.rmtree(ROOT, ignore_errors=True)
        run(is_switched)


def run(is_switched):
    find_program("prometheus")
    print("Starting Nova, Placement and Keystone. This takes a few minutes.", flush=True)
    with PracticeCloud(ROOT) as cloud, serving(cloud):
        cloud.start_everything()
        cloud.reset(is_switched)
        print("The cloud is up, until you press Ctrl-C. In another terminal, run:\n")
        print(f"    source {ROOT}/env", flush=True)
        signal.pause()


if __name__ == "__main__":
    try:
        with contextlib.suppress(KeyboardInterrupt):
            main()
    except NotInstalled as missing:
        sys.exit(f"{missing}. On Debian: apt-get install rabbitmq-server prometheus sqlite3")
