"""What works on the device, but makes a learner wait for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensordict.nn import ProbabilisticTensorDictModule
from torchrl.modules import TanhNormal

from .preserve import walk
from .report import Finding

_SQUASHED = """\
class Squashed(torch.distributions.TransformedDistribution):
    def __init__(self, loc, scale, low=-1.0, high=1.0):  # Numbers, or tensors on the device.
        normal = torch.distributions.Independent(torch.distributions.Normal(loc, scale), 1)
        stretch = torch.distributions.AffineTransform((high + low) / 2, (high - low) / 2)
        super().__init__(normal, [torchrl.modules.distributions.continuous.SafeTanhTransform(), stretch])
        self.deterministic_sample = stretch(loc.tanh())

{name}.distribution_class = Squashed"""


def advise(policy: Any) -> Iterator[Finding]:
    """Each place where `policy` makes every minibatch wait."""
    for name, node in walk(policy, "policy"):
        is_sampler = isinstance(node, ProbabilisticTensorDictModule) and node.distribution_class is TanhNormal
        if is_sampler and set(node.distribution_kwargs) <= {"low", "high"} and set(node.dist_keys) == {"loc", "scale"}:
            cause = (
                "TanhNormal reads its bounds back from the device whenever it is built, so each minibatch waits 2 to "
                "4 times. The same distribution from PyTorch's parts takes its bounds as numbers, and never waits."
            )
            yield Finding("waits", name, cause, _SQUASHED.format(name=name))
