"""The lean path gives what TorchRL's loop gives, bit for bit."""

import functools

import gymnasium
import pytest
import torch
from device import DEVICE
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from kit import acting, ready, tutorial_actor
from lean_kit import ACTIONS, Drift, on_both_paths
from tensordict import tensorclass
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.data import Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.objectives.value import GAE

SEES = ["observation"]


class Trail(envs.Transform):
    """It keeps and later edits what it has given."""

    kept = None

    def _call(self, data):
        self.kept = data["observation"].clone() if self.kept is None else self.kept.mul_(0.5).add_(data["observation"])
        return data.set("observation", self.kept)

    def _reset(self, data, fresh):
        return fresh.set("observation", fresh["observation"] + torch.rand(()))


class LooksBack(envs.Transform):
    def _step(self, data, following):
        moved = (following["observation"] - data["observation"]).sum(-1, keepdim=True)
        return following.set("reward", (moved * 1e4 % 1).to(following["reward"].dtype))


class Mirror(envs.Transform):
    def _inv_call(self, data):
        return data if not data["action"].is_floating_point() else data.set("action", data["action"].neg_())


class Halve(envs.Transform):
    def _inv_apply_transform(self, action):
        return action.div_(2) if action.is_floating_point() else action


class Adapter(envs.GymWrapper):
    def read_reward(self, reward):
        return super().read_reward(reward * 2)


class Stepping(envs.GymWrapper):
    def step(self, data):
        return super().step(data).set(("next", "reward"), torch.rand(1))


TRANSFORMS = {
    "norm": lambda: envs.ObservationNorm(torch.tensor([1.0, 2, 3]), 0.7, SEES),
    "calibrated": lambda: envs.ObservationNorm(in_keys=SEES, out_keys=["scaled"], standard_normal=True),
    "running": lambda: envs.VecNormV2(SEES, decay=0.9),
    "running mean": lambda: envs.VecNormV2(["observation", "reward"], decay=1.0, reduce_batch_dims=True),
    "narrow": envs.DoubleToFloat,
    "counter": envs.StepCounter,
    "limit": lambda: envs.StepCounter(4, step_count_key="age"),
    "return": envs.RewardSum,
    "start": envs.InitTracker,
    "scale": lambda: envs.RewardScaling(0.5, 3.0),
    "clip reward": lambda: envs.RewardClipping(-1.0, 1.0),
    "sign": lambda: envs.SignTransform(["reward"]),
    "clip": lambda: envs.ClipTransform(SEES, low=-2.0, high=2.0),
    "frames": lambda: envs.CatFrames(3, -1, SEES, ["frames"]),
    "joined": lambda: envs.CatTensors([*SEES], "joined", del_keys=False),
    "copy": lambda: envs.RenameTransform(SEES, ["again"], create_copy=True),
    "primer": lambda: envs.TensorDictPrimer({"noise": Unbounded(2)}, random=True, expand_specs=True),
    "old statistics": lambda: envs.VecNorm(SEES),
    "trail": Trail,
    "looks back": LooksBack,
    "mirror": Mirror,
    "halve": lambda: Halve(in_keys_inv=["action"], out_keys_inv=["action"]),
    "function": lambda: lambda data: data.set("observation", data["observation"].flip(-1)),
}


def member(make):
    return envs.TransformedEnv(
        make(),
        envs.Compose(
            envs.StepCounter(5, step_count_key="own"), envs.VecNormV2(SEES), LooksBack(), envs.NoopResetEnv(2)
        ),
    )


SIMULATORS = {
    "single": lambda game: envs.GymWrapper(game()),
    "categorical": lambda game: envs.GymWrapper(game(), categorical_action_encoding=True, device="cpu"),
    "frame skip": lambda game: envs.GymWrapper(game(), frame_skip=2),
    "serial": lambda game: envs.SerialEnv(3, lambda: envs.GymWrapper(game())),
    "serial of one": lambda game: envs.SerialEnv(1, lambda: envs.GymWrapper(game())),
    "transformed members": lambda game: envs.SerialEnv(2, functools.partial(member, lambda: envs.GymWrapper(game()))),
    "subclass": lambda game: Adapter(game()),
    "serial of a subclass": lambda game: envs.SerialEnv(2, lambda: Adapter(game())),
    "batch of batches": lambda game: envs.SerialEnv(2, lambda: envs.SerialEnv(2, lambda: envs.GymWrapper(game()))),
    "own step": lambda game: Stepping(game()),
    "vector": lambda game: gymnasium.vector.SyncVectorEnv([game] * 3),
}


def sampling(env, kind, **options):
    if kind in (modules.TanhNormal, modules.IndependentNormal):
        net, keys = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["loc", "scale"]
    else:
        net, keys = nn.Linear(3, 2), ["logits"]
    head = TensorDictModule(net, SEES, keys)
    return modules.ProbabilisticActor(head, keys, distribution_class=kind, return_log_prob=True, **options)


def bounded(env, **options):
    low, high = env.action_spec_unbatched.space
    return sampling(env, modules.TanhNormal, distribution_kwargs={"low": low, "high": high}, **options)


def choosing(env):
    one_hot = env.action_spec.dtype == torch.int64 and env.action_spec_unbatched.shape == (2,)
    return sampling(env, modules.OneHotCategorical if one_hot else torch.distributions.Categorical)


def greedy(env):
    spec = env.action_spec_unbatched
    values = modules.QValueActor(nn.Linear(3, 2), spec=spec)
    return TensorDictSequential(values, modules.EGreedyModule(spec, eps_init=0.5))


def noisy(env, kind):
    squashed = modules.TanhModule(["action"], low=-0.1, high=0.1)
    return TensorDictSequential(acting(nn.Linear(3, 2)), squashed, kind(spec=env.action_spec_unbatched))


def recurrent(env, kind):
    memory = kind(3, 4, in_key="observation", out_key="features")
    env.append_transform(memory.make_tensordict_primer())
    return TensorDictSequential(memory, TensorDictModule(nn.Linear(4, 2), ["features"], ["action"]))


CONTINUOUS = {
    "start with an LSTM": functools.partial(recurrent, kind=modules.LSTMModule),
    "start with a GRU": functools.partial(recurrent, kind=modules.GRUModule),
    "none": lambda env: None,
    "plain": lambda env: acting(nn.Linear(3, 2)),
    "tanh": lambda env: sampling(env, modules.TanhNormal),
    "bounded": bounded,
    "safe": lambda env: bounded(env, spec=env.action_spec_unbatched, safe=True),
    "normal": lambda env: sampling(env, modules.IndependentNormal),
    "gaussian noise": functools.partial(noisy, kind=modules.AdditiveGaussianModule),
    "correlated noise": functools.partial(noisy, kind=modules.OrnsteinUhlenbeckProcessModule),
}
DISCRETE = {"none": lambda env: None, "choice": choosing, "greedy": greedy}
OPTIONS = [
    {},
    {"init_random_frames": 1},
    {"reset_at_each_iter": True},
    {"set_truncated": True},
    {"split_trajs": True},
    {"use_buffers": False},
    {"exploration_type": envs.ExplorationType.DETERMINISTIC},
    {"replay_buffer": lambda: ReplayBuffer(storage=LazyTensorStorage(200))},
]


def setup(simulator="single", action="box", sees="vector", transforms=(), policy="bounded"):
    def make():
        made = SIMULATORS[simulator](functools.partial(Drift, action, sees))
        (bare := ready(made)).set_seed(0)
        names = dict.fromkeys([*transforms, *(["start"] if policy.startswith(("correlated", "start")) else [])])
        env = ready(bare, *(TRANSFORMS[name]() for name in names))
        actor = (DISCRETE if action == "discrete" else CONTINUOUS)[policy](env)
        return env, actor and actor.to(DEVICE)

    return make


@settings(max_examples=150, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(data=st.data())
def test_any_simulator_stack_policy_and_option(data):
    def pick(choices):
        return data.draw(st.sampled_from(list(choices)))

    action = pick(ACTIONS)
    policy = pick(DISCRETE if action == "discrete" else CONTINUOUS)
    transforms = data.draw(st.lists(st.sampled_from(list(TRANSFORMS)), max_size=5, unique=True))
    assume(len({"scale", "clip reward", "sign"}.intersection(transforms)) < 2)  # Two of them refuse a bounded reward.
    simulator = pick(SIMULATORS)
    assume(simulator != "batch of batches" or "frames" not in transforms)  # TorchRL's CatFrames fails there.
    make = setup(simulator, action, pick(["vector", "dict"]), transforms, policy)
    on_both_paths(make, steps=pick([2, 9]), **pick(OPTIONS))


@pytest.mark.parametrize("simulator", ["single", "serial"])
def test_episodes_end_in_both_ways_and_each_has_its_own_id(simulator):
    batch = torch.cat(on_both_paths(setup(simulator), steps=40), -1).cpu()
    ids, outcome = batch["collector", "traj_ids"], batch["next"]
    assert outcome["terminated"].any() and (outcome["truncated"] & ~outcome["terminated"]).any()
    assert torch.equal(ids[..., 1:] != ids[..., :-1], outcome["done"][..., :-1, 0])


@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi-v4"])
@pytest.mark.parametrize("is_index", [False, True])
@pytest.mark.parametrize("count", [None, 2])
def test_a_discrete_observation(name, is_index, count):
    make = functools.partial(envs.GymEnv, name, categorical_action_encoding=is_index)
    assert on_both_paths(lambda: (ready(make, num_envs=count), None))[0]["observation"].any()


@pytest.mark.parametrize("simulator", ["single", "serial"])
def test_a_memory_goes_from_step_to_step_and_ends_with_its_episode(simulator):
    batch = on_both_paths(setup(simulator, policy="start with an LSTM"), steps=30)[1].cpu()
    memory, start = batch["recurrent_state_h"].flatten(-2), batch["is_init"].squeeze(-1)
    assert start.any() and not memory[start].any() and memory[~start].all()


def test_the_tutorial_with_a_postproc():
    def make():
        env = ready("InvertedDoublePendulum-v5", envs.StepCounter(), normalize=True)
        return env, tutorial_actor(env)

    critic = TensorDictModule(nn.Linear(9, 1), SEES, ["state_value"]).to(DEVICE)
    assert "advantage" in on_both_paths(make, postproc=GAE(gamma=0.9, lmbda=0.9, value_network=critic))[0]


def test_rendered_pixels_through_the_image_transforms():
    def make():
        images = envs.ToTensorImage(), envs.Resize(8, 8), envs.GrayScale()
        env = ready(envs.GymEnv("CartPole-v1", from_pixels=True, pixels_only=False), *images)
        return env, None

    assert on_both_paths(make, steps=7)[0]["pixels"].shape == (7, 1, 8, 8)


def test_a_stock_stack_that_widens_and_clips_the_action():
    def make():
        clip = envs.ClipTransform(in_keys_inv=["action"], low=-0.05, high=0.05)
        stack = envs.Compose(clip, envs.ObservationNorm(1.0, 2.0, SEES), envs.DoubleToFloat())
        return envs.TransformedEnv(envs.GymWrapper(Drift("wide box")), stack), acting(nn.Linear(3, 2)).to(DEVICE)

    on_both_paths(make)


def halve_the_bounds(env, policy):
    policy[1].distribution_kwargs["high"] = policy[1].distribution_kwargs["high"] / 2


CHANGES = {
    "a limit": lambda env, policy: setattr(env.transform[1], "max_steps", 2),
    "frozen statistics": lambda env, policy: env.transform[0].freeze(),
    "a new transform": lambda env, policy: env.append_transform(envs.RewardScaling(0.0, 5.0)),
    "weights": lambda env, policy: policy[0].module[0].weight.data.mul_(-2),
    "bounds": halve_the_bounds,
    "a hook": lambda env, policy: policy[1].register_forward_hook(
        lambda m, a, data: data.set("action", -data["action"])
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_batches_is_followed(change):
    make = setup(transforms=["running", "limit"])
    changed, unchanged = on_both_paths(make, CHANGES[change])[1], on_both_paths(make)[1]
    assert (changed != unchanged).any()


def test_a_policy_that_begins_to_write_ahead_is_followed():
    def make():
        calls = []

        def policy(data):
            calls.append(data.get("memory", torch.zeros(1)) + 1)
            return data.set("action", calls[-1].expand(2) / 9).update(
                {"next": {"memory": calls[-1]}} if calls[3:] else {}
            )

        return ready(Drift()), policy

    assert on_both_paths(make, trust_policy=True)[0]["action"].eq(1 / 9).all()  # TorchRL carries only a spec's keys.


@tensorclass
class Reading:
    level: torch.Tensor


class Gauge(envs.Transform):
    """It reports the observation again, in a tensorclass."""

    def _call(self, data):
        return data.set("reading", Reading(data["observation"].float(), batch_size=data.batch_size))

    def _reset(self, data, fresh):
        return self._call(fresh)

    def transform_observation_spec(self, spec):
        spec["reading"] = Composite(level=Unbounded(spec["observation"].shape), shape=spec.shape, data_cls=Reading)
        return spec


def test_a_tensorclass_takes_its_new_values_when_only_some_sub_envs_reset():
    batch = on_both_paths(lambda: (ready(Drift, Gauge(), num_envs=3), None))[0]
    assert batch["next", "done"].any() and batch["reading", "level"].all()
