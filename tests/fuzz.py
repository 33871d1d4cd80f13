"""A coverage-guided run of the checks in `tests.support.damage`. Takes libFuzzer's arguments."""

import json
import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["scheduler_worker"]):
    from tests.support import damage


def run_one(target, data):
    source = atheris.FuzzedDataProvider(data)

    def choose(count):
        return source.ConsumeIntInRange(0, count - 1)

    text, number = source.ConsumeUnicode(choose(40)), source.ConsumeInt(1 + choose(8))
    own = [text, [text], {text: text}, number, str(number), source.ConsumeFloat()]
    junk, raw = damage.JUNK + 4 * own, [*damage.BYTES, *5 * [source.ConsumeBytes(choose(20))]]

    def spoilt(samples):
        return damage.damaged(choose, samples, junk)

    def file(samples, table):
        if choose(2):
            return json.dumps(spoilt(samples)).encode()
        return damage.damaged_text(choose, table if choose(3) else json.dumps(samples[0]), raw)

    match choose(4):
        case 0:
            target.check_report(spoilt(damage.REPORTS))
        case 1:
            target.check_call(spoilt(damage.CALLS))
        case 2:
            target.check_fleet(file(damage.FLEETS, damage.FLEET_TABLE.format("a")))
        case 3:
            target.check_requests(file(damage.REQUEST_LINES, damage.REQUEST_TABLE))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        target = damage.Target(Path(directory))
        atheris.Setup(sys.argv, lambda data: run_one(target, data))
        atheris.Fuzz()
