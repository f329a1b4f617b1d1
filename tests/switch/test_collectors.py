import copy
import functools
import gc
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torchrl
from device import CPU, DEVICE, traffic
from kit import acting, assert_acted_by, assert_close, assert_delivered, assert_on
from switch_kit import both_ways, game, player, simulator
from torchrl import collectors, envs
from torchrl.collectors import Collector
from torchrl.collectors.distributed import RayCollector
from torchrl.data import LazyTensorStorage, MultiStep, ReplayBuffer

from mps_transforms import install

pytestmark = pytest.mark.only_on("mps")
SIZES = {"frames_per_batch": 8, "total_frames": 24}


def trained(collector, policy):
    """The batches of a loop that changes the policy after each."""
    batches = []
    for batch in collector:
        batches.append(batch.clone())
        with torch.no_grad():
            policy.module[0].weight *= 0.5
        collector.update_policy_weights_()
    collector.shutdown()
    return batches


WAYS = {
    "env and policy there": lambda device, policy: (Collector(game(device), policy, **SIZES), device),
    "device": lambda device, policy: (Collector(game(None), policy, device=device, **SIZES), device),
    "function": lambda device, policy: (Collector(lambda: game(device), policy, **SIZES), device),
    "by name": lambda device, policy: (
        Collector(create_env_fn=[game], create_env_kwargs={"device": device}, policy_factory=lambda: policy, **SIZES),
        device,
    ),
    "stored on the cpu": lambda device, policy: (Collector(game(device), policy, storing_device="cpu", **SIZES), CPU),
    "collected on the cpu": lambda device, policy: (Collector(game(device), policy, device="cpu", **SIZES), CPU),
    "policy_device": lambda device, policy: (Collector(game("cpu"), policy, policy_device=device, **SIZES), CPU),
    "postproc": lambda device, policy: (Collector(game(device), policy, postproc=MultiStep(0.9, 3), **SIZES), device),
    "random frames and a limit": lambda device, policy: (
        Collector(game(None), policy, device=device, init_random_frames=8, max_frames_per_traj=3, **SIZES),
        device,
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_batches_are_the_cpus_and_lie_where_stock_torchrl_puts_them(way):
    def program(device):
        collector, place = WAYS[way](device, policy := player(device))
        batches = trained(collector, policy)
        assert {batch["observation"].device for batch in batches} == {place}
        return batches

    both_ways(program)


def test_a_batch_waits_once_and_the_env_is_moved_as_stock_torchrl_moves_it():
    with install():
        collector = Collector(env := game(None), player(DEVICE), device="mps", postproc=MultiStep(0.9, 3), **SIZES)
        with traffic() as spent:
            assert len(list(collector)) == 3
    assert spent["waits"] == 3 and isinstance(collector, Collector)
    assert_on(env.reset())


def test_nothing_is_calibrated_unasked():
    with install(), pytest.raises(RuntimeError, match="init_stats"):
        env = envs.TransformedEnv(simulator(DEVICE), norm := envs.ObservationNorm(in_keys=["observation"]))
        Collector(env, player(DEVICE), **SIZES)
    assert not norm.initialized


class Naming(torch.nn.Linear):
    def forward(self, observation):
        return super().forward(observation.to(DEVICE))


@pytest.mark.parametrize("kind", ["global", "closure"])
def test_a_policy_whose_code_needs_the_device_acts_there(kind):
    network = Naming(9, 1).to(DEVICE) if kind == "global" else torch.nn.Linear(9, 1).to(DEVICE)
    policy = acting(network if kind == "global" else lambda observation: network(observation))
    with install():
        batch = next(iter(Collector(game(DEVICE), policy, **SIZES)))
    assert_delivered(batch)
    assert_close(batch["action"], network(batch["observation"]))


def test_a_collector_on_the_cpu_and_a_subclass_are_left_as_they_are():
    class Own(Collector):
        pass

    def make():
        return simulator("mps" if wanted else None)

    wanted = False
    with install():
        stock, own = Collector(make, **SIZES), Own(game(DEVICE), player(DEVICE), **SIZES)
    assert (type(stock), type(own)) == (Collector, Own)
    assert next(iter(stock))["observation"].dtype == torch.float64
    assert_acted_by(own.policy, next(iter(own)))


def test_a_thread_fills_a_buffer_with_the_weights_that_it_was_last_sent():
    with install():
        policy, buffer = player(DEVICE), ReplayBuffer(storage=LazyTensorStorage(8, device=DEVICE))
        collector = Collector(game(DEVICE), policy, frames_per_batch=8, replay_buffer=buffer)
        collector.start()
        with torch.no_grad():
            policy.module[0].weight *= -1
        collector.update_policy_weights_()
        wanted = buffer.write_count + 24
        while buffer.write_count < wanted:
            time.sleep(0.01)
        collector.async_shutdown()
    assert_acted_by(policy, buffer[:])


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize(
    ("make", "shape", "kind"),
    [
        (lambda make, *a, **k: collectors.MultiSyncCollector([make] * 2, *a, **k), (2, 4), "MultiSyncCollector"),
        (lambda make, *a, **k: collectors.MultiCollector([make] * 2, *a, sync=True, **k), (2, 4), "MultiSyncCollector"),
        (lambda make, *a, **k: collectors.MultiAsyncCollector([make] * 2, *a, **k), (8,), "MultiAsyncCollector"),
        (
            lambda make, *a, **k: Collector(envs.EnvCreator(make), *a, num_collectors=2, **k),
            (8,),
            "MultiAsyncCollector",
        ),
        (collectors.AsyncCollector, (8,), "MultiAsyncCollector"),
    ],
)
def test_workers_keep_stock_defaults(make, shape, kind):
    with install():
        collector = make(functools.partial(game, DEVICE), policy := player(DEVICE), **SIZES)
        batch = next(iter(collector))
        collector.shutdown()
    assert batch.shape == shape and isinstance(collector, getattr(collectors, kind))
    assert_delivered(batch)
    assert_acted_by(policy, batch)


@pytest.mark.xdist_group("ray")
def test_a_ray_collector():
    with install():
        collector = RayCollector(
            [lambda: envs.GymEnv("InvertedDoublePendulum-v5", device="mps")], policy := player(DEVICE), **SIZES
        )
        batch = next(iter(collector))
        collector.shutdown(shutdown_ray=True)
    assert isinstance(collector, RayCollector)
    assert_delivered(batch)
    assert_acted_by(policy, batch)


def test_a_weight_updater_is_given_to_a_stock_collector():
    class Updater(collectors.VanillaWeightUpdater):
        def push_weights(self, *args, **kwargs):
            self.pushed = True

    with install():
        updater = Updater(policy_weights=None)
        collector = Collector(game(DEVICE), player(DEVICE), weight_updater=updater, **SIZES)
        collector.update_policy_weights_()
    assert type(collector) is Collector and updater.pushed and collector.next()["observation"].is_mps


@pytest.mark.usefixtures("start_method")
def test_the_backend_of_the_context_is_kept():
    with install(), torchrl.service_backend("process"):
        collector = Collector(functools.partial(game, None), player(DEVICE), policy_device=DEVICE, **SIZES)
    batch = collector.next()
    collector.shutdown()
    assert isinstance(collector, collectors.MultiCollector) and batch["action"].is_mps and batch["observation"].is_cpu


def test_a_collector_that_stays_stock_waits_for_its_actions():
    with install():
        collector = Collector(game("cpu"), policy := player(DEVICE), policy_device=DEVICE, return_same_td=True, **SIZES)
        batch = collector.next()
    assert type(collector) is Collector and batch["next", "reward"].isfinite().all()
    assert_acted_by(policy, batch)


def test_a_gym_env_that_the_collector_moves_is_as_lean_as_any():
    with install():
        collector = Collector(envs.GymEnv("Pendulum-v1"), None, device=DEVICE, **SIZES)
    assert collector.path() == "the lean path"


@pytest.mark.parametrize("make", [simulator, game])
def test_an_env_knows_its_collector_and_can_still_be_copied(make):
    with install():
        env = make(DEVICE)
        collector = Collector(env, player(DEVICE), **SIZES)
        assert env.collector is collector
        assert copy.deepcopy(env).collector is None


def test_an_env_that_was_moved_is_freed_with_its_collector():
    simulator(CPU)  # TorchRL keeps a traceback that holds the first env of a process.
    with install():
        env = simulator(CPU)
        Collector(env, player(DEVICE), device=DEVICE, **SIZES).next()
        freed = weakref.ref(env.unwrapped)
    del env
    for _ in range(3):  # Each weak table lets go of its values only once its key has been collected.
        gc.collect()
    assert freed() is None


LEAVES_ITS_ENV_OPEN = """
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, ParallelEnv
from mps_transforms import install

def collect(features):
    policy = TensorDictModule(torch.nn.Linear(features, 1), ["observation"], ["action"]).to("mps")
    env = ParallelEnv(1, lambda: GymEnv("Pendulum-v1"), mp_start_method="spawn")
    return Collector(env, policy, frames_per_batch=4, total_frames=4, device="mps").next()

if __name__ == "__main__":
    install()
    try:
        collect(features=8)
    except RuntimeError:
        print(collect(features=3).numel())
"""


@pytest.mark.processes
def test_a_program_ends_though_its_collectors_failed_or_were_never_shut_down(tmp_path):
    (tmp_path / "program.py").write_text(LEAVES_ITS_ENV_OPEN)
    assert subprocess.check_output([sys.executable, tmp_path / "program.py"], text=True, timeout=200) == "4\n"
