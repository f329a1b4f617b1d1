import contextlib

import numpy as np
import pytest
import torch
from device import CPU, DEVICE
from kit import ROUNDING, assert_same
from switch_kit import both_ways, game, player
from tensordict import TensorDict
from torchrl import data as rl
from torchrl.collectors import Collector
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import DDPGLoss, SoftUpdate
from torchrl.trainers.algorithms import DDPGTrainer

from mps_transforms import make_collector, ready_buffer


def train(device, stored_on, explicit=False):
    np.random.seed(0)  # The sampler's.
    actor, critic = player(device), ValueOperator(MLP(10, 1, num_cells=[8]), ["observation", "action"]).to(device)
    loss, sizes = DDPGLoss(actor, critic), {"frames_per_batch": 8, "total_frames": 24}
    buffer = rl.TensorDictPrioritizedReplayBuffer(
        alpha=0.5, beta=0.5, storage=rl.LazyTensorStorage(50, device=stored_on), batch_size=4
    )
    if explicit:
        collector, buffer = make_collector(game(None), actor, device=device, **sizes), ready_buffer(buffer, device)
    else:
        collector = Collector(game(device), actor, **sizes)
    with contextlib.closing(collector.env):
        DDPGTrainer(
            collector=collector,
            total_frames=24,
            frame_skip=1,
            optim_steps_per_batch=2,
            loss_module=loss,
            optimizer=torch.optim.SGD(loss.parameters(), 1e-3),
            replay_buffer=buffer,
            target_net_updater=SoftUpdate(loss, tau=0.1),
            progress_bar=False,
            enable_logging=False,
        ).train()
    return [TensorDict.from_module(actor).data]


@pytest.mark.only_on("mps")
@pytest.mark.parametrize("stored", ["on the cpu", "on the device"])
def test_a_stock_trainer_learns_the_cpus_weights(stored):
    (weights,) = both_ways(lambda device: train(device, CPU if "cpu" in stored else device), 1e-5)
    torch.manual_seed(0)
    assert (weights != TensorDict.from_module(player(DEVICE)).data).any()


def test_so_does_one_with_a_ready_buffer_and_no_switch():
    (theirs,) = train(CPU, CPU)
    torch.manual_seed(0)
    assert_same(*train(DEVICE, CPU, explicit=True), theirs, 1e-5 + ROUNDING)
