"""The user's Python runs at every step."""

import gymnasium
import numpy as np
import pytest
import torch
from device import DEVICE
from kit import acting, ready, tutorial_actor
from lean_kit import Drift, on_both_paths
from tensordict import NonTensorData, TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

SEES = ["observation"]


def actor(kind=TanhNormal, **options):
    head = TensorDictModule(nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), SEES, ["loc", "scale"])
    return ProbabilisticActor(head, ["loc", "scale"], distribution_class=kind, return_log_prob=True, **options)


def own_module(note):
    class Own(nn.Linear):
        def forward(self, observation):
            return super().forward(observation) * note()

    return acting(Own(3, 2))


def own_wrapper(note):
    class Own(TensorDictModule):
        def forward(self, data):
            return super().forward(data).set("count", torch.tensor(note()))

    return Own(nn.Linear(3, 2), SEES, ["action"])


def own_distribution(note):
    class Own(TanhNormal):
        def __init__(self, loc, scale):
            super().__init__(loc * note(), scale)

    return actor(Own)


def hooked(part):
    def make(note):
        policy = actor()
        part(policy).register_forward_pre_hook(lambda *arguments: note() and None)
        return policy

    return make


def replaced_method(note):
    policy = actor()
    stock = policy[1].get_dist
    policy[1].get_dist = lambda data: note() and stock(data)
    return policy


def own_scale_mapping(note):
    policy = actor()
    del (extractor := policy[0].module[1]).scale_mapping
    extractor.scale_mapping = lambda scale: scale.exp() * note()
    return policy


def function_as_an_option(note):
    options = {"distribution_class": TanhNormal, "distribution_kwargs": {"scale": lambda loc: loc.abs() + note()}}
    return ProbabilisticActor(TensorDictModule(nn.Linear(3, 2), SEES, ["loc"]), ["loc"], **options)


POLICIES = {
    "module": own_module,
    "function": lambda note: acting(lambda observation: observation[:2] / note()),
    "function of the data": lambda note: lambda tensordict: tensordict.set("action", torch.ones(2) / note()),
    "wrapper": own_wrapper,
    "distribution": own_distribution,
    "hook on the whole": hooked(lambda policy: policy),
    "hook on a wrapper": hooked(lambda policy: policy[0]),
    "hook on the sampler": hooked(lambda policy: policy[1]),
    "hook on a layer": hooked(lambda policy: policy[0].module[0]),
    "replaced method": replaced_method,
    "function in a stock layer": own_scale_mapping,
    "function as an option": function_as_an_option,
}


@pytest.mark.parametrize("kind", POLICIES)
def test_the_users_code_is_called_as_often_as_in_torchrls_loop(kind):
    calls = []

    def make():
        calls.append(own := [])
        return ready(Drift()), POLICIES[kind](lambda: own.append(1) or len(own))

    on_both_paths(make)
    assert len(calls[0]) == len(calls[1]) >= 24


def test_so_is_a_gymnasium_wrapper():
    def make():
        rewards = iter(range(99))
        return ready(gymnasium.wrappers.TransformReward(Drift(), lambda reward: next(rewards))), actor().to(DEVICE)

    assert on_both_paths(make)[1]["next", "reward"].flatten().tolist() == list(range(12, 24))


class Bare(nn.Module):
    def forward(self, observation):
        return observation[:2].sin()


SHAPES = {
    "a dict": lambda: TensorDictModule(lambda x: {"action": x[:2], "more": x}, SEES, ["action", "more"]),
    "an array": lambda: acting(lambda x: np.float32(x[:2].numpy())),
    "an output to drop": lambda: TensorDictModule(lambda x: (x, x[:2]), SEES, ["_", "action"]),
    "a nested output": lambda: TensorDictModule(lambda x: (x[:2], TensorDict(a=x)), SEES, ["action", "extra"]),
    "a group as input": lambda: TensorDictModule(lambda more: more["speed"].expand(2), ["more"], ["action"]),
    "inputs by name": lambda: TensorDictModule(
        lambda seen: seen[:2], {"observation": "seen"}, ["action"], out_to_in_map=False
    ),
    "not in place": lambda: TensorDictSequential(TensorDictModule(nn.Linear(3, 2), SEES, ["action"], inplace=False)),
    "selected outputs": lambda: actor().select_out_keys("action"),
    "an edit of its input": lambda: acting(lambda x: x.mul_(0.5)[:2].clone()),
    "a bare module": Bare,
    "stock layers": lambda: acting(MLP(3, 2, num_cells=[8, 8], activation_class=nn.ELU, norm_class=nn.Identity)),
    "a stock layer in place": lambda: acting(nn.Sequential(nn.ReLU(inplace=True), nn.LayerNorm(3), nn.Linear(3, 2))),
    "dropout": lambda: acting(MLP(3, 2, num_cells=[8], dropout=0.5)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_way_of_writing_a_policy(shape):
    on_both_paths(lambda: (ready(Drift(sees="dict" if "group" in shape else "vector")), SHAPES[shape]()))


@pytest.mark.parametrize("extra", [lambda x: x.bfloat16(), lambda x: NonTensorData("text", batch_size=[3])])
def test_an_output_that_numpy_cannot_hold_passes_the_resets_of_a_batch(extra):
    def policy(tensordict):
        return tensordict.set("action", tensordict["observation"][:, :2].sin()).set(
            "extra", extra(tensordict["action"])
        )

    on_both_paths(lambda: (ready(Drift, num_envs=3), policy))


@pytest.mark.software_device  # Humanoid's contacts magnify a last bit beyond any tolerance.
@pytest.mark.parametrize("envs", [None, 3])
def test_a_wide_network_has_the_same_bits_on_numpys_memory(envs):
    def make():
        env = ready("Humanoid-v5", normalize=True, num_envs=envs)
        return env, tutorial_actor(env, width=256)

    on_both_paths(make)


def test_a_reward_may_be_a_number_for_one_member_and_an_array_for_another():
    def make():
        forms = iter([float, float, np.atleast_1d])
        return ready(lambda: gymnasium.wrappers.TransformReward(Drift(), next(forms)), num_envs=2), actor().to(DEVICE)

    on_both_paths(make)
