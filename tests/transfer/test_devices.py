import logging

import pytest
import torch
from device import CPU, DEVICE, NAME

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
