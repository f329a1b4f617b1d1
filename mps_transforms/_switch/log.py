"""Where the switch has stepped in and why, for this process and all that it starts. This imports no PyTorch."""

from __future__ import annotations

import contextlib
import hashlib
import logging
from enum import Enum
from pathlib import Path

_EFFECTS = {
    "env": "the simulator and its transforms run on the CPU, and the data is float32 on mps",
    "collector": "it acts with current weights, on the CPU where it can, and moves each batch once",
    "replay buffer": "frames are kept on the CPU, and each sample is moved once",
    "evaluator": "it runs a copy of the policy on the CPU",
    "trainer": "batches and samples go to the loss module's device",
}


class Log:
    """Says each thing once. An empty file in `folder`, which the processes share, marks what has been said."""

    def __init__(self) -> None:
        self.open(None)

    def open(self, folder: Path | None) -> None:
        """Start afresh. With no folder the switch is off, and nothing is said."""
        self.folder, self._known = folder, set[str]()

    def is_first(self, mark: str) -> bool:
        """Whether no process has asked about `mark` before."""
        if self.folder is not None and mark not in self._known:
            self._known.add(mark)
            with contextlib.suppress(OSError):
                (self.folder / mark).touch(exist_ok=False)
                return True
        return False

    def say(self, text: str) -> None:
        logging.getLogger("mps_transforms").warning("mps-transforms: %s", text)

    def say_once(self, text: str) -> None:
        """Say `text` unless a process has said it already."""
        if self.is_first(hashlib.sha256(text.encode(errors="replace")).hexdigest()):
            self.say(text)

    def note(self, kind: str, example: object, reason: Enum) -> None:
        """Say that `example` is taken over, if it is the first of its kind with this reason."""
        self.note_use()
        if self.is_first(f"{kind}.{reason.name}"):
            self.say(f"{type(example).__name__}: {reason.value}, so {_EFFECTS[kind]}.")

    def note_use(self) -> None:
        """Remember that the program has used `mps`."""
        self.is_first("used")

    def is_unused(self) -> bool:
        return self.folder is not None and not (self.folder / "used").exists()


log = Log()
