"""A small simulator, and ways to apply a finding's repair as a user would."""

import torch
import torchrl.data
import torchrl.envs
import torchrl.modules
from device import NAME
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, TransformedEnv

import mps_transforms
from mps_transforms import diagnose

TUTORIAL = "InvertedDoublePendulum-v4"


class Noise(EnvBase):
    """Three normal features under `key`. `extra` is in the data and in no spec; `spec` replaces the true one."""

    def __init__(self, dtype=torch.float32, mean=0.0, std=1.0, key="observation", extra=None, spec=None, fails=None):
        super().__init__(device="cpu")
        self.settings = dtype, mean, std, key, extra or {}, fails
        self.observation_spec = Composite({key: Unbounded(3, dtype=dtype)}) if spec is None else spec
        self.action_spec = Bounded(-1, 1, (1,))

    def _observe(self, stage):
        dtype, mean, std, key, extra, fails = self.settings
        if stage == fails:
            raise ZeroDivisionError(f"no {stage} today")
        return TensorDict({key: torch.randn(3, dtype=dtype) * std + mean, **extra})

    def _reset(self, tensordict, **kwargs):
        return self._observe("reset")

    def _step(self, tensordict):
        return self._observe("step").update({"reward": torch.zeros(1), "done": torch.zeros(1, dtype=torch.bool)})

    def _set_seed(self, seed):
        pass


class Apply(nn.Module):
    """A linear layer whose output goes through `function(self, x)`."""

    def __init__(self, function=lambda self, x: x, **attributes):
        super().__init__()
        self.layer, self.function = nn.Linear(3, 1), function
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(self, self.layer(x))


def actor(module=None, key="observation"):
    return TensorDictModule(Apply() if module is None else module, [key], ["action"])


def stock(simulator, *transforms):
    return TransformedEnv(simulator, Compose(*transforms))


def found(env, policy=None, **kwargs):
    """The kind and the place of each finding, on the device under test."""
    return [(finding.kind, finding.where) for finding in diagnose(env, policy, device=NAME, **kwargs).findings]


def run_repair(finding, **names):
    """Run the suggested code among the public names of TorchRL and this library, and return its variables."""
    modules = (torchrl.data, torchrl.envs, torchrl.modules)
    scope = {name: value for module in modules for name, value in vars(module).items() if not name.startswith("_")}
    scope |= {name: getattr(mps_transforms, name) for name in mps_transforms.__all__}
    scope |= {"torch": torch, "finding": finding, **names}
    exec(finding.repair, scope)
    return scope


def mend(kind, where, env, policy=None, replay_buffer=None):
    """Assert that the first finding is this one and that its repair leaves none. Return it and the variables."""
    finding = diagnose(env, policy, device=NAME, replay_buffer=replay_buffer).findings[0]
    assert (finding.kind, finding.where) == (kind, where), finding
    scope = run_repair(finding, env=env, policy=policy, replay_buffer=replay_buffer)
    after = diagnose(scope["env"], scope["policy"], device=NAME, replay_buffer=scope["replay_buffer"])
    assert after.ok, after
    return finding, scope
