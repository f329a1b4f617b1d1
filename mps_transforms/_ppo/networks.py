"""The networks of the `ppo` command: encoders for the observations, and a head for each kind of action.

`agent.py` trains these networks, and `load_policy.py` rebuilds the actor from a checkpoint.
The actor samples from TorchRL's distributions, but the loss computes their log-probabilities and entropies on plain
tensors. That avoids *waits*, which are GPU synchronisations: TorchRL's `TanhNormal` waits whenever it is built, and
`ClipPPOLoss` waits when it checks a discrete entropy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import NestedKey
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.functional import softplus
from torchrl.data import Bounded, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import EnvBase
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, TanhNormal

from .._transfer.paths import path_of
from .settings import Settings

_FINAL_SIDE = 6  # Convolutions are added until neither side of the image has more pixels than this.
_LARGE_SIDE = 48  # While both sides have at least this many pixels, a convolution takes a longer stride.
_TANH_LIMIT = 1 - 1e-6  # `TanhNormal` clamps to this before it inverts tanh, whose inverse is infinite at 1.


def input_specs(env: EnvBase) -> dict[NestedKey, TensorSpec]:
    """Return the specs of the observations that the networks read, sorted by key."""
    specs = dict(env.full_observation_spec_unbatched.items(include_nested=True, leaves_only=True))
    specs.pop("episode_reward", None)  # `RewardSum` adds this entry, which is only for the metrics.
    return {key: specs[key] for key in sorted(specs, key=path_of)}


def is_image(spec: TensorSpec) -> bool:
    """Tell whether an observation is an image: it has three dimensions, or is a greyscale image of bytes."""
    return spec.ndim == 3 or (spec.ndim == 2 and spec.dtype == torch.uint8)


def make_network(specs: Sequence[TensorSpec], make_head: Callable[[int], nn.Module]) -> nn.Module:
    """Build a module that takes a tensor for each of `specs`. `make_head(features)` builds its final layers."""
    if len(specs) == 1 and specs[0].ndim == 1 and specs[0].dtype == torch.float32:
        return make_head(specs[0].shape[0])  # A single float32 vector needs no encoder.
    encoders = [Convolutions(spec) if is_image(spec) else Flat(spec) for spec in specs]
    features = sum(encoder.features for encoder in encoders)
    return Encoded(encoders, make_head(features))


def init_orthogonal(network: nn.Module, output_gain: float) -> None:
    """Give the linear layers of `network` orthogonal weights and zero biases. `output_gain` scales the last layer.

    PyTorch's default weights shrink the signal at each layer, which slows the start of learning.
    """
    layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
    for layer in layers:
        gain = output_gain if layer is layers[-1] else math.sqrt(2)
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)


def make_action_model(spec: TensorSpec, device: torch.device) -> ActionModel:
    return Discrete(spec) if isinstance(spec, OneHot) else Continuous(spec, device)


class Encoded(nn.Module):
    """Encodes each observation as a vector, and passes the concatenated vectors to `network`."""

    def __init__(self, encoders: Sequence[nn.Module], network: nn.Module) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)
        self.network = network

    def forward(self, *observations: Tensor) -> Any:
        vectors = [encoder(observation) for encoder, observation in zip(self.encoders, observations, strict=True)]
        return self.network(torch.cat(vectors, -1))


class Flat(nn.Module):
    """An encoder that flattens an observation to a float32 vector of `features` numbers."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.dims = spec.ndim
        self.features = math.prod(spec.shape)

    def forward(self, observation: Tensor) -> Tensor:
        vector = observation.flatten(-self.dims) if self.dims else observation.unsqueeze(-1)
        return vector.float()


class Convolutions(nn.Module):
    """An encoder that turns an image into a vector of `features` numbers. The channels may be first, last or absent.

    An image of bytes becomes float32 only in `forward`, so it is uploaded to the device at a quarter of the size.
    """

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.shape = tuple(spec.shape)
        self.top = 255 if spec.dtype == torch.uint8 else 1  # The largest value of a pixel.
        # Of the first and the last dimension, the smaller is taken to be the channels.
        self.has_channels_last = spec.ndim == 3 and spec.shape[2] <= spec.shape[0]
        _, channels, *sides = self._as_nchw(torch.empty(self.shape, device="meta")).shape
        self.layers = nn.Sequential()
        while not self.layers or max(sides) > _FINAL_SIDE:
            stride = 4 if min(sides) >= _LARGE_SIDE else 2
            out_channels = 32 if self.layers else 16
            # With this kernel and padding, each side is divided by the stride and rounded up.
            convolution = nn.Conv2d(channels, out_channels, 2 * stride - 1, stride=stride, padding=stride - 1)
            self.layers.extend([convolution, nn.ReLU()])
            channels = out_channels
            sides = [math.ceil(side / stride) for side in sides]
        self.features = channels * math.prod(sides)

    def forward(self, image: Tensor) -> Tensor:
        batch_shape = image.shape[: -len(self.shape)]
        pixels = self._as_nchw(image).contiguous() / self.top
        return self.layers(pixels).reshape(*batch_shape, self.features)

    def _as_nchw(self, image: Tensor) -> Tensor:
        """Reshape images with any batch dimensions to (batch, channels, height, width)."""
        if len(self.shape) == 2:
            return image.reshape(-1, 1, *self.shape)
        images = image.reshape(-1, *self.shape)
        return images.permute(0, 3, 1, 2) if self.has_channels_last else images


class Continuous:
    """The action model for a bounded vector: TorchRL's `TanhNormal`.

    An action is `middle + reach * tanh(draw)`, where `draw` comes from `Normal(loc, scale)` and `reach` is half the
    distance between the bounds. With `z = (draw - loc) / scale`, its log-probability is, summed over the vector:

        -(log(scale) + z**2 / 2)  -  (2 * _half_log_slope(draw) + log(4 * reach * sqrt(2 * pi)))

    Only the first bracket depends on the weights, and PPO needs only the difference between an action's new and old
    log-probability. So `prepare_actions` and `log_prob_and_entropy` both leave the second bracket out.
    """

    def __init__(self, spec: Bounded, device: torch.device) -> None:
        self._low = spec.space.low.to(device)
        self._high = spec.space.high.to(device)
        self._middle = (self._high + self._low) / 2
        self._reach = (self._high - self._low) / 2
        self._constant = (self._reach * 4 * math.sqrt(2 * math.pi)).log().sum().item()  # The formula's last term.

    def make_head(self, features: int, settings: Settings) -> nn.Module:
        """Build the layers that map `features` numbers to `(loc, scale)`."""
        size = len(self._low)
        hidden = list(settings.hidden)
        if settings.is_wide:
            # At the learning rate of `--preset wide`, a scale that depends on the observation shrinks too soon.
            return nn.Sequential(MLP(features, size, num_cells=hidden), AddStateIndependentNormalScale(size))
        return nn.Sequential(MLP(features, 2 * size, num_cells=hidden), NormalParamExtractor())

    def make_actor(self, net: nn.Module, in_keys: list[NestedKey]) -> TensorDictModuleBase:
        return _sampling_actor(net, in_keys, ["loc", "scale"], TanhNormal, low=self._low, high=self._high)

    def likeliest(self, outputs: tuple[Tensor, Tensor]) -> Tensor:
        """Return the deterministic action for the network's `outputs`."""
        loc, _ = outputs
        return self._middle.to(loc.device) + self._reach.to(loc.device) * loc.tanh()

    def prepare_actions(self, action: Tensor, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """Return the draws behind collected actions, and their `log_prob` without the formula's second bracket."""
        draw = ((action - self._middle) / self._reach).clamp(-_TANH_LIMIT, _TANH_LIMIT).atanh()
        return draw, log_prob + 2 * _half_log_slope(draw).sum(-1) + self._constant

    def log_prob_and_entropy(self, outputs: tuple[Tensor, Tensor], draw: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each `draw` under the network's `outputs`, and the mean entropy."""
        loc, scale = outputs
        log_scale = scale.log()
        z = (draw - loc) / scale
        # `addcmul` and `alpha=` do several operations in one kernel launch.
        log_prob = -log_scale.addcmul(z, z, value=0.5).sum(-1)

        # The entropy has no closed form. As in `ClipPPOLoss`, the estimate is minus the log-probability of a new draw.
        new_z = torch.randn_like(loc)
        new_draw = loc.addcmul(scale, new_z)
        entropy_terms = log_scale.add(_half_log_slope(new_draw), alpha=2).addcmul(new_z, new_z, value=0.5)
        return log_prob, entropy_terms.sum(-1).mean() + self._constant


class Discrete:
    """The action model for one categorical choice, or for several at once. Each choice is a one-hot vector.

    The methods are those of `Continuous`, and the network's output is the concatenated logits of all choices.
    """

    def __init__(self, spec: OneHot) -> None:
        self._shape = spec.shape
        # `_sizes` has the number of options of each choice.
        if isinstance(spec, MultiOneHot):  # The choices are concatenated in one vector.
            self._sizes = [int(size) for size in spec.nvec]
        else:  # The choices have equal sizes, and each is a row of the action.
            self._sizes = [spec.shape[-1]] * math.prod(spec.shape[:-1])

    def make_head(self, features: int, settings: Settings) -> nn.Module:
        return MLP(features, sum(self._sizes), num_cells=list(settings.hidden))

    def make_actor(self, net: nn.Module, in_keys: list[NestedKey]) -> TensorDictModuleBase:
        if len(self._shape) == 1 and len(self._sizes) == 1:
            return _sampling_actor(net, in_keys, ["logits"], OneHotCategorical)
        return _sampling_actor(net, in_keys, ["logits"], Choices, sizes=self._sizes, shape=self._shape)

    def likeliest(self, logits: Tensor) -> Tensor:
        return Choices(logits, self._sizes, self._shape).mode

    def prepare_actions(self, action: Tensor, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """Return collected actions as flat float32 vectors, and their `log_prob` unchanged."""
        return action.flatten(-len(self._shape)).float(), log_prob

    def log_prob_and_entropy(self, logits: Tensor, one_hot: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = Choices(logits, self._sizes, self._shape).option_log_probs()
        log_prob = (log_probs * one_hot).sum(-1)
        entropy = -(log_probs * log_probs.exp()).sum(-1).mean()
        return log_prob, entropy


ActionModel = Continuous | Discrete


class Choices(torch.distributions.Distribution):
    """A distribution of independent one-hot choices.

    Args:
        logits: The logits of all choices, concatenated along the last dimension.
        sizes: The number of options of each choice.
        shape: The shape of one action.
    """

    def __init__(self, logits: Tensor, sizes: list[int], shape: torch.Size) -> None:
        super().__init__(batch_shape=logits.shape[:-1], event_shape=shape, validate_args=False)
        self._logits_by_choice = logits.split(sizes, -1) if len(sizes) > 1 else [logits]

    def option_log_probs(self) -> Tensor:
        """Return the log-probability of every option of every choice, laid out as the logits are."""
        return _concatenate([logits.log_softmax(-1) for logits in self._logits_by_choice])

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.option_log_probs() * value.flatten(-len(self.event_shape))).sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        one_hots = [OneHotCategorical(logits=logits).sample(sample_shape) for logits in self._logits_by_choice]
        return self._as_action(one_hots)

    @property
    def mode(self) -> Tensor:
        one_hots = []
        for logits in self._logits_by_choice:
            best_option = logits.argmax(-1, keepdim=True)
            one_hots.append(best_option == torch.arange(logits.shape[-1], device=logits.device))
        return self._as_action(one_hots).long()

    deterministic_sample = mode  # TorchRL reads this under `ExplorationType.DETERMINISTIC`.

    def _as_action(self, one_hots: list[Tensor]) -> Tensor:
        return _concatenate(one_hots).unflatten(-1, self.event_shape)


def _concatenate(parts: list[Tensor]) -> Tensor:
    """Concatenate along the last dimension. A single part is returned as it is, which saves a kernel launch."""
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def _sampling_actor(
    net: nn.Module, in_keys: list[NestedKey], parameter_keys: list[str], distribution: type, **distribution_kwargs: Any
) -> TensorDictModuleBase:
    """Build an actor that samples from `distribution`, whose parameters are the outputs of `net`."""
    return ProbabilisticActor(
        TensorDictModule(net, in_keys, parameter_keys),
        parameter_keys,
        distribution_class=distribution,
        distribution_kwargs=distribution_kwargs,
        return_log_prob=True,
    )


def _half_log_slope(draw: Tensor) -> Tensor:
    """Return `log(1 - tanh(draw)**2) / 2 - log(2)`, in a form that stays finite for a large `draw`."""
    return draw.sub(softplus(draw, beta=2), alpha=2)
