import pytest
import torch
import torchrl
from device import DEVICE, NAME, traffic
from kit import assert_same, linear_policy, ready, tutorial_actor
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import ClipPPOLoss

from mps_transforms import diagnose


@pytest.mark.only_on("mps")
def test_the_repair_of_a_tanh_normal_keeps_its_numbers_and_ends_the_losss_waits():
    env = ready("Pendulum-v1")
    policy = tutorial_actor(env)
    with torch.no_grad():
        batch = env.rollout(8, policy).set("advantage", torch.ones(8, 1, device=DEVICE))
    report = diagnose(env, policy, device=NAME)
    assert report.ok and "For speed: [waits] policy" in str(report) and "Squashed" in report._repr_html_()
    results, waits = [], []
    for repair in ("", report.advice[0].repair):
        exec(repair, {"torch": torch, "torchrl": torchrl, "policy": policy})
        loss = ClipPPOLoss(policy, None, functional=False)
        torch.manual_seed(0)
        with traffic() as spent:
            terms = loss(batch)
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            results.append(terms.set("action", policy(batch.select("observation"))["action"]))
        waits.append(spent["waits"])
    assert_same(*results, 1e-4)
    assert waits[0] >= 2 and waits[1] == 0 and not diagnose(env, policy, device=NAME).advice


def test_there_is_none_for_the_cpu_or_for_a_policy_that_does_not_wait():
    env = ready("Pendulum-v1")
    assert not diagnose(env, tutorial_actor(env), device="cpu").advice
    assert not diagnose(env, linear_policy(3), device=NAME).advice
