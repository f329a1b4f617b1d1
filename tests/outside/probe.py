"""usage: probe.py REPORT stock|run PROGRAM ARGS...   Runs a program on the software device, and writes its counts."""

import atexit
import json
import sys
from pathlib import Path

import softmps

from mps_transforms._cli.main import main
from mps_transforms._cli.run import run_program
from mps_transforms._switch.start import after_import


def count_waits(cls, waits):
    stock = cls.__iter__

    def counting(self):
        batches = stock(self)
        while True:
            with softmps.traffic() as spent:
                batch = next(batches, stock)
            if batch is stock:
                return
            waits.append(spent["waits"])
            yield batch

    cls.__iter__ = counting


if __name__ == "__main__":
    report, way, program, *arguments = sys.argv[1:]
    waits = []
    for module, name in (
        ("torchrl.collectors", "BaseCollector"),
        ("mps_transforms._collector.base", "CurrentCollector"),
    ):
        after_import(module, lambda module=module, name=name: count_waits(getattr(sys.modules[module], name), waits))
    atexit.register(lambda: Path(report).write_text(json.dumps(softmps.counters() | {"batch_waits": waits[-1:]})))
    sys.exit(main(["run", program, *arguments]) if way == "run" else run_program(program, arguments, False))
