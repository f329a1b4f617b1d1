import logging
import platform
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from device import CPU, DEVICE, NAME, traffic
from kit import Wide, assert_on, linear_policy
from tensordict import TensorDict, lazy_stack
from torch.utils.checkpoint import checkpoint
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from mps_transforms import SafeDeviceCast, make_collector, mps_ready
from mps_transforms._transfer import devices
from mps_transforms._transfer.devices import resolve_device


@pytest.mark.parametrize("written", [NAME, NAME.upper(), f" {NAME} ", f"{NAME}:0", torch.device(NAME)])
def test_a_device_is_read_as_people_write_it(written):
    assert resolve_device(written) == DEVICE


@pytest.mark.parametrize("written", ["msp", "gpu", "", "meta", 1.5])
def test_a_misspelt_device_lists_the_right_ones(written):
    with pytest.raises(ValueError, match="'mps', 'cuda' or 'cpu'"):
        resolve_device(written)


@pytest.mark.only_on("mps")
def test_an_absent_device_says_why():
    with pytest.raises(RuntimeError, match=r"'cuda' is not available: .*CUDA"):
        resolve_device("cuda")
    with pytest.raises(RuntimeError, match="one GPU"):
        resolve_device("mps:1")


@pytest.mark.only_on("mps")
def test_the_default_is_mps_and_anything_else_is_logged(caplog, monkeypatch):
    with caplog.at_level(logging.INFO):
        assert resolve_device(None) == DEVICE and not caplog.records
        monkeypatch.setattr(devices, "why_no_mps", lambda: "this Python is an Intel build")
        assert resolve_device(None) == CPU
    assert caplog.messages == ["Using cpu, not mps: this Python is an Intel build."]


@pytest.mark.only_on("mps")
@pytest.mark.parametrize(
    ("system", "version", "works"),
    [
        *[("14.7.1", "2.14.1", True), ("14.0", "2.15.0", True), ("15.0", "2.16.0", True), ("26.1", "2.16.0", True)],
        *[("14.7.1", "2.16.0", False), ("14.0", "2.16.0.dev20260901", False)],
    ],
)
def test_the_system_is_checked_against_the_installed_torch(system, version, works, monkeypatch):
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        mac.setattr(platform, "mac_ver", lambda: (system, ("", "", ""), "arm64"))
        mac.setattr(torch, "__version__", type(torch.__version__)(version))
        assert resolve_device(None) == (DEVICE if works else CPU)
        if not works:
            with pytest.raises(RuntimeError, match=rf"needs macOS 15, and this is {system}; .*pip install 'torch<"):
                resolve_device("mps")


@pytest.mark.hands_over_the_device
def test_a_thread_that_is_waited_for_may_use_the_device():
    env = mps_ready(Wide(), device=DEVICE)
    with ThreadPoolExecutor(1) as executor:
        assert_on(executor.submit(env.rollout, 3).result())
        assert_on(env.rollout(3))
        assert_on(executor.submit(make_collector(env, linear_policy(3), frames_per_batch=4).next).result())


@pytest.mark.only_on("mps")
def test_a_tensordict_waits_only_if_it_leaves_the_device():
    resolve_device(DEVICE)
    here, there = TensorDict(a={"b": torch.ones(2)}, text="x"), TensorDict(a={"b": torch.ones(2, device=DEVICE)})
    with traffic() as staying:
        assert here.to("cpu").device == here.to(device=CPU).device == here.cpu().device == CPU
    assert staying["waits"] == 0 and there.to(CPU)["a", "b"].tolist() == [1, 1]


def test_autograds_thread_may_use_a_cast():
    net, cast = torch.nn.Linear(2, 2, device=DEVICE), SafeDeviceCast(DEVICE)
    checkpoint(lambda x: net(cast(x)).tanh(), torch.ones(3, 2), use_reentrant=False).sum().backward()
    assert net.weight.grad.abs().sum().item() > 0


@pytest.mark.only_on("mps")
def test_a_thread_is_refused_while_another_is_copying():
    def copy():
        with ThreadPoolExecutor(1, "second") as executor:
            executor.submit(SafeDeviceCast(DEVICE), torch.ones(1)).result()

    with pytest.raises(RuntimeError, match="'second_0' and 'MainThread' both use it"):
        devices.alone_on_mps(copy)
    assert SafeDeviceCast(DEVICE)(torch.ones(1)).device == DEVICE


@pytest.mark.only_on("mps")
def test_a_stock_collectors_background_thread_is_refused(monkeypatch):
    errors = queue.Queue()
    monkeypatch.setattr(threading, "excepthook", errors.put)
    buffer = ReplayBuffer(storage=LazyTensorStorage(8))
    Collector(Wide(), frames_per_batch=4, postproc=SafeDeviceCast(DEVICE), replay_buffer=buffer).start()
    assert "one thread at a time, and TorchRL runs Collector." in str(errors.get(timeout=60).exc_value)


SLICES = {
    "a column": lambda data: data[:, -1],
    "a chunk": lambda data: data.chunk(2, 1)[1],
    "every other": lambda data: data[::2],
    "expanded": lambda data: data[:1].expand(3, 4),
    "locked": lambda data: data[:, 1].lock_(),
    "a lazy stack": lambda data: lazy_stack([data[:, 0], data[:, 1]]),
}
DOWNLOADS = {
    "cpu": lambda data: data.cpu(),
    "to": lambda data: data.to("cpu"),
    "by name, with a dtype": lambda data: data.to(device=torch.device("cpu"), dtype=torch.float32),
    "under a parent": lambda data: TensorDict(part=data).cpu()["part"],
}


@pytest.mark.parametrize("download", DOWNLOADS)
@pytest.mark.parametrize("part", SLICES)
def test_a_slice_of_a_batch_comes_down_right_in_one_wait(part, download):
    data = TensorDict(x=torch.rand(3, 4, 2), next={"reward": torch.rand(3, 4, 1)}, batch_size=[3, 4])
    there = SLICES[part](SafeDeviceCast(DEVICE)(data))
    with traffic() as spent:
        back = DOWNLOADS[download](there)
    assert (back == SLICES[part](data)).all() and spent["waits"] <= 1
    assert type(back) is type(there) and (back.is_locked == there.is_locked or download == "under a parent")


def test_so_does_one_that_moves_in_place_or_for_a_block():
    data = TensorDict(x=torch.rand(3, 4), batch_size=[3, 4])
    first, second = (SafeDeviceCast(DEVICE)(data)[:, index] for index in (0, 1))
    with second.to("cpu") as here:
        here["y"] = here["x"] * 2
    assert first.to("cpu", inplace=True) is first and first["x"].equal(data["x"][:, 0])
    assert second["y"].device == DEVICE and second["y"].cpu().equal(2 * data["x"][:, 1])
