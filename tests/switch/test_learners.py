import contextlib
import functools

import numpy as np
import pytest
import torch
from device import DEVICE, traffic
from kit import ROUNDING, assert_same
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import value
from torchrl.trainers.algorithms import PPOTrainer

from mps_transforms import install, mps_ready

pytestmark = pytest.mark.only_on("mps")


@pytest.fixture
def switch():
    with install():
        yield


def parts(device, **bounds):
    torch.manual_seed(0)
    head = TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    options = {"distribution_class": TanhNormal, "distribution_kwargs": bounds, "return_log_prob": True}
    spec = Bounded(-1, 1, (1,), device=device)
    return {
        "actor": ProbabilisticActor(head, ["loc", "scale"], spec=spec, **options).to(device),
        "plain": TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"]).to(device),
        "v": ValueOperator(nn.Linear(3, 1), ["observation"]).to(device),
        "q": ValueOperator(MLP(4, 1, num_cells=[]), ["observation", "action"]).to(device),
    }


def batch():
    draw = functools.partial(torch.rand, 6, generator=torch.Generator().manual_seed(1))
    ends = {"done": draw(1) > 0.7, "terminated": draw(1) > 2}
    after = {"observation": draw(3), "reward": draw(1), "state_value": draw(1), **ends}
    data = {"observation": draw(3), "action": draw(1), "action_log_prob": draw(), "state_value": draw(1), "next": after}
    return TensorDict(data | {"loc": draw(1), "scale": draw(1) + 1}, [6]).to(DEVICE)


LEARNERS = {
    "sac": lambda n, p: objectives.SACLoss(
        p["actor"], p["q"], alpha_init=n(0.5), target_entropy=n(-1), min_alpha=n(0.1)
    ),
    "crossq": lambda n, p: objectives.CrossQLoss(p["actor"], p["q"], alpha_init=n(0.5), target_entropy=n(-1)),
    "redq": lambda n, p: objectives.REDQLoss(p["actor"], p["q"], alpha_init=n(0.5), target_entropy=n(-1)),
    "cql": lambda n, p: objectives.CQLLoss(p["actor"], p["q"], temperature=n(2), target_entropy=n(-1)),
    "iql": lambda n, p: objectives.IQLLoss(p["actor"], p["q"], p["v"], temperature=n(2), expectile=n(0.7)),
    "td3": lambda n, p: objectives.TD3Loss(p["plain"], p["q"], bounds=(n(-1), n(1)), policy_noise=n(0.1)),
    "ppo": lambda n, p: objectives.ClipPPOLoss(p["actor"], p["v"], clip_epsilon=n(0.1), entropy_coeff=n(0.1)),
    "kl": lambda n, p: objectives.KLPENPPOLoss(p["actor"], p["v"], beta=n(2), critic_coeff=n(0.5), clip_value=n(1)),
    "a2c": lambda n, p: objectives.A2CLoss(p["actor"], p["v"], entropy_coeff=n(0.1), critic_coeff=n(0.5)),
    "gae": lambda n, p: value.GAE(gamma=n(0.9), lmbda=n(0.8), value_network=p["v"]),
    "gae alone": lambda n, p: value.GAE(gamma=n(0.9), lmbda=n(0.8), value_network=None),
    "td0": lambda n, p: value.TD0Estimator(gamma=n(0.9), value_network=p["v"]),
    "td1": lambda n, p: value.TD1Estimator(gamma=n(0.9), value_network=p["v"]),
    "lambda": lambda n, p: value.TDLambdaEstimator(gamma=n(0.9), lmbda=n(0.8), value_network=p["v"]),
    "vtrace": lambda n, p: value.VTrace(gamma=n(0.9), rho_thresh=n(2), actor_network=p["actor"], value_network=p["v"]),
}


@pytest.mark.parametrize("is_moved", [False, True], ids=["built there", "moved"])
@pytest.mark.parametrize("name", LEARNERS)
def test_a_numpy_setting_gives_what_a_float_gives(name, is_moved, switch):
    results = []
    for number in (float, np.float64):
        learner = LEARNERS[name](number, nets := parts("cpu" if is_moved else DEVICE))
        if isinstance(learner, objectives.LossModule):
            learner.make_value_estimator(gamma=number(0.9))
        if is_moved and not isinstance(learner, objectives.LossModule):
            nn.ModuleDict(nets).to(DEVICE)
        torch.manual_seed(2)
        results.append((learner.to(DEVICE) if is_moved else learner)(batch()).detach())
    assert_same(*results, 1e-6)


def test_on_the_cpu_a_numpy_setting_stays_as_it_is(switch):
    assert LEARNERS["gae"](np.float64, parts("cpu")).gamma.dtype == torch.float64


@pytest.mark.parametrize("option", [{"storing_device": DEVICE}, {"auto_cast_to_device": True}], ids=str)
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_rollout_that_torchrl_moves_has_the_values_of_the_cpu(device, option, switch):
    class Policy(nn.Linear):
        def forward(self, observation):
            return super().forward(observation.float())

    results, policy = [], TensorDictModule(Policy(11, 3), ["observation"], ["action"]).requires_grad_(False)
    for options in ({}, option):
        (env := GymEnv("Hopper-v5", device=device)).set_seed(0)
        results.append(env.rollout(4, policy.to(DEVICE if "auto_cast_to_device" in options else "cpu"), **options))
    assert results[1]["observation"].is_mps == ("storing_device" in option or device is None)
    for key in ("observation", "action", ("next", "observation")):
        torch.testing.assert_close(results[1][key].cpu().float(), results[0][key].float())


BOUNDS = {
    "none": dict,
    "numbers": lambda: {"low": -2, "high": 3.0, "tanh_loc": True},
    "on the cpu": lambda: {"low": -torch.ones(1), "high": torch.ones(1), "tanh_loc": True},
    "on the device": lambda: {"low": -torch.ones(1, device=DEVICE), "high": torch.ones(1, device=DEVICE)},
    "wide": lambda: {"low": -torch.ones(1, device=DEVICE), "high": 2.0, "tanh_loc": True},
}


@pytest.mark.parametrize("bounds", BOUNDS)
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_an_update_has_stocks_numbers_and_does_not_wait(name, bounds):
    def update():
        loss, data = LEARNERS[name](float, parts(DEVICE, **BOUNDS[bounds]())), batch()
        data["advantage"] = data["value_target"] = data["state_value"]
        loss(data.clone())
        torch.manual_seed(3)
        with traffic() as spent:
            terms = loss(data)
            sum(term for key, term in terms.items() if key.startswith("loss")).backward()
        return terms.detach(), [each.grad for each in loss.parameters()], spent["waits"]

    stock = update()
    with install():
        ours = update()
    # With bounds of ±1 on the device, the switch keeps a rescaling by 1 that stock leaves out. A GPU may round it.
    tolerance = ROUNDING if bounds == "on the device" else 0.0
    assert_same(ours[0], stock[0], tolerance)
    torch.testing.assert_close(ours[1], stock[1], rtol=tolerance, atol=tolerance)
    assert stock[2] >= 3 and ours[2] == 0


def test_bad_bounds_are_refused_and_an_edit_counts(switch):
    loc, low, high = (torch.full((2,), each, device=DEVICE) for each in (9.0, -1.0, 1.0))
    assert TanhNormal(loc, 1.0, low=low, high=high).high is high
    high.data.mul_(4)
    assert TanhNormal(loc, 1.0, low=low, high=high).deterministic_sample.min() > 3.9
    for bounds in ({"low": low.fill_(5), "high": high}, {"low": 1, "high": 1}, {"low": torch.ones(2)}):
        with pytest.raises(RuntimeError, match="strictly greater"):
            TanhNormal(loc, 1.0, **bounds)


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=str)
def test_it_is_still_compiled_in_one_graph(device, switch):
    def likeliest(loc):
        return TanhNormal(loc, loc.exp(), low=-2.0, high=2.0).deterministic_sample

    loc = torch.ones(2, device=device)
    torch.testing.assert_close(torch.compile(likeliest, backend="eager", fullgraph=True)(loc), likeliest(loc))


@pytest.mark.parametrize("is_ready", [True, False], ids=["a ready env, with no switch", "under the switch"])
def test_a_trainer_is_built_from_an_env(is_ready):
    with contextlib.nullcontext() if is_ready else install():
        env, nets = mps_ready("Pendulum-v1") if is_ready else GymEnv("Pendulum-v1", device=DEVICE), parts(DEVICE)
        before = [each.clone() for each in nets["v"].parameters()]
        sizes = {"total_frames": 16, "frames_per_batch": 8, "minibatch_size": 4, "progress_bar": False}
        (trainer := PPOTrainer.from_env(env, actor=nets["actor"], critic=nets["v"], **sizes)).train()
    assert trainer.collected_frames == 16 and not any(map(torch.equal, before, nets["v"].parameters()))
