"""Runs the benchmarks, prints each figure beside its target, and exits 1 if one is missed."""

import argparse
import sys

from benchmarks import (
    every_command,
    failover,
    history,
    holds,
    in_the_engine,
    load,
    over_the_bus,
    packing,
    plans,
    regressions,
    rolls,
    seeing,
    working_cloud,
)
from tests.support.rabbitmq import RabbitMQ

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        working_cloud.on_sqlite,
        working_cloud.on_postgresql,
        working_cloud.on_mariadb,
        over_the_bus.large_fleet,
        over_the_bus.pinned,
        over_the_bus.nova_filter,
        over_the_bus.batch,
        over_the_bus.growth,
        regressions.last_release,
        history.why,
        holds.stack,
        holds.free_slots,
        holds.troubled_holds,
        failover.idle_room,
        failover.reserve_cost,
        in_the_engine.against_nova,
        in_the_engine.racks,
        in_the_engine.solvers,
        plans.drain,
        rolls.roll,
        plans.survive,
        plans.consolidate,
        plans.plans_of_last_release,
        plans.inventory,
        packing.packing,
        load.against_watcher,
        load.load_weigher,
        load.relieve_a_tenth,
        load.load_cost,
        seeing.counting_room,
        seeing.page,
        every_command.every_command,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    missed = False
    with RabbitMQ() as broker:
        for name in names:
            for result in BENCHMARKS[name](broker):
                print(result, flush=True)
                missed |= not result.is_met
    return missed


if __name__ == "__main__":
    sys.exit(main())
