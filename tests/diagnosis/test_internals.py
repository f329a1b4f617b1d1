"""Pins for the private names that `diagnose` reads."""

from torch import nn
from torchrl.data import ReplayBuffer

from mps_transforms._diagnosis import internals


def test_a_module_keeps_its_attributes_in_these_tables():
    module = nn.BatchNorm1d(1)
    module.child = nn.Identity()
    names = {name for table in internals.MODULE_TABLES for name in vars(module)[table]}
    assert {"weight", "running_mean", "child"} <= names


def test_prefetching_can_be_read_off_a_buffer():
    assert internals.prefetches(ReplayBuffer(batch_size=1, prefetch=1))
    assert not internals.prefetches(ReplayBuffer(batch_size=1))


def test_pytorch_ships_its_dispatch_table():
    lacking = internals.operators_without_mps_kernel()
    assert {"special_ndtri", "_pdist_backward"} <= lacking
    assert lacking.isdisjoint({"add", "addmm", "tanh", "convolution", "native_batch_norm", "mkldnn_rnn_layer"})
