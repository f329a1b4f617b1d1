"""Where the switch has stepped in."""

from __future__ import annotations

import logging
from multiprocessing import heap
from typing import Any

_LINES = {
    "env": "the simulator and its transforms run on the CPU, and the data is float32 on mps",
    "collector": "it acts with current weights, on the CPU where it can, and moves each batch once",
    "replay buffer": "frames are kept on the CPU, and each sample is moved once",
    "evaluator": "it runs a copy of the policy on the CPU",
    "trainer": "batches and samples go to the loss module's device",
}
_BITS = {kind: 1 << index for index, kind in enumerate([*_LINES, "network"])}


class Record:
    """The kinds of object that have asked for `mps`, in this process and those that it starts."""

    def __init__(self) -> None:
        self.memory: Any = None

    def start(self) -> None:
        """Take a byte of shared memory. A `RawValue` would share its file with the program's, and a spawn fail."""
        self.memory = self.memory or heap.Arena(1)

    def is_empty(self) -> bool:
        return self.memory is not None and not self.memory.buffer[0]

    def note(self, kind: str, example: object) -> None:
        """Log a line if `example` is the first of its kind, while the switch is on."""
        if self.memory is not None and not self.memory.buffer[0] & _BITS[kind]:
            self.memory.buffer[0] |= _BITS[kind]
            if kind in _LINES:
                name = (example if isinstance(example, type) else type(example)).__name__
                logging.getLogger("mps_transforms").warning("mps-transforms: %s: %s.", name, _LINES[kind])


record = Record()
