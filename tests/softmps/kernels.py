"""The checks inside Apple's kernels, with PyTorch's words, for the installed release. Linux builds lack them."""

import torch

_library = torch.library.Library("aten", "IMPL")
_BEFORE_2_16 = torch.__version__ < "2.16"


def install() -> None:
    for key in ("AutogradMPS", "MPS"):  # The second serves under inference_mode.
        _library.impl("scaled_dot_product_attention", _attention, key)
        _library.impl("lstm.input", _lstm, key)
        if _BEFORE_2_16:
            _library.impl("adaptive_avg_pool2d", _average_pool, key)


def _composite(operator, *args):
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def _attention(query, key, value, mask=None, dropout=0.0, *args, **kwargs):
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    if _BEFORE_2_16 and dropout > 0 and not needs_gradient:
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return torch._scaled_dot_product_attention_math(query, key, value, mask, dropout, *args, **kwargs)[0]


def _lstm(data, state, *args):
    if state[0].size(2) != state[1].size(2):
        raise RuntimeError("LSTM with projections is not currently supported with MPS.")
    return _composite(torch.ops.aten.lstm.input, data, state, *args)


def _average_pool(data, size):
    (height, width), (rows, columns) = data.shape[-2:], size
    if (height - rows) * (width - columns) < 0:
        raise RuntimeError(
            "Adaptive pool MPS: Input height and width must both be greater than, or equal to, or lesser than "
            "output height and width"
        )
    if height >= rows and (height % rows or width % columns):
        raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")
    if height < rows and (rows % height or columns % width):
        raise RuntimeError("Adaptive pool MPS: output sizes must be divisible by input sizes.")
    return _composite(torch.ops.aten.adaptive_avg_pool2d.default, data, size)
