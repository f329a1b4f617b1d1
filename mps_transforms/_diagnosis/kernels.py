"""What the installed PyTorch can't run on MPS, although it can on the CPU.

There are two kinds. Some operators have no MPS kernel at all. Others have a kernel that raises on certain arguments,
which is called a *refusal* here. `diagnose` looks a policy's operators up in both, so it needs no Apple GPU, and
`errors.py` recognises a refusal by its message.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

_RUN_ON_CPU = "y = operator(x.cpu()).to(x.device)"
REPAIR_WITHOUT_KERNEL = f"{_RUN_ON_CPU}  # Or start Python with PYTORCH_ENABLE_MPS_FALLBACK=1."

# Operators whose names match these patterns lack an MPS kernel and need none.
_FALL_BACK_TO_CPU = re.compile("embedding_renorm|_linalg_svd")  # PyTorch runs them on the CPU unasked.
_CHOSEN_ONLY_ON_CPU = re.compile(  # Fast paths, which PyTorch doesn't take for tensors on `mps`.
    "mkldnn|_for_cpu|_native_multi|_transformer_|_fused_sdp|_nested_tensor_from_mask$"
)


@functools.cache
def operators_without_mps_kernel() -> frozenset[str]:
    """List the names of the operators that have a CPU kernel, and of which no overload runs on MPS.

    Only a macOS build of PyTorch registers MPS kernels, so the dispatcher can't tell on other machines. Every build
    ships the YAML file from which the operators are generated, and that is read instead. Its entries look like this:

        - func: relu(Tensor self) -> Tensor
          dispatch:
            CPU, CUDA: relu
            MPS: relu_mps
    """
    table = resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    _header, *entries = table.split("\n- func: ")
    cpu_only, supported = set(), set()
    for entry in entries:
        name = re.split(r"\W", entry, maxsplit=1)[0]  # Without the overload and the signature.
        dispatch_keys = " ".join(re.findall(r"^ {4}(\w[\w, ]*):", entry, re.MULTILINE))  # "CPU, CUDA MPS"
        has_cpu_kernel = re.search(r"\bCPU\b", dispatch_keys)
        has_mps_kernel = re.search(r"\bMPS\b", dispatch_keys)
        # A composite kernel only calls other operators. Beside a CPU kernel, it serves all the other devices.
        if has_mps_kernel or (has_cpu_kernel and "Composite" in dispatch_keys):
            supported.add(name)
        elif has_cpu_kernel:
            cpu_only.add(name)
    missing = cpu_only - supported
    return frozenset(
        name for name in missing if not (_FALL_BACK_TO_CPU.search(name) or _CHOSEN_ONLY_ON_CPU.search(name))
    )


def repair_without_kernel(operator: str) -> str:
    """Give the code that avoids `operator`, which has no MPS kernel."""
    if operator == "_nested_tensor_from_mask_left_aligned":  # `nn.TransformerEncoder` runs it on a padding mask.
        return "# Build the TransformerEncoder with enable_nested_tensor=False."
    return REPAIR_WITHOUT_KERNEL


class Refusal(NamedTuple):
    """A call on which an MPS kernel raises, although the CPU runs it.

    Attributes:
        applies: Takes the operator's positional arguments, and tells whether MPS would raise on them.
        message: A part of the message that the kernel raises.
        cause: The explanation for the user.
        repair: Code that avoids the call.
        fixed_in: The first version of PyTorch that accepts the call, if there is one.
    """

    applies: Callable[..., bool]
    message: str
    cause: str
    repair: str
    fixed_in: str | None = None


def _has_dropout_without_gradient(
    query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0.0, *_: Any
) -> bool:
    return dropout > 0 and not torch.is_grad_enabled()


def _has_projection(data: Tensor, state: Sequence[Tensor] | Tensor, *_: Any) -> bool:
    """Whether an LSTM has a `proj_size`, which makes its hidden state smaller than its cell state."""
    if isinstance(state, Tensor):  # A packed sequence has its batch sizes here, and takes a kernel that works.
        return False
    hidden, cell = state
    return hidden.shape[-1] != cell.shape[-1]


def _pools_unevenly(data: Tensor, output_size: Sequence[int]) -> bool:
    """Whether the smaller of the input and the output image fails to divide the larger, in height or in width.

    The MPS kernel decides which image is the larger by the heights alone, and so does this function.
    """
    input_size = data.shape[-2:]
    shrinks = input_size[0] >= output_size[0]
    larger, smaller = (input_size, output_size) if shrinks else (output_size, input_size)
    return any(small != 0 and large % small != 0 for large, small in zip(larger, smaller, strict=True))


def _broadcasts_probabilities(data: Tensor, probabilities: Any = 0.5, *_: Any) -> bool:
    return isinstance(probabilities, Tensor) and probabilities.ndim > 0 and probabilities.shape != data.shape


_REFUSALS_OF_ALL_VERSIONS = {
    "scaled_dot_product_attention": Refusal(
        _has_dropout_without_gradient,
        "attention for MPS does not support dropout",
        "MPS refuses attention with dropout when no gradient is needed, as in a rollout or a target network.",
        "policy.eval()  # While it acts. Or give the attention no dropout, or upgrade to torch 2.16.",
        fixed_in="2.16",
    ),
    "lstm": Refusal(
        _has_projection,
        "LSTM with projections is not currently supported",
        "MPS refuses an LSTM with proj_size.",
        "# Leave proj_size out, and put a torch.nn.Linear(hidden_size, proj_size) after the LSTM.",
    ),
    "adaptive_avg_pool2d": Refusal(
        _pools_unevenly,
        "Adaptive pool MPS",
        "MPS refuses adaptive average pooling between sizes that don't divide evenly.",
        f"{_RUN_ON_CPU}  # Or pool to a divisor of the input's size, or upgrade to torch 2.16.",
        fixed_in="2.16",
    ),
    "bernoulli_": Refusal(
        _broadcasts_probabilities,
        "bernoulli_mps_: probability and self tensor",
        "MPS refuses bernoulli_ with probabilities that only broadcast to the tensor's shape.",
        "x.bernoulli_(p.expand_as(x))",
    ),
}
REFUSALS = {
    operator: refusal
    for operator, refusal in _REFUSALS_OF_ALL_VERSIONS.items()
    if refusal.fixed_in is None or torch.__version__ < refusal.fixed_in  # `__version__` compares as a version.
}
"""The refusals of the installed PyTorch, by the name of the operator."""
