import functools

import pytest
import torch
from device import CPU, DEVICE
from kit import Turns, acting, assert_acted_by, assert_on, ready
from policies import EDITS, Editable
from switch_kit import both_ways, game, player
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import AsyncBatchedCollector, Evaluator
from torchrl.envs import ActionMask, Compose, ExplorationType, GymEnv, StepCounter, TransformedEnv
from torchrl.modules import EGreedyModule

from mps_transforms import install

pytestmark = pytest.mark.only_on("mps")
SHORT = {"max_steps": 8, "num_trajectories": 2}


def scores(result):
    return TensorDict({name: torch.as_tensor(result[f"eval/{name}"]) for name in ("reward", "episode_length")})


@pytest.mark.parametrize("made", ["given", "by functions"])
@pytest.mark.parametrize("weights", ["its own", "given"])
def test_evaluation_in_the_background_gives_the_cpus_scores(weights, made):
    def program(device):
        learner, policy = player(device), player(device)
        if made == "given":
            evaluator = Evaluator(game(device), policy, **SHORT)
        else:
            evaluator = Evaluator(lambda: game(device), policy_factory=lambda env: policy, device=device, **SHORT)
        results = [evaluator.evaluate()]
        for _ in range(2):
            with torch.no_grad():
                (learner if weights == "given" else policy).module[0].weight *= -3
            assert evaluator.trigger_eval(learner if weights == "given" else None)
            results.append(evaluator.wait(timeout=60))
        results.append(evaluator.evaluate())
        evaluator.shutdown()
        return list(map(scores, results))

    first, second, *_ = both_ways(program)
    assert first["reward"] != second["reward"]


def test_an_evaluator_takes_an_env_from_mps_ready():
    with install():
        evaluator = Evaluator(env := ready(normalize=True), player(DEVICE, 11), **SHORT)
    evaluator.trigger_eval()
    assert evaluator.wait(timeout=60)["eval/reward"] > 0
    evaluator.shutdown()
    assert env.device == DEVICE


@pytest.mark.usefixtures("start_method")
def test_evaluation_in_a_process():
    def program(device):
        def make_policy(env=None):
            return player(device)

        evaluator = Evaluator(functools.partial(game, device), policy_factory=make_policy, backend="process", **SHORT)
        result = evaluator.evaluate(player(device))
        evaluator.shutdown()
        return [scores(result)]

    both_ways(program)


def test_a_policy_that_cannot_leave_the_device_is_evaluated_in_the_foreground_only():
    network = torch.nn.Linear(9, 1).to(DEVICE)
    with install():
        evaluator = Evaluator(game(DEVICE), acting(lambda observation: network(observation.to("mps"))), **SHORT)
        assert evaluator.evaluate()["eval/reward"] > 0
        with pytest.raises(RuntimeError, match=r"second thread.*evaluate\(\)"):
            evaluator.trigger_eval()


@pytest.mark.parametrize("env_on", [CPU, DEVICE])
def test_a_collector_with_an_inference_thread_follows_the_policy(env_on):
    with install():
        policy, makers = player(DEVICE), [functools.partial(game, env_on)] * 2
        collector = AsyncBatchedCollector(makers, policy=policy, frames_per_batch=8, env_backend="threading")
    batches = iter(collector)
    assert_acted_by(policy, next(batches).contiguous())
    with torch.no_grad():
        policy.module[0].weight *= -1
    before = collector._result_queue.qsize()
    *_, batch = (next(batches) for _ in range(before // 8 + 6))
    collector.shutdown()
    assert_on(batch, env_on)
    assert_acted_by(policy, batch.contiguous())


def test_an_evaluator_follows_every_kind_of_edit_and_a_closure():
    net = Editable()

    def evaluated(policy):
        env = GymEnv("Pendulum-v1", device=DEVICE)
        return Evaluator(env, policy, metrics_fn=lambda data: seen.append(data.clone()) or {}, **SHORT)

    for policy in (acting(net), acting(lambda observation: net(observation))):
        with install():
            evaluator, seen = evaluated(policy), []
        for name, edit in EDITS.items():
            edit(net, 0.5)
            evaluator.trigger_eval()
            evaluator.wait(timeout=60)
            with torch.no_grad():  # An evaluation puts the modules that it knows of in eval mode.
                expected = net(seen[-1]["observation"].to(DEVICE)).cpu() - float(net.training and policy.module is net)
            assert torch.allclose(seen[-1]["action"], expected, atol=1e-4), name
        evaluator.shutdown()


def test_an_evaluators_exploration_obeys_the_mask():
    with install():
        env = TransformedEnv(Turns(writes=False), Compose(ActionMask(), StepCounter(8))).to(DEVICE)
        legal = TensorDictModule(lambda mask: mask.long().argmax(-1), ["action_mask"], ["action"])
        policy = TensorDictSequential(legal, EGreedyModule(env.action_spec, eps_end=1.0).to(DEVICE))
        evaluator = Evaluator(env, policy, exploration_type=ExplorationType.RANDOM, **SHORT)
    assert evaluator.evaluate()["eval/num_episodes"] == 2  # The env asserts that each move is legal.
    evaluator.shutdown()
