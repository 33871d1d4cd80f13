"""The long form of the fault run: python -m tests.faults --seconds 300"""

import argparse
import contextlib
import logging
import sys
import tempfile
from pathlib import Path

from tests.faults.run import FaultRun
from tests.support.databases import MariaDB, PostgreSQL
from tests.support.rabbitmq import RabbitMQ

DATABASES = {"sqlite": contextlib.nullcontext, "postgresql": PostgreSQL, "mariadb": MariaDB}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults")
    parser.add_argument("--seconds", type=float, default=300, help="start no new round after this")
    parser.add_argument("--database", choices=DATABASES, default="postgresql")
    parser.add_argument("--quorum", action="store_true", help="use quorum queues")
    parser.add_argument("--no-reserve", action="store_true", help="keep no room for a failure")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    # The callers' library logs every lost connection.
    logging.disable(logging.CRITICAL)
    with (
        tempfile.TemporaryDirectory() as directory,
        RabbitMQ() as broker,
        DATABASES[given.database]() as database,
    ):
        run = FaultRun(
            broker,
            database,
            Path(directory),
            quorum=given.quorum,
            seed=given.seed,
            reserve=not given.no_reserve,
        )
        outcome = run.run(given.seconds)
    print(outcome)
    return 0 if outcome.is_clean else 1


sys.exit(main())
