"""Whatever draws from an env's action spec obeys the mask and the bounds that were last written to any copy."""

import pytest
import torch
from device import DEVICE, traffic
from kit import Turns, Wide, acting, collecting, ready
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.data import Bounded, OneHot
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, RandomPolicy

from mps_transforms import SafeDeviceCast, make_collector, mps_ready


class OwnRule(Turns):
    """As TorchRL's chess: its own `rand_action`, which counts on an `ActionMask` around it."""

    def rand_action(self, tensordict=None):
        return super().rand_action(tensordict)


class Wrapper(envs.TransformedEnv):
    pass


WAYS = {
    "in the spec": lambda: mps_ready(Turns(), device=DEVICE),
    "one-hot, keyed": lambda: mps_ready(Turns(OneHot), device=DEVICE, keys=["observation"]),
    "calibrated": lambda: mps_ready(Turns(), device=DEVICE, normalize=True, stats_frames=20),
    "under a subclass": lambda: mps_ready(Wrapper(Turns()), device=DEVICE, normalize=True, stats_frames=20),
    "stock env": lambda: envs.TransformedEnv(Turns(), SafeDeviceCast(DEVICE)),
    "ActionMask": lambda: mps_ready(Turns(writes=False), envs.ActionMask(), device=DEVICE),
    "own rule": lambda: mps_ready(OwnRule(writes=False), envs.ActionMask(), device=DEVICE),
}


@pytest.mark.parametrize("way", WAYS)
def test_random_actions_are_legal(way):
    env = WAYS[way]()
    assert env.rollout(20, break_when_any_done=False)["next", "reward"].sum() == 20
    envs.check_env_specs(env)
    assert make_collector(env, frames_per_batch=20).next()["next", "reward"].sum() == 20


@pytest.mark.usefixtures("start_method")
def test_a_workers_random_actions_are_legal():
    collector = make_collector(Turns, frames_per_batch=20, num_collectors=1, device=DEVICE)
    try:
        assert collector.next()["next", "reward"].sum() == 20
    finally:
        collector.shutdown()


def test_following_a_mask_costs_no_wait():
    env = mps_ready(Turns(), device=DEVICE)
    env.reset()
    with traffic() as spent:
        env.reset()
    assert spent["waits"] == 0 and env.action_spec.mask.tolist() == [False, False, True, False]


def test_a_mask_of_the_users_own_is_kept():
    base = envs.GymEnv("CartPole-v1", categorical_action_encoding=True)
    outer = mps_ready(base, device=DEVICE)
    outer.action_spec.update_mask(torch.tensor([False, True], device=DEVICE))
    assert outer.rollout(20, break_when_any_done=False)["action"].tolist() == [1] * 20
    base.action_spec.update_mask(torch.tensor([True, False]))
    assert mps_ready(base, device=DEVICE).action_spec.rand([20]).tolist() == [0] * 20


def exploring(env):
    legal = TensorDictModule(lambda mask: mask.long().argmax(-1), ["action_mask"], ["action"])
    return TensorDictSequential(legal, EGreedyModule(env.action_spec, eps_end=1.0)).to(DEVICE)


POLICIES = {"greedy": exploring, "random": lambda env: RandomPolicy(env.action_spec)}


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("options", [{}, {"act_on": "device"}, {"num_collectors": 1}], ids=str)
@pytest.mark.parametrize("way", ["in the spec", "ActionMask"])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_that_holds_the_spec_explores_legally(policy, way, options):
    policy = POLICIES[policy](env := WAYS[way]())
    with collecting(env, policy, frames_per_batch=10, **options) as collector:
        for _ in range(3):
            assert collector.next()["next", "reward"].sum() == 10
            if "num_collectors" in options:
                env.reset()  # The parent's own masks are not the worker's.
    assert env.rollout(10, policy, break_when_any_done=False)["next", "reward"].sum() == 10


def test_a_policy_that_holds_a_masked_spec_still_waits_once():
    with collecting(env := WAYS["ActionMask"](), exploring(env), frames_per_batch=10) as collector, traffic() as spent:
        collector.next(), collector.next()
    assert spent["waits"] == 2 * (DEVICE.type != "cpu")


def in_place(spec):
    spec.space.low.fill_(0.09)


def assigned(spec):
    spec.space.low = torch.full_like(spec.space.low, 0.09)


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("workers", [None, 1])
@pytest.mark.parametrize("edit", [in_place, assigned])
@pytest.mark.parametrize("side", [lambda env: env, lambda env: env.base_env], ids=["env", "simulator"])
def test_a_bound_that_is_set_on_either_side_holds_for_all(side, edit, workers):
    env = ready(Wide(), normalize=["observation"])
    noisy = TensorDictSequential(
        acting(lambda x: x[:1] * 0), AdditiveGaussianModule(env.action_spec, safe=True, device=DEVICE)
    )
    with collecting(env, num_collectors=workers) as drawn, collecting(env, noisy, num_collectors=workers) as projected:
        drawn.next()
        edit(side(env).action_spec)
        env.init_stats(4)  # That makes its specs again.
        for data in (drawn.next(), projected.next(), env.rollout(4)):
            assert data["action"].min().item() >= 0.0899


def test_so_does_a_spec_that_the_simulator_is_given_later():
    with collecting(env := ready(Wide())) as collector:
        env.base_env.action_spec = Bounded(1, 2, (1,), dtype=torch.float64)
        assert collector.next()["action"].min().item() >= 1 <= env.rand_action()["action"].item()


def test_a_scaled_action_keeps_its_own_bounds():
    env = ready(Wide(), envs.ActionScaling())
    env.action_spec.space.low.fill_(0.5)
    with collecting(env) as collector:
        assert collector.next()["action"].min().item() >= 0.5
    assert env.base_env.action_spec.space.low.item() == -0.1
