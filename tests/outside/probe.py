"""usage: probe.py REPORT stock|run PROGRAM ARGS...   Runs a program on the software device, and writes its counts."""

import atexit
import json
import sys
from collections import deque
from pathlib import Path
from types import FunctionType

import softmps

from mps_transforms._cli.main import main
from mps_transforms._cli.run import run_program
from mps_transforms._switch.start import after_import


def count_waits(cls, waits, paths):
    stock = cls.__iter__

    def counting(self):
        batches = stock(self)
        while True:
            with softmps.traffic() as spent:
                batch = next(batches, stock)
            if batch is stock:
                return
            waits.append(spent["waits"])
            paths[:] = paths or [self.path() if hasattr(self, "path") else "a stock collector"]
            yield batch

    # Under the library's name, since a user's patch of a collector would keep it off the lean path.
    names = globals() | {"__name__": "mps_transforms.probe"}
    cls.__iter__ = FunctionType(counting.__code__, names, closure=counting.__closure__)


if __name__ == "__main__":
    report, way, program, *arguments = sys.argv[1:]
    seen = {"batch_waits": deque(maxlen=1), "paths": []}
    for module, name in (
        ("torchrl.collectors", "BaseCollector"),
        ("mps_transforms._collectors.base", "CurrentCollector"),
    ):
        after_import(module, lambda at=module, name=name: count_waits(getattr(sys.modules[at], name), *seen.values()))
    atexit.register(lambda: Path(report).write_text(json.dumps(softmps.counters() | seen, default=list)))
    sys.exit(main(["run", program, *arguments]) if way == "run" else run_program(program, arguments, False))
