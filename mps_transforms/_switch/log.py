"""The log of the switch, that is, of the hooks that `install()` puts on TorchRL.

The switch *takes over* an env, a collector or a buffer that wouldn't work on `mps` as it is, and says so here. Each
message appears once for the program and all of its child processes together. This module imports no PyTorch.
"""

from __future__ import annotations

import hashlib
import logging
from enum import Enum
from pathlib import Path

# What changes for each kind of object when it is taken over. Each text ends a sentence in `Log.note`.
_EFFECTS = {
    "env": "the simulator and its transforms run on the CPU, and the data is float32 on mps",
    "collector": "it acts with current weights, on the CPU where it can, and moves each batch once",
    "replay buffer": "frames are kept on the CPU, and each sample is moved once",
    "evaluator": "it runs a copy of the policy on the CPU",
    "trainer": "batches and samples go to the loss module's device",
}
_USED_MPS = "used"


class Log:
    """Logs each message once. The processes share `folder`, where an empty marker file records each event."""

    def __init__(self) -> None:
        self.open(None)

    def open(self, folder: Path | None) -> None:
        """Start afresh with `folder`. `None` means that the switch is off, and `is_first` is then always false."""
        self.folder = folder
        self._seen_markers: set[str] = set()

    def is_first(self, marker: str) -> bool:
        """Record the event named `marker`, and return whether no process had recorded it before."""
        if self.folder is None or marker in self._seen_markers:
            return False
        self._seen_markers.add(marker)
        try:
            (self.folder / marker).touch(exist_ok=False)
        except OSError:  # Another process was first, or the parent has ended and removed the folder.
            return False
        return True

    def say(self, text: str) -> None:
        logging.getLogger("mps_transforms").warning("mps-transforms: %s", text)

    def say_once(self, text: str) -> None:
        """Log `text` unless some process has logged it already."""
        marker = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        if self.is_first(marker):
            self.say(text)

    def report_takeover(self, kind: str, taken_over: object, reason: Enum) -> None:
        """Log why an object is taken over, once for each `kind` and `reason`. `kind` is a key of `_EFFECTS`."""
        self.record_mps_use()
        if self.is_first(f"{kind}.{reason.name}"):
            self.say(f"{type(taken_over).__name__}: {reason.value}, so {_EFFECTS[kind]}.")

    def record_mps_use(self) -> None:
        """Record that the program has used `mps`. `mps-transforms run` warns about a program that never does."""
        self.is_first(_USED_MPS)

    def is_unused(self) -> bool:
        """Whether the switch is on, and no process has recorded a use of `mps`."""
        return self.folder is not None and not (self.folder / _USED_MPS).exists()


log = Log()
