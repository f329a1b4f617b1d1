"""What works on the device, but makes a learner wait for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensordict.nn import ProbabilisticTensorDictModule
from torchrl.modules import TanhNormal

from .._acting.preserve import walk
from .report import Finding


def advise(policy: Any) -> Iterator[Finding]:
    """Each place where `policy` makes every minibatch wait."""
    if hasattr(TanhNormal.__init__, "__wrapped__"):  # The switch is on.
        return
    for name, node in walk(policy, "policy"):
        if isinstance(node, ProbabilisticTensorDictModule) and node.distribution_class is TanhNormal:
            cause = (
                "TanhNormal checks its bounds on the device whenever it is built, so each minibatch waits 2 to 4 times."
            )
            yield Finding("waits", name, cause, "mps_transforms.install()  # They are then checked on the CPU.")
