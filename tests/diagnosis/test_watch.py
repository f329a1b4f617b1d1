import contextlib
import copy
import inspect
import io
import threading

import numpy as np
import pytest
import softmps
import torch
from device import COUNTERS, CPU, DEVICE
from kit import ROUNDING
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import DeviceCastTransform, GymEnv, TransformedEnv
from torchrl.modules import NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss

from mps_transforms._diagnosis.watch import watch_transfers

COUNTS = ("waits", "uploads", "downloads", "bytes_up", "bytes_down")
EVENTS_AND_STREAMS = [torch.mps.Event, torch.cuda.Event, torch.cuda.Stream]
EVENTS_AND_STREAMS += [torch.mps.Stream] if torch.__version__ >= "2.15" else []
on_accelerators = pytest.mark.only_on("mps", "cuda")


def counts(seen):
    return tuple(getattr(seen, name) for name in COUNTS)


@contextlib.contextmanager
def watched():
    """`watch_transfers`, checked against its own lines and against the software device's counters."""
    with softmps.traffic() if COUNTERS else contextlib.nullcontext() as spent, watch_transfers() as seen:
        yield seen
    assert counts(seen) == tuple(sum(getattr(line, name) for line in seen.lines) for name in COUNTS)
    if COUNTERS:
        assert counts(seen) == tuple(spent[name] for name in COUNTS), seen


def synchronize():
    torch.get_device_module(DEVICE).synchronize()


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def save_and_load(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)


# `host` is [0., 1., 2., 3.]. `x` is the same on the device, `ints` is `x.long()` and `mask` is `x > 1`.
COSTS = {
    "x * 2 + host[1]": (0, 0, 0, 0, 0),
    "x.clone().to(DEVICE, torch.float16)": (0, 0, 0, 0, 0),
    "host.nonzero().sum().item(), host[host > 1], str(host)": (0, 0, 0, 0, 0),
    "x.to('meta'), x[:0].cpu(), host[:0].to(DEVICE)": (0, 0, 0, 0, 0),
    "host.to(DEVICE)": (1, 1, 0, 16, 0),
    "host.to(DEVICE, torch.float16)": (1, 1, 0, 8, 0),
    "host.to(DEVICE, non_blocking=True)": (0, 1, 0, 16, 0),
    "host.type_as(x)": (1, 1, 0, 16, 0),
    "x.copy_(host)": (1, 1, 0, 16, 0),
    "x.copy_(host, non_blocking=True)": (0, 1, 0, 16, 0),
    "torch._foreach_copy_([x, host], [host.clone(), x])": (2, 1, 1, 16, 16),
    "torch.tensor([1.0, 2.0], device=DEVICE)": (1, 1, 0, 8, 0),
    "torch.as_tensor([1, 2], device=DEVICE)": (1, 1, 0, 16, 0),
    "torch.as_tensor(np.ones(3), dtype=torch.float32, device=DEVICE)": (1, 1, 0, 12, 0),
    "x.new_tensor(1)": (1, 1, 0, 4, 0),
    "x.cpu()": (1, 0, 1, 0, 16),
    "x.to('cpu', non_blocking=True), synchronize()": (1, 0, 1, 0, 16),
    "x.tolist()": (1, 0, 1, 0, 16),
    "x.numpy(force=True)": (1, 0, 1, 0, 16),
    "x[0].item()": (1, 0, 1, 0, 4),
    "float(x[0])": (1, 0, 1, 0, 4),
    "bool(mask[0])": (1, 0, 1, 0, 1),
    "range(ints[1])": (1, 0, 1, 0, 8),
    "f'{x[0]:.2f}'": (1, 0, 1, 0, 4),
    "torch.tensor([x[0], x[1]])": (2, 0, 2, 0, 8),
    "torch.tensor([ints[0], ints[1]], device=DEVICE)": (3, 1, 2, 16, 16),
    "save_and_load(x)": (2, 1, 1, 16, 16),
    "torch.equal(x, x)": (1, 0, 0, 0, 0),
    "torch.allclose(x, x)": (1, 0, 1, 0, 1),
    "torch.linspace(x[0], x[1], 3, device=DEVICE)": (2, 0, 2, 0, 8),
    "torch.linalg.cholesky(torch.eye(2, device=DEVICE))": (1, 0, 1, 0, 1),
    "x.nonzero()": (1, 0, 0, 0, 0),
    "torch.where(mask)": (1, 0, 0, 0, 0),
    "x.masked_select(mask)": (1, 0, 0, 0, 0),
    "x.unique()": (1, 0, 0, 0, 0),
    "ints.bincount()": (1, 0, 0, 0, 0),
    "x.repeat_interleave(ints)": (1, 0, 0, 0, 0),
    "x[ints], x.repeat_interleave(2), torch.where(mask, x, 0)": (0, 0, 0, 0, 0),
    "x[mask]": (1, 0, 0, 0, 0),
    "x[host.long()]": (1, 1, 0, 32, 0),
    "x[host > 1]": (1, 1, 0, 16, 0),
    "x[[0, 1]]": (1, 1, 0, 16, 0),
    "x.view(2, 2)[:, torch.tensor([1])]": (1, 1, 0, 8, 0),
    "x.__setitem__(0, 1.0)": (0, 0, 0, 0, 0),
    "x.__setitem__(mask, x[:2].clone())": (1, 0, 0, 0, 0),
    "x.__setitem__(host.long(), x.clone())": (1, 1, 0, 32, 0),
    "synchronize()": (1, 0, 0, 0, 0),
    "torch.accelerator.synchronize()": (1, 0, 0, 0, 0),
}
# What these read from the device depends on its kernels.
BY_KERNEL = ("save_and_load", "torch.allclose", "torch.linspace", "torch.linalg")
CODES = [pytest.param(it, marks=pytest.mark.software_device) if it.startswith(BY_KERNEL) else it for it in COSTS]


@on_accelerators
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("code", CODES)
def test_each_way_across_is_counted(code, mode):
    with mode():
        host = torch.arange(4.0)
        x = host.to(DEVICE)
        names = {**globals(), "np": np, "host": host, "x": x, "ints": x.long(), "mask": x > 1}
        with watched() as seen:
            eval(code, names)
        synchronize()
    assert counts(seen) == COSTS[code]


@on_accelerators
def test_printing_a_tensor_is_counted_and_reads_the_same():
    x = torch.arange(4).to(DEVICE)
    with watched() as seen:
        text = str(x)
    assert text == str(x)
    assert seen.waits > 0 and {line.file for line in seen.lines} == {__file__}


@on_accelerators
def test_a_stored_reference_to_synchronize_is_counted():
    stored = torch.get_device_module(DEVICE).synchronize
    with watched() as seen:
        number = next_line()
        stored()
    assert [(line.number, line.via, line.waits) for line in seen.lines] == [(number, "", 1)]


@on_accelerators
def test_a_backward_pass_is_charged_to_the_line_that_started_it():
    weight = torch.ones(4, requires_grad=True)
    loss = weight.to(DEVICE).sum()
    with watched() as seen:
        number = next_line()
        loss.backward()
    assert [(line.file, line.number, *counts(line)) for line in seen.lines] == [(__file__, number, 1, 0, 1, 0, 16)]


@on_accelerators
@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimiser_step_costs_nothing_and_gives_the_same_weights(foreach):
    def train(net):
        optimiser = torch.optim.Adam(net.parameters(), foreach=foreach)
        net(torch.ones(2, 3, device=DEVICE)).square().sum().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimiser.step()

    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(DEVICE)
    twin = copy.deepcopy(net)
    with watched() as seen:
        train(net)
    train(twin)
    assert counts(seen) == (0, 0, 0, 0, 0)
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=ROUNDING)


def pendulum_policy():
    return TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"]).to(DEVICE)


@on_accelerators
def test_a_stock_env_is_counted_with_the_synchronize_that_its_cast_stored():
    env = TransformedEnv(GymEnv("Pendulum-v1"), DeviceCastTransform(DEVICE, orig_device=CPU))
    policy = pendulum_policy()
    with torch.no_grad():
        env.rollout(2, policy)
        with watched() as seen:
            number = next_line()
            env.rollout(10, policy)
    assert min(seen.waits, seen.uploads, seen.downloads) >= 10
    assert {(line.file, line.number) for line in seen.lines} == {(__file__, number)}
    assert any(line.via.startswith("torchrl.envs.transforms.") and line.waits >= 10 for line in seen.lines)


@on_accelerators
def test_a_stock_collector_is_counted():
    collector = Collector(
        GymEnv("Pendulum-v1"), pendulum_policy(), frames_per_batch=20, policy_device=DEVICE, env_device=CPU
    )
    batches = iter(collector)
    next(batches)
    with watched() as seen:
        next(batches)
    collector.shutdown()
    assert min(seen.waits, seen.uploads, seen.downloads) >= 20
    assert seen.lines[0].via.startswith("torchrl.collectors.")


@on_accelerators
def test_a_learner_step_is_counted():
    net = TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)
    loss = ClipPPOLoss(actor, ValueOperator(nn.Linear(3, 1), ["observation"])).to(DEVICE)
    optimiser = torch.optim.Adam(loss.parameters())
    batch = TensorDict(observation=torch.randn(8, 3), advantage=torch.ones(8, 1), batch_size=8).to(DEVICE)
    with torch.no_grad():
        actor(batch)["value_target"] = batch["advantage"]
    with watched() as seen:
        terms = loss(batch)
        total = terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
        total.backward()
        optimiser.step()
        number = next_line()
        total.item()
    assert [counts(line) for line in seen.lines if line.number == number] == [(1, 0, 1, 0, 4)]
    assert all(line.via.startswith("torchrl.") for line in seen.lines if line.number != number)


@on_accelerators
def test_a_replay_buffer_on_the_cpu_is_counted():
    buffer = ReplayBuffer(storage=LazyTensorStorage(32), batch_size=4)
    batch = TensorDict(a=torch.ones(8, 3), b=torch.ones(8), batch_size=8).to(DEVICE)
    with watched() as written:
        buffer.extend(batch.to(CPU))
    with watched() as sampled:
        sample = buffer.sample()
        sample.to(DEVICE)
        synchronize()
    assert counts(written)[1:] == (0, 2, 0, 128)
    assert counts(sampled)[1:] == (2, 0, 64, 0)


@on_accelerators
def test_a_replay_buffer_on_the_device_is_counted():
    buffer = ReplayBuffer(storage=LazyTensorStorage(32, device=DEVICE), batch_size=4)
    batch = TensorDict(a=torch.ones(8, 3), b=torch.ones(8), batch_size=8).to(DEVICE)
    buffer.extend(batch)
    with watched() as seen:
        buffer.extend(batch)
        buffer.sample()
    assert seen.waits > 0
    assert all(line.via.startswith("torchrl.data.replay_buffers.") for line in seen.lines)


@on_accelerators
def test_the_report_leads_with_the_line_that_waits_most():
    x = torch.ones(4, device=DEVICE)
    with watched() as seen:
        number = next_line()
        x.cpu()
        for value in x:
            value.item()
    assert str(seen).splitlines() == [
        "waits: 5, uploads: 0 (0 bytes), downloads: 5 (32 bytes)",
        "    waits   uploads downloads  line",
        f"        4         0         4  test_watch.py:{number + 2}  value.item()",
        f"        1         0         1  test_watch.py:{number}  x.cpu()",
    ]


@on_accelerators
def test_the_report_names_the_library_line():
    x = torch.ones(4, device=DEVICE)
    with watched() as seen:
        torch.distributions.Exponential(x, validate_args=True)
    assert str(seen).splitlines()[-1].strip().startswith("via torch.distributions.distribution:")


@on_accelerators
def test_a_long_report_sums_up_the_rest():
    x = torch.ones(4, device=DEVICE)
    with watched() as seen:
        exec("x.cpu()\n" * 13, {"x": x})
    assert len(seen.lines) == 13
    assert str(seen).splitlines()[12:] == ["        3 in 3 more lines; see `.lines`"]


def test_work_on_the_cpu_costs_nothing():
    with watched() as seen:
        assert torch.tensor([1.0, 2.0]).to(CPU).sum().item() == 3
    assert str(seen) == "waits: 0, uploads: 0 (0 bytes), downloads: 0 (0 bytes)"


@on_accelerators
def test_blocks_nest_and_stop_counting_when_they_end():
    x = torch.ones(4, device=DEVICE)
    with watched() as outer:
        x.cpu()
        with watched() as inner, torch.inference_mode():
            torch.tensor([x[0]], device=DEVICE)
            synchronize()
        assert outer.waits == 4
        torch.tensor([1.0], device=DEVICE)
        synchronize()
    x.cpu()
    synchronize()
    assert (counts(inner), counts(outer)) == ((3, 1, 1, 4, 4), (6, 2, 2, 8, 20))
    assert {line.via for line in outer.lines} == {""}


@on_accelerators
def test_a_copy_that_fails_is_not_counted():
    x = torch.ones(4, device=DEVICE)
    with watched() as seen, pytest.raises(RuntimeError, match="size"):
        x.copy_(torch.ones(3))
    assert counts(seen) == (0, 0, 0, 0, 0)


def test_compiled_code_stays_compiled():
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    double = torch.compile(lambda x: x * 2, backend=backend, fullgraph=True)
    with watch_transfers():
        assert double(torch.ones(1)).item() == 2
    assert double(torch.ones(1)).item() == 2
    assert len(runs) == 2


def test_a_subclass_of_tensor_is_made_as_usual_during_and_after_a_block():
    class Tagged(torch.Tensor):
        pass

    source = torch.ones(2, requires_grad=True)
    with watch_transfers():
        during = Tagged(source), Tagged([1.0, 2.0])
    for alias, from_list in (during, (Tagged(source), Tagged([1.0, 2.0]))):
        assert type(alias) is type(from_list) is Tagged and alias.data_ptr() == source.data_ptr()
        assert torch.autograd.grad((alias * from_list).sum(), source)[0].tolist() == [1.0, 2.0]


def test_higher_order_operators_run():
    with watch_transfers():
        result = torch.cond(torch.tensor(True), torch.neg, torch.exp, (torch.ones(1),))
    assert result.tolist() == [-1]


def pytorch_state():
    owners = (torch._C, torch._tensor_str, torch.Tensor, *EVENTS_AND_STREAMS)
    names = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return names, torch._C._len_torch_dispatch_stack(), torch._C._only_lift_cpu_tensors()


@pytest.fixture
def untouched():
    with watch_transfers():  # PyTorch imports its compiler at a mode's first operator, and that adds names.
        torch.ones(1)
    return pytorch_state()


def test_everything_is_restored_after_an_exception(untouched):
    with pytest.raises(KeyError, match="mine"), watch_transfers(), watch_transfers():
        assert pytorch_state() != untouched
        raise KeyError("mine")
    assert pytorch_state() == untouched
    assert "__float__" not in vars(torch.Tensor) and not hasattr(torch._C._mps_deviceSynchronize, "__wrapped__")


@on_accelerators
def test_blocks_in_two_threads_are_apart_and_end_in_any_order(untouched):
    opened, may_close, theirs = threading.Event(), threading.Event(), []

    def other():
        with watch_transfers() as seen:
            theirs.append(seen)
            opened.set()
            may_close.wait(60)

    thread = threading.Thread(target=other)
    thread.start()
    assert opened.wait(60)
    with watched() as ours:
        synchronize()
        may_close.set()
        thread.join()
        synchronize()
    assert (ours.waits, theirs[0].waits) == (2, 0)
    assert pytorch_state() == untouched


@pytest.mark.parametrize(
    ("public", "private"),
    [
        (torch.mps.synchronize, "torch._C._mps_deviceSynchronize("),
        (torch.cuda.synchronize, "torch._C._cuda_synchronize("),
        (torch.accelerator.synchronize, "torch._C._accelerator_synchronizeDevice("),
        (torch._tensor_str._str, "_str_intern("),
    ],
)
def test_pytorch_still_calls_the_patched_names(public, private):
    assert private in inspect.getsource(public)


@pytest.mark.parametrize("owner", EVENTS_AND_STREAMS)
def test_waiting_for_an_event_or_a_stream_is_counted(owner, monkeypatch):
    # No machine can make them all, so the wait itself is left out.
    assert inspect.isfunction(vars(owner)["synchronize"])
    monkeypatch.setattr(owner, "synchronize", lambda self: None)
    with watch_transfers() as seen:
        owner.synchronize(None)
    assert seen.waits == 1
