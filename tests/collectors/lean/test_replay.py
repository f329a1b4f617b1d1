import numpy as np
import pytest
import torch

from mps_transforms._collectors.lean.recording import RecordedFunction

CODE = {
    "arithmetic": lambda a, b: -(((a + b) * 0.1 - b) ** 2) / (0.3 - a) / 7,
    "choices": lambda a, b: torch.where(~(a > b) | (b > 0) & (a > 0), a.clone(), 0) + torch.zeros_like(b),
    "a choice by the method": lambda a, b: (a > 0).where(b > 0, a > b),
    "a broadcast": lambda a, b: a[:, :1] * b[0] + 1e-30,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "float16"])
@pytest.mark.parametrize("name", CODE)
def test_numpy_gives_pytorchs_bits_and_no_warning(name, dtype):
    recorded = RecordedFunction(lambda leaves: leaves | {"y": CODE[name](leaves["a"], leaves["b"])}, None)
    for _ in range(3):
        a, b = (torch.randn(2, 16, 37) * 10.0 ** torch.randint(-20, 20, (2, 16, 37))).to(getattr(torch, dtype))
        found, expected = recorded({"a": a.numpy(), "b": b.numpy()})["y"], CODE[name](a, b).numpy()
        np.testing.assert_array_equal(found, expected, strict=True)
