import pytest
import torch
from device import DEVICE
from kit import MM_ERROR, acting
from tensordict import TensorDict

from mps_transforms._diagnosis.errors import NEW_NAMES, add_note

pytestmark = pytest.mark.only_on("mps")


def raised_by(line):
    with pytest.raises(Exception) as caught:
        line()
    return caught.value


@pytest.mark.parametrize(
    ("line", "kind", "repair"),
    [
        (lambda: torch.ones(2).double().to(DEVICE), "float64", "x.float()"),
        (lambda: torch.ones(2) + torch.ones(2, device=DEVICE), "device", "x.to(y.device)"),
        (lambda: torch.ones(2, device=DEVICE).numpy(), "device", "x.cpu()"),
        (lambda: torch.special.ndtri(torch.ones(2, device=DEVICE)), "no-kernel", "PYTORCH_ENABLE_MPS_FALLBACK"),
        (lambda: torch.ones(2).cuda(), "cuda", "torch.device('mps')"),
    ],
)
def test_a_known_error_gets_the_users_line_and_the_repair_once(line, kind, repair):
    error = raised_by(line)
    note = add_note(error)
    assert f"[{kind}] {__file__}:{line.__code__.co_firstlineno}" in note and repair in note
    assert add_note(error) is None and error.__notes__ == [note]


def test_a_tensor_that_a_policy_left_behind_is_named():
    class Shifted(torch.nn.Linear):
        def forward(self, observation):
            return super().forward(observation) + self.shift

    network = Shifted(2, 2).to(DEVICE)
    network.shift = torch.ones(2)
    error = raised_by(lambda: acting(network)(TensorDict(observation=torch.ones(2, device=DEVICE))))
    assert "policy.module.shift = policy.module.shift.to('mps')" in add_note(error)


def test_a_macs_words_for_a_matrix_product_of_two_devices_are_known():
    assert "x.to(y.device)" in add_note(RuntimeError(MM_ERROR))


def test_any_other_error_is_left_alone():
    assert add_note(error := raised_by(lambda: 1 / 0)) is None and not hasattr(error, "__notes__")


@pytest.mark.parametrize("old", NEW_NAMES)
def test_a_name_that_torchrl_has_removed_gets_one_that_it_has(old):
    with pytest.raises(ImportError) as caught:
        exec(f"from torchrl.envs import {old}")
    exec(repair := add_note(caught.value).splitlines()[-1].strip(), names := {})
    assert repair.split()[-1] in names
