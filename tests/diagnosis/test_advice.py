import contextlib

import pytest
import torch
from device import DEVICE, NAME, traffic
from kit import assert_same, linear_policy, ready, tutorial_actor
from torchrl.objectives import ClipPPOLoss

from mps_transforms import diagnose, install


@pytest.mark.only_on("mps")
def test_the_repair_of_a_tanh_normal_keeps_its_numbers_and_ends_the_losss_waits():
    env = ready("Pendulum-v1")
    policy = tutorial_actor(env)
    with torch.no_grad():
        batch = env.rollout(8, policy).set("advantage", torch.ones(8, 1, device=DEVICE))
    report = diagnose(env, policy, device=NAME)
    assert report.ok and "For speed: [waits] policy" in str(report) and "install()" in report._repr_html_()
    results, waits = [], []
    for repair in (contextlib.nullcontext, install):
        loss = ClipPPOLoss(policy, None, functional=False)
        with repair():
            loss(batch)
            torch.manual_seed(0)
            with traffic() as spent:
                results.append(loss(batch))
            waits.append((spent["waits"], len(diagnose(env, policy, device=NAME).advice)))
    assert_same(*results)
    assert waits[0][0] >= 2 and waits[1] == (0, 0)


def test_there_is_none_for_the_cpu_or_for_a_policy_that_does_not_wait():
    env = ready("Pendulum-v1")
    assert not diagnose(env, tutorial_actor(env), device="cpu").advice
    assert not diagnose(env, linear_policy(3), device=NAME).advice
