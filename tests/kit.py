"""Envs, policies and comparisons that several test files use."""

import contextlib
import sys

import torch
from device import COUNTERS, CPU, DEVICE
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Binary, Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymEnv
from torchrl.modules import ProbabilisticActor, TanhNormal

from mps_transforms import SafeDeviceCast, make_collector, mps_ready
from mps_transforms._transfer.trees import tensor_leaves

TUTORIAL = "InvertedDoublePendulum-v4"
# How far apart two runs of one calculation may end. The software device has the CPU's kernels, so there they agree.
# A GPU rounds otherwise, and Apple's BLAS picks its kernel by the alignment of the data. Copies are exact everywhere.
ROUNDING = 0.0 if COUNTERS else 1e-4
# A matrix product of two devices fails on a Mac in these words, which name neither mps nor two devices.
MM_ERROR = "Tensor for argument #1 'mat1' is on CPU, but expected it to be on GPU (while checking arguments for mm)"


def tutorial_env():
    return GymEnv(TUTORIAL)


class Wide(EnvBase):
    """A float64 simulator that records what it is given. Its features: a large offset, a constant, and the action."""

    def __init__(self, length=5, fail_at=None, nan_at=None):
        super().__init__()
        self.observation_spec = Composite(
            observation=Unbounded(3, dtype=torch.float64),
            sensors=Composite(near=Bounded(0.0, 10.0, (2,), dtype=torch.float64), hits=Unbounded(1, dtype=torch.int64)),
        )
        self.action_spec = Bounded(*torch.tensor([[-0.1], [0.1]], dtype=torch.float64), dtype=torch.float64)
        self.reward_spec = Unbounded(1, dtype=torch.float64)
        self.length, self.fail_at, self.nan_at = length, fail_at, nan_at
        self.actions, self.age, self.steps = [], 0, 0

    def _observe(self, action):
        first = float("nan") if self.steps == self.nan_at else 1e9 + self.steps % 7
        sensors = {"near": torch.full((2,), self.age % 10 + 0.1, dtype=torch.float64), "hits": torch.tensor([self.age])}
        observation = torch.tensor([first, 4.0, action], dtype=torch.float64)
        return TensorDict(observation=observation, sensors=sensors, done=torch.tensor([self.age >= self.length]))

    def _reset(self, tensordict):
        self.age = 0
        return self._observe(0.0)

    def _step(self, tensordict):
        self.actions = [*self.actions[-99:], tensordict["action"]]
        self.age, self.steps = self.age + 1, self.steps + 1
        if self.steps == self.fail_at:
            raise ZeroDivisionError("the simulator fell over")
        return self._observe(tensordict["action"].item()).set("reward", torch.tensor([0.1], dtype=torch.float64))

    def _set_seed(self, seed):
        pass


class Turns(EnvBase):
    """One action of four is legal, another at each step. As PettingZoo does, it writes the mask into its own spec."""

    def __init__(self, kind=Categorical, writes=True):
        super().__init__()
        self.observation_spec = Composite(
            observation=Unbounded(1, dtype=torch.float64), action_mask=Binary(4, dtype=torch.bool)
        )
        self.reward_spec = Unbounded(1)
        self.action_spec, self.writes, self.turn = kind(4), writes, 0

    def _reset(self, tensordict):
        self.turn = (self.turn + 1) % 4
        mask = torch.arange(4) == self.turn
        if self.writes:
            self.action_spec.update_mask(mask)
        return TensorDict(observation=torch.rand(1, dtype=torch.float64), action_mask=mask)

    def _step(self, tensordict):
        action = tensordict["action"]
        assert (action.long().argmax() if action.ndim else action) == self.turn, "illegal move"
        return self._reset(None).update({"reward": torch.ones(1), "done": torch.tensor([self.turn == 0])})

    def _set_seed(self, seed):
        pass


def linear_policy(features=11, device=DEVICE):
    return TensorDictModule(nn.Linear(features, 1), ["observation"], ["action"]).to(device)


def tutorial_actor(env, device=DEVICE, width=16):
    """Lazy layers, a TanhNormal with tensor bounds, and a spec."""
    spec = env.action_spec_unbatched
    layers = nn.LazyLinear(width, device=device), nn.Tanh(), nn.LazyLinear(2 * spec.shape[-1], device=device)
    return ProbabilisticActor(
        TensorDictModule(nn.Sequential(*layers, NormalParamExtractor()), ["observation"], ["loc", "scale"]),
        spec=env.action_spec,
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        return_log_prob=True,
    )


def on_cpu(data):
    return SafeDeviceCast("cpu")(data)


def leaves(data):
    return {key: value for key, value in data.items(True, True) if isinstance(value, torch.Tensor)}


def assert_on(data, device=DEVICE):
    """The tensordict and all its leaves are on `device`, and nothing is float64."""
    assert data.device == device
    assert {(leaf.device, leaf.dtype == torch.float64) for leaf in leaves(data).values()} == {(device, False)}


def assert_delivered(batch):
    """As `assert_on`, for a collector that names no device to store on. TorchRL leaves its ids on the CPU then."""
    assert batch["collector", "traj_ids"].is_cpu
    assert_on(batch.exclude("collector").auto_device_())


def assert_same(ours, theirs, tolerance=0.0):
    """The same keys, dtypes and values: bit for bit unless a tolerance is given."""
    ours, theirs = tensor_leaves(on_cpu(ours)), tensor_leaves(on_cpu(theirs))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_close(ours, theirs, **options):
    """`torch.testing.assert_close`, with `ROUNDING` in place of its own tolerances where that isn't 0."""
    torch.testing.assert_close(ours, theirs, rtol=ROUNDING or None, atol=ROUNDING or None, **options)


def scripted_rollout(env, actions, seed=0):
    """A rollout through resets with the given actions, each moved to where the env takes it."""
    remaining, device = iter(actions), env.action_spec.device or CPU
    env.set_seed(seed)
    return env.rollout(len(actions), lambda td: td.set("action", next(remaining).to(device)), break_when_any_done=False)


def ready(env=TUTORIAL, *transforms, **kwargs):
    return mps_ready(env, *transforms, stats_frames=20, **{"device": DEVICE, **kwargs})


def assert_acted_by(policy, batch, key="action"):
    with torch.no_grad():
        expected = policy(batch.to(next(policy.parameters()).device).exclude(key).clone())[key]
    torch.testing.assert_close(batch[key].cpu(), expected.cpu(), atol=1e-4, rtol=1e-4)


def acting(net):
    """A network or a function of the observation, as a policy."""
    return TensorDictModule(net, ["observation"], ["action"])


@contextlib.contextmanager
def collecting(env, policy=None, **options):
    collector = make_collector(env, policy, **{"frames_per_batch": 4, "device": DEVICE} | options)
    try:
        yield collector
    finally:
        collector.shutdown()


@contextlib.contextmanager
def interrupted_at(line, error=KeyboardInterrupt):
    """Raise `error` at the `line`th line that the package runs. Yields a list that then holds that place."""
    remaining, hit = line, []

    def trace(frame, event, argument):
        nonlocal remaining
        # Python only prints what a finaliser raises, and closing a generator is one.
        if event == "line" and frame.f_code.co_name not in ("__del__", "<genexpr>"):
            remaining -= 1
            if remaining == 0:
                hit.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
                raise error
        return trace

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_globals.get("__name__", "").startswith("mps_transforms") else None)
    try:
        yield hit
    except error:
        assert hit
    finally:
        sys.settrace(before)
