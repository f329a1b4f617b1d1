"""What the installed PyTorch can't run on MPS: operators with no kernel, and calls that a kernel refuses."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _upstream

# MPS sends the first two to the CPU by itself. PyTorch picks the others only for CPU tensors.
_NO_KERNEL_NEEDED = re.compile(
    "embedding_renorm|_linalg_svd|mkldnn|_for_cpu|_native_multi|_transformer_|_fused_sdp|_nested_tensor_from_mask$"
)
_ON_THE_CPU = "y = operator(x.cpu()).to(x.device)"
REPAIR_WITHOUT_KERNEL = f"{_ON_THE_CPU}  # Or start Python with PYTORCH_ENABLE_MPS_FALLBACK=1."


class Refusal(NamedTuple):
    """A call that an MPS kernel raises on, though the CPU runs it."""

    applies: Callable[..., bool]
    """Takes the operator's positional arguments."""
    error: str
    cause: str
    repair: str
    lifted_in: str | None = None


def _drops_without_gradient(query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0.0, *_: Any) -> bool:
    return dropout > 0 and not torch.is_grad_enabled()


def _projects(data: Tensor, state: Sequence[Tensor] | Tensor, *_: Any) -> bool:
    """A packed sequence, whose second argument is its batch sizes, takes another kernel."""
    return not isinstance(state, Tensor) and state[0].shape[-1] != state[1].shape[-1]


def _pools_unevenly(data: Tensor, size: Sequence[int]) -> bool:
    """The heights alone decide which of the two sizes must divide the other."""
    large, small = (data.shape[-2:], size) if data.shape[-2] >= size[0] else (size, data.shape[-2:])
    return any(part and whole % part for whole, part in zip(large, small, strict=True))


def _broadcasts(data: Tensor, chance: Any = 0.5, *_: Any) -> bool:
    return isinstance(chance, Tensor) and chance.shape not in ((), data.shape)


_REFUSALS = {
    "scaled_dot_product_attention": Refusal(
        _drops_without_gradient,
        "attention for MPS does not support dropout",
        "MPS refuses attention with dropout when no gradient is needed, as in a rollout or a target network.",
        "policy.eval()  # While it acts. Or give the attention no dropout, or upgrade to torch 2.16.",
        lifted_in="2.16",
    ),
    "lstm": Refusal(
        _projects,
        "LSTM with projections is not currently supported",
        "MPS refuses an LSTM with proj_size.",
        "# Leave proj_size out, and put a torch.nn.Linear(hidden_size, proj_size) after the LSTM.",
    ),
    "adaptive_avg_pool2d": Refusal(
        _pools_unevenly,
        "Adaptive pool MPS",
        "MPS refuses adaptive average pooling between sizes that don't divide evenly.",
        f"{_ON_THE_CPU}  # Or pool to a divisor of the input's size, or upgrade to torch 2.16.",
        lifted_in="2.16",
    ),
    "bernoulli_": Refusal(
        _broadcasts,
        "bernoulli_mps_: probability and self tensor",
        "MPS refuses bernoulli_ with probabilities that only broadcast to the tensor's shape.",
        "x.bernoulli_(p.expand_as(x))",
    ),
}
REFUSALS = {name: it for name, it in _REFUSALS.items() if not it.lifted_in or torch.__version__ < it.lifted_in}
"""By operator, those of the installed PyTorch."""


def repair_without_kernel(operator: str) -> str:
    if operator == "_nested_tensor_from_mask_left_aligned":
        return "# Build the TransformerEncoder with enable_nested_tensor=False."
    return REPAIR_WITHOUT_KERNEL


@functools.cache
def operators_without_mps_kernel() -> frozenset[str]:
    """Their names, without overloads. A composite beside the CPU's kernel serves every other device."""
    lacking, served = set(), set()
    for entry in _upstream.dispatch_table().split("\n- func: ")[1:]:
        name, keys = re.split(r"\W", entry, maxsplit=1)[0], " ".join(re.findall(r"^ {4}(\w[\w, ]*):", entry, re.M))
        has_cpu = re.search(r"\bCPU\b", keys)
        if re.search(r"\bMPS\b", keys) or (has_cpu and "Composite" in keys):
            served.add(name)
        elif has_cpu:
            lacking.add(name)
    return frozenset(name for name in lacking - served if not _NO_KERNEL_NEEDED.search(name))
