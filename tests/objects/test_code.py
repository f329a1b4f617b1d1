import functools

import pytest
import torch
from device import DEVICE
from kit import acting

from mps_transforms._objects.code import code_mentions_mps, mentions_mps

pytestmark = pytest.mark.only_on("mps")
device = DEVICE


def helper(x):
    return x.to(device)


class Built(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1, device=device)

    def forward(self, x):
        return super().forward(x).to(x.device)  # An attribute with the global's name.


class Moving(Built):
    def forward(self, x):
        return [helper(each) for each in x]


def closing_over(value):
    return lambda x: (x, value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: x.to("mps"),
        lambda: lambda x, where=DEVICE: x.to(where),
        lambda: closing_over(Built()),
        lambda: closing_over({"settings": ["mps"]}),
        Moving,
    ],
)
def test_code_that_names_the_device_is_found(make):
    assert code_mentions_mps(acting(make()))


def test_a_network_that_was_only_built_there_is_free_of_it():
    assert not code_mentions_mps(acting(Built())) and mentions_mps(Built())
    assert not mentions_mps(closing_over("cpu")) and mentions_mps(functools.partial(print, device="mps"))
