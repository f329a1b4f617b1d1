"""The two kinds of action: TorchRL's distribution to act with, and the same one on plain tensors to learn with.

A `TanhNormal` waits for the device whenever it is built, and `ClipPPOLoss` when it checks a discrete entropy.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import NestedKey
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.functional import softplus
from torchrl.data import Bounded, OneHot, TensorSpec
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, TanhNormal

from .settings import Settings

_EDGE = 1 - 1e-6  # Where TanhNormal stops short of its bounds.


class Continuous:
    """A bounded vector, from a `TanhNormal`."""

    def __init__(self, spec: Bounded, device: torch.device) -> None:
        self._low, self._high = (end.to(device) for end in spec.space)
        self._middle, self._reach = (self._high + self._low) / 2, (self._high - self._low) / 2
        self._constant = (self._reach * 4 * math.sqrt(2 * math.pi)).log().sum().item()

    def network(self, features: int, settings: Settings) -> nn.Module:
        size, hidden = len(self._low), list(settings.hidden)
        if settings.is_wide:  # A scale that depends on the state shrinks too soon at this preset's rate.
            return nn.Sequential(MLP(features, size, num_cells=hidden), AddStateIndependentNormalScale(size))
        return nn.Sequential(MLP(features, 2 * size, num_cells=hidden), NormalParamExtractor())

    def actor(self, net: nn.Module, inputs: list[NestedKey]) -> TensorDictModuleBase:
        return _sampling(net, inputs, ["loc", "scale"], TanhNormal, {"low": self._low, "high": self._high})

    def likeliest(self, outputs: tuple[Tensor, Tensor]) -> Tensor:
        loc = outputs[0]
        return self._middle.to(loc.device) + self._reach.to(loc.device) * loc.tanh()

    def prepare(self, action: Tensor, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """What `judge` takes for `action`, and `log_prob` less the terms that no weight affects."""
        draw = ((action - self._middle) / self._reach).clamp(-_EDGE, _EDGE).atanh()
        return draw, log_prob + 2 * _half_log_slope(draw).sum(-1) + self._constant

    def judge(self, outputs: tuple[Tensor, Tensor], draw: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each action, on the scale of `prepare`, and the mean entropy by one sample each."""
        loc, scale = outputs
        log_scale, distance, noise = scale.log(), (draw - loc) / scale, torch.randn_like(loc)
        log_prob = -log_scale.addcmul(distance, distance, value=0.5).sum(-1)
        spread = log_scale.add(_half_log_slope(loc.addcmul(scale, noise)), alpha=2).addcmul(noise, noise, value=0.5)
        return log_prob, spread.sum(-1).mean() + self._constant


class Discrete:
    """One choice, or several at once, each as a one-hot part of the action."""

    def __init__(self, spec: OneHot) -> None:
        self._shape = spec.shape  # Choices of one size have a row each.
        self._sizes = list(map(int, getattr(spec, "nvec", [spec.shape[-1]] * math.prod(spec.shape[:-1]))))

    def network(self, features: int, settings: Settings) -> nn.Module:
        return MLP(features, sum(self._sizes), num_cells=list(settings.hidden))

    def actor(self, net: nn.Module, inputs: list[NestedKey]) -> TensorDictModuleBase:
        if len(self._shape) == len(self._sizes) == 1:
            return _sampling(net, inputs, ["logits"], OneHotCategorical, {})
        return _sampling(net, inputs, ["logits"], Choices, {"sizes": self._sizes, "shape": self._shape})

    def likeliest(self, logits: Tensor) -> Tensor:
        return Choices(logits, self._sizes, self._shape).mode

    def prepare(self, action: Tensor, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """What `judge` takes for `action`, and `log_prob`."""
        return action.flatten(-len(self._shape)).float(), log_prob

    def judge(self, logits: Tensor, one_hot: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each action, and the mean entropy."""
        log_probs = Choices(logits, self._sizes, self._shape).log_probs()
        return (log_probs * one_hot).sum(-1), -(log_probs * log_probs.exp()).sum(-1).mean()


class Choices(torch.distributions.Distribution):
    """Independent choices, whose logits lie side by side in parts of these `sizes`. An action has this `shape`."""

    def __init__(self, logits: Tensor, sizes: list[int], shape: torch.Size) -> None:
        super().__init__(logits.shape[:-1], shape, validate_args=False)
        self._parts = logits.split(sizes, -1) if len(sizes) > 1 else [logits]

    def log_probs(self) -> Tensor:
        return _side_by_side([part.log_softmax(-1) for part in self._parts])

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.log_probs() * value.flatten(-len(self.event_shape))).sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._action([OneHotCategorical(logits=part).sample(sample_shape) for part in self._parts])

    @property
    def mode(self) -> Tensor:
        parts = [each.argmax(-1, True) == torch.arange(each.shape[-1], device=each.device) for each in self._parts]
        return self._action(parts).long()

    deterministic_sample = mode

    def _action(self, parts: list[Tensor]) -> Tensor:
        return _side_by_side(parts).unflatten(-1, self.event_shape)


Actions = Continuous | Discrete


def actions_of(spec: TensorSpec, device: torch.device) -> Actions:
    return Discrete(spec) if isinstance(spec, OneHot) else Continuous(spec, device)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def _sampling(
    net: nn.Module, inputs: list[NestedKey], keys: list[str], kind: type, options: dict[str, Any]
) -> TensorDictModuleBase:
    module = TensorDictModule(net, inputs, keys)
    return ProbabilisticActor(module, keys, distribution_class=kind, distribution_kwargs=options, return_log_prob=True)


def _half_log_slope(draw: Tensor) -> Tensor:
    """Half the logarithm of tanh's slope at `draw`, less log 2."""
    return draw.sub(softplus(draw, beta=2), alpha=2)
