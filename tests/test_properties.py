"""Properties over nested specs, dtypes, batch shapes, strides, key subsets and orders of transforms."""

import io

import numpy as np
import torch
from device import CPU, DEVICE
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kit import Wide, assert_same
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Categorical, Composite, Unbounded

from mps_transforms import KeyedDeviceCast, ObservationNorm, SafeDeviceCast, mps_ready
from mps_transforms._envs.ordering import arrange

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)

NARROWED = {torch.float64: torch.float32, torch.complex128: torch.complex64}
DTYPES = [torch.float64, torch.float32, torch.float16, torch.int64, torch.uint8, torch.bool]
LAYOUTS = [
    lambda t: t,
    lambda t: torch.stack([t, t], -1)[..., 1],
    lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    lambda t: torch.cat([t.flatten(), t.flatten()])[t.numel() :].view(t.shape),
]
shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)


def trees(dtypes):
    leaf = st.tuples(st.sampled_from(dtypes), shapes, st.sampled_from(LAYOUTS))
    names = st.sampled_from("abc")
    inner = st.recursive(leaf, lambda children: st.dictionaries(names, children, min_size=1), max_leaves=4)
    return st.dictionaries(names, inner, min_size=1)


def build(tree, batch, device=CPU):
    def leaf(dtype, shape, layout):
        values = (torch.rand((*batch, *shape), dtype=torch.float64) * 9).to(dtype)
        return layout(values if device == CPU else values.to(NARROWED.get(dtype, dtype)).to(device))

    return TensorDict(
        {name: build(node, batch, device) if isinstance(node, dict) else leaf(*node) for name, node in tree.items()},
        batch,
    )


class Echo(envs.EnvBase):
    """Observes a tree of tensors, and records the tree of actions that it is given."""

    def __init__(self, tree, batch):
        super().__init__(batch_size=batch)
        self.tree, self.given, self.emitted = tree, None, []
        leaves = build(tree, batch).items(True, True)
        spec = Composite({key: Unbounded(leaf.shape, dtype=leaf.dtype) for key, leaf in leaves}, shape=batch)
        self.observation_spec = Composite(seen=spec, shape=batch)
        self.full_action_spec = Composite(act=spec.clone(), shape=batch)
        self.reward_spec = Unbounded((*batch, 1), dtype=torch.float64)
        self.done_spec = Categorical(2, (*batch, 1), dtype=torch.bool)

    def _reset(self, tensordict):
        self.emitted.append(build(self.tree, self.batch_size))
        return TensorDict(seen=self.emitted[-1].copy(), batch_size=self.batch_size)

    def _step(self, tensordict):
        self.given = tensordict["act"]
        return self._reset(None).update(self.full_reward_spec.zero()).update(self.full_done_spec.zero())

    def _set_seed(self, seed):
        pass


def some_keys(data, keys):
    return data.draw(st.none() | st.lists(st.sampled_from(list(keys)), unique=True))


@quick
@given(trees([*DTYPES, torch.complex128]), shapes, st.sampled_from([CPU, DEVICE]), st.data())
def test_values_survive_a_round_trip_and_the_input_is_not_modified(tree, batch, origin, data):
    source = build(tree, batch, origin)
    before, keys = dict(source.clone().items(True, True)), some_keys(data, source.keys(True, True))
    moved = (SafeDeviceCast(DEVICE) if keys is None else KeyedDeviceCast(DEVICE, keys))(source)
    back = SafeDeviceCast("cpu")(moved)
    for key, value in before.items():
        assert moved[key].device == (DEVICE if keys is None or key in keys else origin)
        assert source[key].dtype == value.dtype and source[key].equal(value)
        torch.testing.assert_close(back[key], value.cpu().to(NARROWED.get(value.dtype, value.dtype)), rtol=0, atol=0)


@quick
@given(trees([torch.float64, torch.float32, torch.int64]), shapes, st.data())
def test_specs_match_the_data_and_the_simulator_gets_its_own_dtypes(tree, batch, data):
    base = Echo(tree, batch)
    env = mps_ready(base, device=DEVICE, keys=some_keys(data, base.observation_spec.keys(True, True)))
    action = build(tree, batch, DEVICE)
    stepped = env.step(env.reset().set("act", action))
    for spec, part in ((env.observation_spec, stepped["next"]), (env.full_action_spec, stepped)):
        for key, leaf in spec.items(True, True):
            assert (leaf.shape, leaf.dtype, leaf.device) == (part[key].shape, part[key].dtype, part[key].device)
    assert_same(base.given, action)
    assert [leaf.dtype for leaf in base.given.values(True, True)] == [
        leaf.dtype for leaf in base.emitted[0].values(True, True)
    ]


@quick
@given(shapes, shapes, st.integers(2, 30))
@example((2,), (0,), 2)
def test_statistics_match_numpy_and_survive_a_state_dict(batch, features, steps):
    def make():
        norm = ObservationNorm(in_keys=[("seen", "a")], standard_normal=True)
        return envs.TransformedEnv(Echo({"a": (torch.float64, features, LAYOUTS[1])}, batch), norm)

    env, other = make(), make()
    env.transform.init_stats(steps * env.batch_size.numel())
    seen = np.stack([each["a"].numpy() for each in env.base_env.emitted[:steps]]).reshape(
        steps * env.batch_size.numel(), *features
    )
    np.testing.assert_allclose(env.transform.loc.numpy(), seen.mean(0), rtol=1e-12)
    np.testing.assert_allclose(env.transform.scale.numpy(), seen.std(0, ddof=1), rtol=1e-12)
    torch.save(env.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(other.state_dict(), env.state_dict(), rtol=0, atol=0)


class Weighted(envs.Transform):
    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1, device=device))


MAKERS = [
    envs.DoubleToFloat,
    envs.RewardSum,
    envs.StepCounter,
    lambda: envs.DeviceCastTransform(DEVICE),
    lambda: envs.ObservationNorm(in_keys=["observation"]),
    lambda: SafeDeviceCast(DEVICE),
    lambda: Weighted(CPU),
    lambda: Weighted(DEVICE),
]


@settings(quick, max_examples=20)
@given(st.lists(st.sampled_from(MAKERS), unique=True))
def test_any_order_works_and_ordering_is_idempotent(makers):
    env = mps_ready(Wide(), *(make() for make in makers), device=DEVICE, stats_frames=4)
    envs.check_env_specs(env)
    again = arrange(list(env.transform), SafeDeviceCast(DEVICE))
    assert list(map(repr, again)) == list(map(repr, env.transform))
