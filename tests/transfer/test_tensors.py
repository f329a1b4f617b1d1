import gc

import pytest
import torch
from device import CPU, DEVICE, traffic

from mps_transforms._transfer.tensors import move, move_and_convert

accelerator = pytest.mark.only_on("mps", "cuda")


def mixed():
    return [torch.rand(3, 2).double(), torch.tensor([True]), torch.rand(5), torch.arange(7), torch.tensor([False] * 3)]


@accelerator
def test_a_round_trip_is_one_transfer_per_dtype_and_one_wait():
    with traffic() as up:
        there = move(mixed_ := mixed(), DEVICE)
    with traffic() as down:
        back = move(there, CPU)
    assert (up["uploads"], up["waits"], down["downloads"], down["waits"]) == (3, 0, 3, 1)
    torch.testing.assert_close(back, [mixed_[0].float(), *mixed_[1:]], rtol=0, atol=0)


@accelerator
@pytest.mark.parametrize(("size", "waits"), [(4, 0), (2**21, 1)])
def test_a_source_may_be_changed_or_freed_at_once(size, waits):
    source = torch.ones(size, pin_memory=DEVICE.type == "cuda")
    move([torch.ones(1, device=DEVICE)], CPU)  # Nothing else is in flight.
    with traffic() as spent:
        (there,) = move([source], DEVICE)
    assert spent["waits"] == waits
    source.zero_()
    del source
    gc.collect()
    assert there.sum().item() == size


@pytest.mark.parametrize(("size", "waits"), [(4, 0), (2**21, 1)])
def test_a_large_source_is_waited_for_on_any_device(size, waits, monkeypatch):
    # PyTorch's meta device takes the branch that cuda takes, and every machine has it.
    waited = []
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    move([torch.ones(size)], torch.device("meta"))
    assert len(waited) == waits


@accelerator
def test_an_interrupted_download_waits_for_what_is_in_flight():
    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to and args[0].dtype == torch.int64:
                raise KeyboardInterrupt
            return func(*args, **kwargs or {})

    there = move([torch.ones(2), torch.arange(2)], DEVICE)
    with traffic() as spent, pytest.raises(KeyboardInterrupt), Interrupting():
        move(there, CPU)
    assert (spent["downloads"], spent["waits"]) == (1, 1)


def test_strided_and_zero_dim_views_arrive_whole():
    grid = torch.arange(12.0).view(3, 4)
    views = lambda t: [t[:, -1], t.T, t[1, 2], t[:1].expand(3, 4), t[:0]]  # noqa: E731
    torch.testing.assert_close(move(views(grid.to(DEVICE)), CPU), views(grid))
    for view, moved in zip(views(grid), views(grid.to(DEVICE)), strict=True):
        assert move([view], DEVICE)[0].cpu().equal(view) and move([moved], CPU)[0].equal(view)


def test_changing_one_result_leaves_the_graph_of_another_valid():
    first, second = move([torch.ones(2), torch.ones(2)], DEVICE)
    weight = torch.ones(2, device=DEVICE, requires_grad=True)
    loss = (first * weight).sum()
    second.zero_()
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


def test_gradients_cross_and_only_where_asked():
    wide = torch.ones(2, dtype=torch.float64, requires_grad=True)
    tracked, plain = move([wide, torch.ones(2)], DEVICE)
    (tracked * 3).sum().backward()
    assert wide.grad.tolist() == [3, 3] and not plain.requires_grad


def test_widening_happens_on_the_cpu():
    assert move_and_convert(torch.tensor([0.5], device=DEVICE), torch.float64, CPU).equal(torch.tensor([0.5]).double())


@pytest.mark.only_on("mps")
def test_uploads_that_nobody_waits_for_hold_bounded_memory():
    with traffic() as spent:
        for _ in range(20):
            move([torch.zeros(2**18)], DEVICE)
    assert spent["waits"] in (4, 5)
